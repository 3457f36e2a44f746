//! What a server returns, as a model can take it.

use dsh_core::ToolOutput;
use dsh_core::session::{Block, ErrorCode, Image};
use serde_json::{Value, json};

/// What every provider takes, and the most Base64 that all take in one image.
const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const MAX_IMAGE_BYTES: usize = 5_000_000;
/// The most that is logged for the host, beside what the model gets.
const MAX_STRUCTURED_BYTES: usize = 200_000;

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn block(item: &Value) -> Block {
    let item = item.get("resource").unwrap_or(item);
    let media_type = text(&item["mimeType"]).to_ascii_lowercase();
    match (item["text"].as_str(), item["data"].as_str().or(item["blob"].as_str())) {
        (Some(text), _) => text.into(),
        (None, Some(data))
            if IMAGE_TYPES.contains(&&*media_type) && data.len() <= MAX_IMAGE_BYTES =>
        {
            Image::Inline { media_type, data: data.into() }.into()
        }
        (None, Some(data)) => {
            format!("[{} bytes of {media_type:?}, which can't be shown]", data.len() / 4 * 3).into()
        }
        (None, None) => format!("[A resource: {}]", describe(item)).into(),
    }
}

fn describe(resource: &Value) -> String {
    let fields = ["uri", "uriTemplate", "name", "mimeType", "description"]
        .map(|field| text(&resource[field]));
    Vec::from_iter(fields.into_iter().filter(|field| !field.is_empty())).join(" | ")
}

fn output(blocks: impl Iterator<Item = Block>) -> ToolOutput {
    let mut output = ToolOutput::new("");
    output.content.clear();
    for block in blocks {
        // Neighbouring texts would run together.
        let apart = output.content.last().and_then(Block::as_text).and(block.as_text());
        output.content.push(apart.map(|text| format!("\n{text}").into()).unwrap_or(block));
    }
    output
}

pub(super) fn of_result(result: &Value) -> ToolOutput {
    let structured = result.get("structuredContent");
    let only_structured = structured.filter(|_| items(&result["content"]).next().is_none());
    let mut output = output(
        items(&result["content"]).map(block).chain(only_structured.map(|it| it.to_string().into())),
    );
    output.error = (result["isError"] == true).then_some(ErrorCode::ToolFailed);
    let kept = structured.filter(|it| it.to_string().len() <= MAX_STRUCTURED_BYTES);
    output.meta(kept.map_or(Value::Null, |value| json!({ "structuredContent": value })))
}

pub(super) fn of_resource(result: &Value) -> ToolOutput {
    output(items(&result["contents"]).map(block))
}

pub(super) fn of_listing(listing: &Value) -> ToolOutput {
    let lines = Vec::from_iter(
        items(&listing["resources"]).chain(items(&listing["templates"])).map(describe),
    );
    ToolOutput::new(if lines.is_empty() { "There are none.".into() } else { lines.join("\n") })
}
