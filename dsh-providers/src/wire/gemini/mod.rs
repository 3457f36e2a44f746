//! Google's Gemini protocol.

mod reply;
mod request;

pub(super) use reply::Reader;
pub(super) use request::Encoder;
use serde::{Deserialize, Serialize};

/// A part's signature, which follows the part as an opaque block.
#[derive(Serialize, Deserialize)]
struct Signed {
    signature: String,
    /// For text or a thought, its length. Neighbouring parts join in the log, so it is the end of the block.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    bytes: Option<usize>,
}

impl Signed {
    const FORMAT: &str = "gemini/signature";
}
