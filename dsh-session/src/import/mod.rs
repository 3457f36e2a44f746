//! Conversations from elsewhere: a chat in a provider's JSON, or a DeepSeek Harness log.
//!
//! Nothing is run. What is read passes the same rules as any log, so providers will accept it.

mod chat;
#[cfg(feature = "import")]
mod upstream;
#[cfg(feature = "import")]
mod upstream_file;

use std::borrow::Cow;

use serde_json::Value;

pub use chat::Chat;
#[cfg(feature = "import")]
pub use upstream::deepseek_harness;

/// Why a conversation could not be imported.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("can't import {place}: {why}")]
pub struct ImportError {
    /// Where the fault is, such as `line 7` or `message 3`, counted from 1.
    pub place: String,
    /// What is wrong.
    pub why: String,
}

impl ImportError {
    fn new(place: impl std::fmt::Display, why: impl std::fmt::Display) -> Self {
        Self { place: place.to_string(), why: why.to_string() }
    }
}

/// The text of a JSON field that must have one.
fn text<'a>(value: &'a Value, field: &str) -> Result<&'a str, String> {
    value[field].as_str().ok_or_else(|| format!("`{field}` is missing, or is not a string"))
}

/// A JSON field that is false unless it is given.
fn flag(value: &Value, field: &str) -> Result<bool, String> {
    match value[field] {
        Value::Null => Ok(false),
        Value::Bool(flag) => Ok(flag),
        _ => Err(format!("`{field}` is neither true nor false")),
    }
}

/// Reads JSON, with U+FFFD for half a surrogate pair. JavaScript and Python write one where text was
/// cut inside an emoji, and a Rust string can't hold it.
fn parse(json: &[u8]) -> serde_json::Result<Value> {
    let unit = |at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    serde_json::from_slice(json).or_else(|_| {
        let (mut mended, mut at) = (Cow::from(json), 0);
        while at < json.len() {
            at += match unit(at) {
                Some(0xd800..0xdc00) if matches!(unit(at + 6), Some(0xdc00..0xe000)) => 12,
                Some(0xd800..0xe000) => {
                    mended.to_mut()[at..at + 6].copy_from_slice(b"\\ufffd");
                    6
                }
                _ if json[at] == b'\\' => 2,
                _ => 1,
            };
        }
        serde_json::from_slice(&mended)
    })
}
