//! Names and ids.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Text that is not a valid [`SessionId`], [`ModelName`] or [`Cursor`](crate::store::Cursor).
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct InvalidName {
    text: String,
    expected: &'static str,
}

impl InvalidName {
    pub(crate) fn new(text: &str, expected: &'static str) -> Self {
        Self { text: text.chars().take(200).collect(), expected }
    }
}

macro_rules! text_id {
    ($(#[$attribute:meta])* $name:ident) => {
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        $(#[$attribute])*
        pub struct $name(Arc<str>);

        impl $name {
            /// The text itself.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.0, f)
            }
        }
    };
}

macro_rules! from_any_text {
    ($($name:ident)*) => {$(
        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl From<String> for $name {
            fn from(text: String) -> Self {
                Self(text.into())
            }
        }
    )*};
}

macro_rules! try_from_string {
    ($($name:ident)*) => {$(
        impl TryFrom<String> for $name {
            type Error = InvalidName;

            fn try_from(text: String) -> Result<Self, InvalidName> {
                text.parse()
            }
        }
    )*};
}

text_id! {
    /// A session's id: 1 to 120 ASCII letters, digits and `-_.:@`, beginning with a letter or a
    /// digit. Letter case matters.
    #[serde(try_from = "String")]
    SessionId
}
text_id! {
    /// A model as `provider/model`, such as `deepseek/deepseek-flash`. The model's own name may
    /// contain further slashes.
    #[serde(try_from = "String")]
    ModelName
}
text_id! {
    /// A message's id within its session. It is empty until the message is logged.
    #[derive(Default)]
    MessageId
}
text_id! {
    /// A tool call's id within its session.
    CallId
}
text_id! {
    /// The id of an approval or a question, which is random.
    AskId
}
text_id! {
    /// The user or tenant that a session belongs to: up to 256 bytes, with no control character.
    Owner
}
from_any_text!(MessageId CallId AskId Owner);
try_from_string!(SessionId ModelName);

impl SessionId {
    /// A new id of 128 random bits.
    pub fn random(runtime: &dyn cordis::Runtime) -> Self {
        Self(format!("{:016x}{:016x}", runtime.random(), runtime.random()).into())
    }
}

impl FromStr for SessionId {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let valid = text.len() <= 120
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:@".contains(c));
        let expected = "a session id: use 1 to 120 ASCII letters, digits and `-_.:@`, \
                        beginning with a letter or a digit";
        valid.then(|| Self(text.into())).ok_or_else(|| InvalidName::new(text, expected))
    }
}

impl ModelName {
    /// The part before the first slash, which names the adapter.
    pub fn provider(&self) -> &str {
        self.0.split_once('/').map_or("", |(provider, _)| provider)
    }

    /// The part after it, which is the provider's own name for the model.
    pub fn model(&self) -> &str {
        self.0.split_once('/').map_or("", |(_, model)| model)
    }
}

impl FromStr for ModelName {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let name = Self(text.trim().into());
        if name.provider().is_empty() || name.model().is_empty() {
            let expected = "a model name: write `provider/model`, as in `deepseek/deepseek-flash`";
            return Err(InvalidName::new(text, expected));
        }
        Ok(name)
    }
}
