use std::borrow::Cow;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};

/// The data of `attachment`: a file or a long text that belongs to the session. Models never see it.
///
/// It is forked, exported and erased with the log. Once it is durable the log in memory drops its
/// content, and [`Session::attachment`](crate::Session::attachment) fetches that from the store.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Attachment {
    /// What its maker knows it by.
    pub name: String,
    /// Such as `text/plain`.
    pub media_type: String,
    /// The size of its content.
    pub bytes: u64,
    /// `None` unless it was fetched, or is not stored yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<Content>,
}

/// What an [`Attachment`] holds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Content {
    /// Text.
    Text(Arc<str>),
    /// Any bytes, in Base64.
    Base64(Arc<str>),
}

impl Attachment {
    /// The most bytes that one can hold: 64 MiB.
    pub const MAX_BYTES: u64 = 64 << 20;

    /// Plain text.
    pub fn text(name: impl Into<String>, text: &str) -> Self {
        let (media_type, content) = ("text/plain".into(), Some(Content::Text(text.into())));
        Self { name: name.into(), media_type, bytes: text.len() as u64, content }
    }

    /// The bytes of a file.
    pub fn binary(name: impl Into<String>, media_type: impl Into<String>, bytes: &[u8]) -> Self {
        let (name, media_type) = (name.into(), media_type.into());
        let content = Some(Content::Base64(STANDARD.encode(bytes).into()));
        Self { name, media_type, bytes: bytes.len() as u64, content }
    }

    /// Its content as bytes, if that is at hand and whole.
    pub fn to_bytes(&self) -> Option<Cow<'_, [u8]>> {
        match self.content.as_ref()? {
            Content::Text(text) => Some(text.as_bytes().into()),
            Content::Base64(data) => STANDARD.decode(&**data).ok().map(Into::into),
        }
    }
}
