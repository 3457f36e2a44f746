//! Going on when a provider refuses an image that a tool returned.

use std::sync::Arc;

use cordis::{Context, Result};
use dsh_session::event::{HistoryEdit, Replacement};
use dsh_session::{Block, ErrorCode, History, LogEvent, Message, RequestId};

use super::{RequestError, Retry};

/// How words begin that speak of images. `revision` and `read_image` don't.
const SIGNS: [&str; 5] = ["image", "input_image", "vision", "multimodal", "multi-modal"];
const NOTE: &str = "[There was an image here. The model's provider refused it, and may take none.]";

/// Plugin: when a provider refuses a request for an image, puts a note in the place of each image that tools
/// have returned, and asks again. Otherwise one call would make every later request of the session fail. It is
/// the base plugin `image_fallback`.
///
/// # Errors
/// Never.
pub async fn image_fallback(ctx: Context) -> Result<()> {
    ctx.on(|event: RequestError| async move {
        let said = event.failure.message.to_ascii_lowercase();
        let refused = event.failure.code == ErrorCode::InvalidRequest
            && said
                .split(|it: char| !it.is_alphanumeric() && !"_-".contains(it))
                .any(|word| SIGNS.iter().any(|sign| word.starts_with(sign)));
        if !refused || !matches!(event.request, RequestId::Step(_)) {
            return Ok(None);
        }
        event.agent.session().transact(|log| {
            let replacements = without_images(log.history());
            if replacements.is_empty() {
                return Ok(None);
            }
            log.append(LogEvent::HistoryEdit(HistoryEdit {
                by: "image_fallback".into(),
                replacements,
            }))?;
            Ok(Some(Retry::Same))
        })
    });
    Ok(())
}

fn without_images(history: &History) -> Vec<Replacement> {
    let is_image = |block: &Block| matches!(block, Block::Image(_));
    let replace = |(at, message): (usize, &Arc<Message>)| {
        let mut result =
            message.tool_result().filter(|result| result.content.iter().any(is_image))?.clone();
        result
            .content
            .iter_mut()
            .filter(|block| is_image(block))
            .for_each(|block| *block = NOTE.into());
        Some(Replacement { range: at..at + 1, messages: vec![Arc::new(result.into())] })
    };
    history.iter().enumerate().filter_map(replace).collect()
}
