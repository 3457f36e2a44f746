//! Conversations from elsewhere: a chat in a provider's JSON, or a DeepSeek Harness log.
//!
//! Nothing is run. What is read passes the same rules as any log, so providers will accept it.

mod chat;
#[cfg(feature = "import")]
mod upstream;
#[cfg(feature = "import")]
mod upstream_file;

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
fn text<'a>(value: &'a serde_json::Value, field: &str) -> Result<&'a str, String> {
    value[field].as_str().ok_or_else(|| format!("`{field}` is missing, or is not a string"))
}
