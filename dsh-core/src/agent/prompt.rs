use std::collections::HashMap;

use dsh_session::event::PromptValues;
use dsh_session::{Block, ErrorCode, Failure, LogEvent, Message, MessageId, Projection, Record};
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
    pub(super) key: Option<MessageId>,
}

/// What the ids that come from keys begin with.
const KEYED: &str = "key:";

pub(crate) fn is_keyed(id: &MessageId) -> bool {
    id.as_str().starts_with(KEYED)
}

/// Where the input with each key was logged, among the first `len` records.
#[derive(Default)]
pub(super) struct Keys {
    pub(super) len: u64,
    pub(super) added_at: HashMap<MessageId, u64>,
}

impl Projection for Keys {
    fn apply(&mut self, record: &Record) {
        self.len = record.seq + 1;
        if let LogEvent::InboxAdded(added) = &record.event
            && is_keyed(&added.message.id)
        {
            self.added_at.insert(added.message.id.clone(), record.seq);
        }
    }
}

impl Prompt {
    #[cfg(feature = "testing")]
    pub(crate) fn logged(added: &dsh_session::event::InboxAdded) -> Self {
        let values = Ok(PromptValues::clone(&added.values));
        let key = Some(added.message.id.clone()).filter(is_keyed);
        Self { message: Message::clone(&added.message), values, key }
    }

    /// A prompt with no values.
    pub fn new(message: impl Into<Message>) -> Self {
        Self { message: message.into(), values: Ok(PromptValues::new()), key: None }
    }

    /// Makes sending it idempotent. If the session has had input with this key, nothing is added, and a
    /// [run](crate::Agent::run) is that of the earlier input.
    pub fn key(self, key: impl AsRef<str>) -> Self {
        Self { key: Some(Self::id_for(key)), ..self }
    }

    /// The id of the input with this [key](Self::key).
    pub fn id_for(key: impl AsRef<str>) -> MessageId {
        [KEYED, key.as_ref()].concat().into()
    }

    /// Adds [another prompt's values](crate::Call::values), so that it runs for the same person.
    pub fn with_values(mut self, values: PromptValues) -> Self {
        self.values.iter_mut().for_each(|own| own.extend(values.clone()));
        self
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
