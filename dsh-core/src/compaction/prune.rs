use std::sync::Arc;

use cordis::Result;
use dsh_session::event::Replacement;
use dsh_session::{Block, Message, ToolResult};

use super::{Job, Strategy};

const LONGEST: usize = 8_192;
const HEAD: usize = 4_096;
const TAIL: usize = 1_024;

/// A [`Strategy`] that needs no model: a tool result of more than 8,192 bytes of text keeps its first
/// 4,096 and its last 1,024.
#[derive(Debug, Clone, Copy, Default)]
pub struct Prune;

#[cordis::service]
impl Strategy for Prune {
    fn name(&self) -> &str {
        "prune"
    }

    async fn plan(&self, job: &Job) -> Result<Vec<Replacement>> {
        let pruned = job.history.iter().enumerate().filter_map(|(at, message)| {
            let ToolResult { tool_call_id, content, is_error } = message.tool_result()?;
            let (content, tool_call_id) = (ends(content)?, tool_call_id.clone());
            let result = Message::from(ToolResult { tool_call_id, content, is_error: *is_error });
            Some(Replacement { range: at..at + 1, messages: vec![Arc::new(result)] })
        });
        Ok(pruned.collect())
    }
}

/// `blocks` without the middle of their text, if that is long.
pub(super) fn ends(blocks: &[Block]) -> Option<Vec<Block>> {
    let len: usize = blocks.iter().filter_map(Block::as_text).map(str::len).sum();
    let text = (len > LONGEST).then(|| Block::join_text(blocks))?;
    let (head, tail) = (text.floor_char_boundary(HEAD), text.ceil_char_boundary(len - TAIL));
    let cut = format!("{}\n[{} bytes pruned]\n{}", &text[..head], tail - head, &text[tail..]);
    let images = blocks.iter().filter(|block| block.as_text().is_none()).cloned();
    Some([cut.into()].into_iter().chain(images).collect())
}
