//! From chunks to a message.

use dsh_session::event::{DeltaKind, Finish};
use dsh_session::{Block, ErrorCode, Failure, ToolCall, Usage};

use super::Chunk;

const MAX_REPLY_BYTES: usize = 64 << 20;
const MAX_CALLS: usize = 1000;

#[derive(Default)]
pub(super) struct Assembler {
    blocks: Vec<Block>,
    /// Each call's index in the stream, and the position of its block.
    calls: Vec<(u32, usize)>,
    finish: Option<Finish>,
    pub(super) bytes: usize,
    pub(super) usage: Usage,
}

fn too_much(what: String) -> Failure {
    Failure::new(ErrorCode::InvalidResponse, format!("the model's reply has more than {what}"))
}

impl Assembler {
    /// Takes in a chunk, and returns the delta that followers are to see.
    pub(super) fn push(&mut self, chunk: Chunk) -> Result<Option<(DeltaKind, String)>, Failure> {
        let (kind, delta) = match chunk {
            Chunk::Text(delta) if !delta.is_empty() => {
                match self.blocks.last_mut() {
                    Some(Block::Text { text }) => text.push_str(&delta),
                    _ => self.blocks.push(Block::Text { text: delta.clone() }),
                }
                (DeltaKind::Text, delta)
            }
            Chunk::Reasoning(delta) if !delta.is_empty() => {
                match self.blocks.last_mut() {
                    Some(Block::Reasoning { text }) => text.push_str(&delta),
                    _ => self.blocks.push(Block::Reasoning { text: delta.clone() }),
                }
                (DeltaKind::Reasoning, delta)
            }
            Chunk::ToolCall { index, id, name, arguments } => {
                self.extend_call(index, &id, &name, &arguments)?;
                self.bytes += id.len() + name.len();
                (DeltaKind::Arguments(index), arguments)
            }
            Chunk::Opaque(opaque) => {
                self.bytes += opaque.data.to_string().len();
                self.blocks.push(Block::Opaque(opaque));
                (DeltaKind::Reasoning, String::new())
            }
            Chunk::Usage(usage) => {
                self.usage.update(usage);
                return Ok(None);
            }
            Chunk::Finish(finish) => {
                self.finish = Some(finish);
                return Ok(None);
            }
            Chunk::Text(_) | Chunk::Reasoning(_) | Chunk::KeepAlive => return Ok(None),
        };
        self.bytes += delta.len();
        if self.bytes > MAX_REPLY_BYTES {
            return Err(too_much(format!("{} MiB", MAX_REPLY_BYTES >> 20)));
        }
        Ok((!delta.is_empty()).then_some((kind, delta)))
    }

    fn extend_call(
        &mut self,
        index: u32,
        id: &str,
        name: &str,
        arguments: &str,
    ) -> Result<(), Failure> {
        let known = self.calls.iter().rfind(|(known, _)| *known == index);
        if let Some(Block::ToolCall(call)) = known.and_then(|(_, at)| self.blocks.get_mut(*at)) {
            if !id.is_empty() {
                call.id = format!("{}{id}", call.id).into();
            }
            call.name.push_str(name);
            call.arguments.push_str(arguments);
        } else if self.calls.len() < MAX_CALLS {
            self.calls.push((index, self.blocks.len()));
            let call = ToolCall { id: id.into(), name: name.into(), arguments: arguments.into() };
            self.blocks.push(Block::ToolCall(call));
        } else {
            return Err(too_much(format!("{MAX_CALLS} tool calls")));
        }
        Ok(())
    }

    /// The content of a reply that has ended. What it holds decides between `stop` and `tool-calls`.
    pub(super) fn finish(&mut self) -> Result<(Vec<Block>, Finish), Failure> {
        match self.finish {
            None => {
                let message = "the model's reply broke off before its end; try again";
                Err(Failure::new(ErrorCode::Transport, message))
            }
            Some(cut @ (Finish::MaxTokens | Finish::Interrupted)) => {
                Ok((self.without_calls(), cut))
            }
            Some(_) if !self.calls.is_empty() => {
                Ok((std::mem::take(&mut self.blocks), Finish::ToolCalls))
            }
            Some(_) => match self.without_calls() {
                content if content.is_empty() => {
                    let message = "the model's reply is empty; try again";
                    Err(Failure::new(ErrorCode::EmptyResponse, message))
                }
                content => Ok((content, Finish::Stop)),
            },
        }
    }

    /// What is kept of a reply that was cut off: nothing, unless it has text or reasoning.
    pub(super) fn without_calls(&mut self) -> Vec<Block> {
        let mut blocks = std::mem::take(&mut self.blocks);
        blocks.retain(|block| !matches!(block, Block::ToolCall(_)));
        if blocks.iter().all(|block| matches!(block, Block::Opaque(_))) {
            blocks.clear();
        }
        blocks
    }
}
