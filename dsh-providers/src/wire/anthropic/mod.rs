//! Anthropic's Messages protocol.

mod reply;
mod request;

pub(super) use reply::Reader;
pub(super) use request::Encoder;

/// The signature of the reasoning just before it, or of none if that was not shown.
const SIGNATURE: &str = "anthropic/signature";
/// The data of a `redacted_thinking` block.
const REDACTED: &str = "anthropic/redacted-thinking";
