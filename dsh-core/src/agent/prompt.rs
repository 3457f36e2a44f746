use dsh_session::event::PromptValues;
use dsh_session::{Block, ErrorCode, Failure, Message};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Typed context for a prompt, such as who is asking. It is logged, hidden from the model, and
/// handed to the tools, policies and loop of that prompt's turn.
///
/// ```
/// use dsh_core::prelude::*;
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Customer { id: u64 }
///
/// impl PromptValue for Customer {
///     const NAME: &'static str = "customer";
/// }
///
/// /// Lists the customer's orders.
/// #[tool]
/// async fn orders(customer: With<Customer>) -> String {
///     format!("Customer {} has no orders.", customer.id)
/// }
///
/// # async fn ask(agent: Agent) -> Result<()> {
/// agent.run("Where is my parcel?").with(Customer { id: 7 }).await?;
/// # Ok(()) }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` can't go with a prompt",
    note = "derive `Serialize` and `Deserialize`, and add `impl PromptValue for {Self} {{ const NAME: &'static str = \"…\"; }}`"
)]
pub trait PromptValue: Serialize + DeserializeOwned {
    /// Its name in the log. It is stored, so it must not change.
    const NAME: &'static str;
}

pub(crate) fn read_value<T: PromptValue>(values: &PromptValues) -> Result<Option<T>, Failure> {
    // The parser's message may quote the value, and this one can reach the model.
    let unfit = |_| {
        let message =
            format!("the prompt's `{}` doesn't fit `{}`", T::NAME, std::any::type_name::<T>());
        Failure::new(ErrorCode::Plugin, message)
    };
    values.get(T::NAME).map(|value| T::deserialize(value).map_err(unfit)).transpose()
}

/// Input for an agent: a message, and the values that go with it. Text and [`Message`]s convert to
/// it.
#[derive(Debug, Clone)]
#[must_use]
pub struct Prompt {
    pub(super) message: Message,
    pub(super) values: Result<PromptValues, Failure>,
}

impl Prompt {
    #[cfg(feature = "testing")]
    pub(crate) fn logged(added: &dsh_session::event::InboxAdded) -> Self {
        let values = Ok(PromptValues::clone(&added.values));
        Self { message: Message::clone(&added.message), values }
    }

    /// A prompt with no values.
    pub fn new(message: impl Into<Message>) -> Self {
        Self { message: message.into(), values: Ok(PromptValues::new()) }
    }

    /// Adds text or an image.
    pub fn and(self, block: impl Into<Block>) -> Self {
        Self { message: self.message.and(block), ..self }
    }

    /// Adds a value, in the place of any of its type.
    pub fn with<T: PromptValue>(mut self, value: T) -> Self {
        match (serde_json::to_value(value), &mut self.values) {
            (Ok(value), Ok(values)) => drop(values.insert(T::NAME.to_owned(), value)),
            (Ok(_), Err(_)) => {}
            (Err(error), values) => {
                let message = format!("the prompt's `{}` can't be logged: {error}", T::NAME);
                *values = Err(Failure::new(ErrorCode::InvalidRequest, message));
            }
        }
        self
    }
}

impl<M: Into<Message>> From<M> for Prompt {
    fn from(message: M) -> Self {
        Self::new(message)
    }
}
