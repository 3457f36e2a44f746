//! OpenAI's Responses protocol, with nothing stored at the provider.

mod reply;
mod request;

pub(super) use reply::Reader;
pub(super) use request::Encoder;

/// A reasoning item, whole.
const REASONING: &str = "responses/reasoning";
/// The `id` and `phase` of the message whose text is just before it.
const MESSAGE: &str = "responses/message";
/// The item ids of the reply's calls, in order.
const CALL_ITEMS: &str = "responses/call-items";
