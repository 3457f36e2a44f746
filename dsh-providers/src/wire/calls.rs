//! Tool calls as any provider accepts them, whichever made them.

use std::borrow::Cow;

use dsh_core::session::{CallId, Message, Source, ToolCall};
use serde_json::value::RawValue;

use super::Quirk;
use super::encode::Target;

const MAX_ID_LEN: usize = 40;
const SHORT_ID_LEN: usize = 9;

/// A server may refuse every later request over one malformed call, so those are replaced. The call's
/// result tells the model what was wrong.
pub(super) struct WireCall<'a> {
    pub(super) id: Cow<'a, str>,
    pub(super) name: &'a str,
    /// A JSON object.
    pub(super) arguments: &'a RawValue,
}

fn is_word(text: &str, max_len: usize) -> bool {
    (1..=max_len).contains(&text.len())
        && text.bytes().all(|c| c.is_ascii_alphanumeric() || b"_-".contains(&c))
}

impl<'a> WireCall<'a> {
    fn new(call: &'a ToolCall, own: bool, target: Target<'_>) -> Self {
        let id = call.id.as_str();
        let fits = if target.has(Quirk::ShortIds) {
            id.len() == SHORT_ID_LEN && id.bytes().all(|c| c.is_ascii_alphanumeric())
        } else {
            is_word(id, MAX_ID_LEN)
        };
        let json = serde_json::from_str::<&RawValue>(call.arguments_json()).ok();
        let empty = || serde_json::from_str("{}").unwrap_or(RawValue::NULL);
        Self {
            id: if own || fits { id.into() } else { short_id(id).into() },
            name: if is_word(&call.name, 64) { &call.name } else { "unknown_tool" },
            arguments: json.filter(|it| it.get().starts_with('{')).unwrap_or_else(empty),
        }
    }
}

/// The same in every process and version, so that the provider's cache holds.
fn short_id(id: &str) -> String {
    const DIGITS: &[u8; 62] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let rests =
        std::iter::successors(Some(dsh_core::__private::stable_hash(id)), |it| Some(it / 62));
    rests.take(SHORT_ID_LEN).map(|rest| char::from(DIGITS[(rest % 62) as usize])).collect()
}

/// The calls that await their results, each with the id and the name that it was sent with.
#[derive(Clone, Default)]
pub(super) struct OpenCalls(Vec<(CallId, String, String)>);

impl OpenCalls {
    pub(super) fn open<'a>(
        &mut self,
        message: &'a Message,
        target: Target<'_>,
    ) -> Vec<WireCall<'a>> {
        let own = matches!(&message.source, Source::Model { model } if model.provider() == target.model.provider());
        let wire = message.tool_calls().map(|call| {
            let wire = WireCall::new(call, own, target);
            self.0.push((call.id.clone(), wire.id.to_string(), wire.name.to_owned()));
            wire
        });
        wire.collect()
    }

    pub(super) fn close(&mut self, id: &CallId) -> (String, String) {
        let open = self.0.extract_if(.., |(open, ..)| open == id).next();
        open.map_or_else(|| (id.to_string(), String::new()), |(_, id, name)| (id, name))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
