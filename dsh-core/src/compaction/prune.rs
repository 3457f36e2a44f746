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
            let messages = vec![Arc::new(Message::from(prune(message.tool_result()?)?))];
            Some(Replacement { range: at..at + 1, messages })
        });
        Ok(pruned.collect())
    }
}

fn prune(result: &ToolResult) -> Option<ToolResult> {
    let len: usize = result.content.iter().filter_map(Block::as_text).map(str::len).sum();
    let text = (len > LONGEST).then(|| result.text())?;
    let (head, tail) = (text.floor_char_boundary(HEAD), text.ceil_char_boundary(len - TAIL));
    let cut = format!("{}\n[{} bytes pruned]\n{}", &text[..head], tail - head, &text[tail..]);
    let images = result.content.iter().filter(|block| block.as_text().is_none()).cloned();
    let content = [cut.into()].into_iter().chain(images).collect();
    Some(ToolResult {
        tool_call_id: result.tool_call_id.clone(),
        content,
        is_error: result.is_error,
    })
}
