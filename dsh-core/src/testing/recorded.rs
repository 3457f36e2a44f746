//! What a model said, read back from a log.

use dsh_session::event::Reply;
use dsh_session::{Block, ErrorCode, Failure, LogEvent, RequestId};

use crate::model::Chunk;

/// One attempt's stream.
pub(super) type Recorded = Vec<Result<Chunk, Failure>>;

/// The request whose attempt `event` ends, and what that attempt got.
pub(super) fn attempt(event: &LogEvent) -> Option<(RequestId, Recorded)> {
    match event {
        // A committed side reply is logged twice, and was one request.
        LogEvent::AssistantMessage(reply) if matches!(reply.request, RequestId::Side(_)) => None,
        LogEvent::AssistantMessage(reply) | LogEvent::SideReply(reply) => {
            Some((reply.request, chunks(reply)))
        }
        // The process that made this one died, and the next made the request again.
        LogEvent::RequestError(failed) if failed.failure.code == ErrorCode::Interrupted => None,
        // A budget refused this one before it reached a model.
        LogEvent::RequestError(failed)
            if matches!(failed.failure.code, ErrorCode::Limit | ErrorCode::UnknownPrice) =>
        {
            None
        }
        LogEvent::RequestError(failed) => Some((
            failed.request,
            vec![Ok(Chunk::Usage(failed.usage)), Err(failed.failure.clone())],
        )),
        _ => None,
    }
}

fn chunks(reply: &Reply) -> Recorded {
    let blocks = (0..).zip(&reply.message.content).filter_map(|(index, block)| match block {
        Block::Text { text } => Some(Chunk::Text(text.clone())),
        Block::Reasoning { text } => Some(Chunk::Reasoning(text.clone())),
        Block::Opaque(opaque) => Some(Chunk::Opaque(opaque.clone())),
        Block::ToolCall(call) => Some(Chunk::ToolCall {
            index,
            id: call.id.to_string(),
            name: call.name.clone(),
            arguments: call.arguments.clone(),
        }),
        _ => None,
    });
    blocks.chain([Chunk::Usage(reply.usage), Chunk::Finish(reply.finish)]).map(Ok).collect()
}
