use cordis::Result;
use dsh_session::event::ToolOutcome;
use dsh_session::{Block, CallId, ErrorCode, Failure, Message};
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::Value;

/// All that a tool can return. Most return a string or a serialisable value instead.
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_core::session::Image;
///
/// let chart = ToolOutput::new("Sales by month:")
///     .and(Image::from_bytes("image/png", b"\x89PNG"))
///     .meta(json!({ "rows": 12 }));
/// assert_eq!(chart.text(), "Sales by month:");
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct ToolOutput {
    /// The text and images that the model sees.
    pub content: Vec<Block>,
    /// Set if the call failed.
    pub error: Option<ErrorCode>,
    /// Data for display, which is logged and never sent to a model.
    pub meta: Value,
    /// Whether the turn is to end after this step's calls, with no further request.
    pub concludes: bool,
    /// Messages that enter the next step, after all of this step's results.
    pub context: Vec<Message>,
    pub(crate) shown: Option<usize>,
    pub(crate) is_json: bool,
}

impl ToolOutput {
    /// A success.
    pub fn new(content: impl Into<Block>) -> Self {
        let content = vec![content.into()];
        Self {
            content,
            error: None,
            meta: Value::Null,
            concludes: false,
            context: Vec::new(),
            shown: None,
            is_json: false,
        }
    }

    /// A failure, with a message that the model can act on.
    pub fn error(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { error: Some(code), ..Self::new(message.into()) }
    }

    /// Adds text or an image.
    pub fn and(mut self, block: impl Into<Block>) -> Self {
        self.content.push(block.into());
        self
    }

    /// Sets [`meta`](field@Self::meta).
    pub fn meta(self, meta: Value) -> Self {
        Self { meta, ..self }
    }

    /// Sets [`concludes`](Self::concludes).
    pub fn conclude(self) -> Self {
        Self { concludes: true, ..self }
    }

    /// Shows the model only the first `bytes` of its text, and how to read the rest, which the store keeps.
    pub fn show_first(self, bytes: usize) -> Self {
        Self { shown: Some(bytes), ..self }
    }

    /// Adds to [`context`](Self::context).
    pub fn add_context(mut self, message: Message) -> Self {
        self.context.push(message);
        self
    }

    /// Its text blocks, joined.
    pub fn text(&self) -> String {
        Block::join_text(&self.content)
    }

    /// What a program gets, as JSON: the value that the tool returned, or else its text.
    pub fn to_json(&self) -> String {
        let text = self.text();
        // A policy may have changed the text.
        let is_value = self.is_json && serde_json::from_str::<IgnoredAny>(&text).is_ok();
        if is_value { text } else { Value::String(text).to_string() }
    }

    pub(super) fn into_outcome(self, call: CallId) -> ToolOutcome {
        let Self { content, error, meta, concludes, context, .. } = self;
        ToolOutcome { call, content, error, meta, concludes, context, reviewed: false }
    }

    pub(super) fn from_outcome(outcome: ToolOutcome) -> Self {
        let ToolOutcome { content, error, meta, concludes, context, .. } = outcome;
        Self { content, error, meta, concludes, context, shown: None, is_json: false }
    }
}

impl From<Failure> for ToolOutput {
    fn from(failure: Failure) -> Self {
        Self::error(failure.code, failure.message)
    }
}

/// What a tool may return: a [`ToolOutput`], or any `Serialize` value. A string is shown to the
/// model as it is, and anything else as JSON.
#[diagnostic::on_unimplemented(
    message = "a tool can't return `{Self}`",
    note = "return a `String`, a type that derives `serde::Serialize`, or a `ToolOutput`"
)]
pub trait IntoToolOutput {
    /// Renders it.
    ///
    /// # Errors
    /// If it can't be written as JSON.
    fn into_output(self) -> Result<ToolOutput>;
}

impl IntoToolOutput for ToolOutput {
    fn into_output(self) -> Result<ToolOutput> {
        Ok(self)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Serialize> IntoToolOutput for T {
    fn into_output(self) -> Result<ToolOutput> {
        // Going by way of JSON text keeps a struct's field order, and the digits of an `f32`.
        let rendered = serde_json::to_string(&self).and_then(|json| match json.starts_with('"') {
            true => serde_json::from_str::<String>(&json).map(ToolOutput::new),
            false => Ok(ToolOutput { is_json: true, ..ToolOutput::new(json) }),
        });
        let invalid = |error| {
            let message = format!("The tool ran, but its output is not valid JSON: {error}");
            Failure::new(ErrorCode::InvalidToolOutput, message).into()
        };
        rendered.map_err(invalid)
    }
}
