use dsh_core::session::{Block, Failure, Message, RequestHeader, ToolChoice};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Signed;
use crate::http::Pieces;
use crate::wire::calls::WireCall;
use crate::wire::encode::{self, Input, Target, is_blank, listed, without_nulls};
use crate::wire::schema;

const USER: &str = r#"{"role":"user","parts":["#;
const MODEL: &str = r#"{"role":"model","parts":["#;

/// What stands in for the signature on another model's call.
const UNSIGNED: &str = "skip_thought_signature_validator";

pub(in crate::wire) struct Encoder;

impl encode::Encoder for Encoder {
    const ARRAY: &str = "contents";
    const USER_AT_ENDS: bool = true;

    fn head(header: &RequestHeader, _: Target<'_>) -> Result<Value, Failure> {
        let settings = &header.settings;
        let thinking =
            settings.reasoning_effort.as_ref().map(|effort| match effort.parse::<i32>() {
                _ if effort == "none" => json!({ "thinkingBudget": 0 }),
                Ok(tokens) => json!({ "thinkingBudget": tokens, "includeThoughts": tokens != 0 }),
                Err(_) => {
                    json!({ "thinkingLevel": effort.to_uppercase(), "includeThoughts": true })
                }
            });
        let output = encode::output_schema(header, false);
        let generation = without_nulls(json!({
            "temperature": settings.temperature,
            "maxOutputTokens": settings.max_tokens,
            "stopSequences": listed(settings.stop.clone()),
            "thinkingConfig": thinking,
            "responseMimeType": output.map(|_| "application/json"),
            "responseJsonSchema": output,
        }));
        let tools = header.tools.iter().map(|tool| {
            let schema = schema::parameters(&tool.parameters);
            json!({ "name": tool.name, "description": tool.description, "parametersJsonSchema": schema })
        });
        let choice = encode::tool_choice(header).map(|choice| match choice {
            ToolChoice::None => json!({ "mode": "NONE" }),
            ToolChoice::Required => json!({ "mode": "ANY" }),
            ToolChoice::Tool(name) => json!({ "mode": "ANY", "allowedFunctionNames": [name] }),
        });
        Ok(json!({
            "systemInstruction": encode::system(header).map(|text| json!({ "parts": [{ "text": text }] })),
            "generationConfig": (!generation.is_empty()).then_some(generation),
            "tools": listed(tools).map(|tools| json!([{ "functionDeclarations": tools }])),
            "toolConfig": choice.map(|choice| json!({ "functionCallingConfig": choice })),
        }))
    }

    fn user(out: &mut Pieces, content: &[Input<'_>]) {
        for input in content {
            let data = match *input {
                Input::Text(text) => Data::Text(text),
                Input::Url(file_uri) => Data::File { file_uri, mime_type: image_type(file_uri) },
                Input::Inline { media_type, data } => Data::Inline { mime_type: media_type, data },
            };
            out.push_in(USER, &data);
        }
    }

    fn reply(out: &mut Pieces, message: &Message, calls: &[WireCall<'_>], target: Target<'_>) {
        let signed = |at: usize| {
            Signed::deserialize(target.opaque(message, message.content.get(at), Signed::FORMAT)?)
                .ok()
        };
        let mut push = |data, thought, thought_signature| {
            out.push_in(MODEL, &Part { data, thought, thought_signature })
        };
        let mut calls = calls.iter().enumerate();
        for (at, block) in message.content.iter().enumerate() {
            match block {
                Block::Text { text } | Block::Reasoning { text } => {
                    let thought = matches!(block, Block::Reasoning { .. });
                    let own = signed(at + 1).and_then(|it| {
                        let start = text.len().checked_sub(it.bytes.filter(|bytes| *bytes > 0)?)?;
                        Some((text.split_at_checked(start)?, it.signature))
                    });
                    let unsigned = own.as_ref().map_or(text.as_str(), |((before, _), _)| before);
                    // A thought is only a summary, and goes back for its signature alone.
                    if !thought && !is_blank(unsigned) {
                        push(Data::Text(unsigned), false, None);
                    }
                    if let Some(((_, text), signature)) = own {
                        push(Data::Text(text), thought, Some(signature));
                    }
                }
                Block::ToolCall(_) => {
                    let Some((position, call)) = calls.next() else { continue };
                    let own = signed(at + 1).filter(|it| it.bytes.is_none()).map(|it| it.signature);
                    let stand_in =
                        (position == 0 && !target.wrote(message)).then(|| UNSIGNED.to_owned());
                    push(
                        Data::Call { id: &call.id, name: call.name, args: call.arguments },
                        false,
                        own.or(stand_in),
                    );
                }
                _ => {
                    if let Some(Signed { signature, bytes: Some(0) }) = signed(at) {
                        push(Data::Text(""), false, Some(signature));
                    }
                }
            }
        }
    }

    fn result(out: &mut Pieces, id: &str, name: &str, text: &str, is_error: bool) {
        let response = if is_error { Outcome::Error(text) } else { Outcome::Output(text) };
        out.push_in(USER, &Data::Response { id, name, response });
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Part<'a> {
    #[serde(flatten)]
    data: Data<'a>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    thought: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    thought_signature: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all_fields = "camelCase")]
enum Data<'a> {
    #[serde(rename = "text")]
    Text(&'a str),
    #[serde(rename = "inlineData")]
    Inline { mime_type: &'a str, data: &'a str },
    #[serde(rename = "fileData")]
    File { file_uri: &'a str, mime_type: &'static str },
    #[serde(rename = "functionCall")]
    Call {
        id: &'a str,
        name: &'a str,
        #[serde(serialize_with = "as_value")]
        args: &'a RawValue,
    },
    #[serde(rename = "functionResponse")]
    Response { id: &'a str, name: &'a str, response: Outcome<'a> },
}

/// An address needs a type here. One that doesn't show it is taken for a photo.
fn image_type(url: &str) -> &'static str {
    let path = url.split(['?', '#']).next().unwrap_or_default().to_ascii_lowercase();
    let types = ["image/png", "image/webp", "image/gif", "image/heic", "image/heif"];
    types.into_iter().find(|it| path.ends_with(&it.replace("image/", "."))).unwrap_or("image/jpeg")
}

/// Raw JSON doesn't survive `flatten`.
fn as_value<S: serde::Serializer>(raw: &RawValue, serializer: S) -> Result<S::Ok, S::Error> {
    serde_json::from_str(raw.get()).unwrap_or_else(|_| json!({})).serialize(serializer)
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome<'a> {
    Output(&'a str),
    Error(&'a str),
}
