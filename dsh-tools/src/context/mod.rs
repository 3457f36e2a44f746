//! Plugins that tell the model how things stand. They only ever add messages, so a provider's cache holds.

mod repeats;
mod sandbox;
mod time;
mod tmux;

use std::collections::BTreeMap;
use std::sync::Arc;

use dsh_core::prelude::*;
use dsh_core::session::Source;
use dsh_core::turn::{Admission, PreStep};
pub use repeats::repeat_reminder;
pub use sandbox::sandbox_context;
pub use time::TimeContext;
pub use tmux::TmuxContext;

/// The order in which their messages enter a step, whatever the order in which the plugins loaded.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Instructions,
    Skills,
    Todos,
    Title,
    Recall,
    #[cfg(feature = "hooks")]
    Hooks,
    Goal,
    Tmux,
    Time,
    Reminder,
}

impl Place {
    /// Inside other listeners, so that compaction is over and a policy sees what was added.
    pub(crate) fn priority(self) -> i32 {
        self as i32 - 100
    }
}

/// A step that is about to open.
pub(crate) struct Opening {
    pub(crate) agent: LocalAgent,
    /// Whether it is its turn's first.
    pub(crate) is_first: bool,
    /// What a person has said for it. A subagent hears from no person.
    pub(crate) said: Option<String>,
}

impl Opening {
    pub(crate) fn of(step: &PreStep) -> Self {
        let said = Vec::from_iter(
            step.messages.iter().filter(|it| it.source == Source::User).map(Message::text),
        );
        let said = (!said.is_empty() && step.agent.parent().is_none()).then(|| said.join("\n\n"));
        Self { agent: step.agent.clone(), is_first: step.step.step == 1, said }
    }
}

/// Adds what `add` gives to the end of each step's input.
#[track_caller]
pub(crate) fn add_to_steps<Fut, M>(
    ctx: &Context,
    place: Place,
    add: impl FnOnce(Opening) -> Fut + Clone + Send + Sync + 'static,
) where
    Fut: Future<Output = Result<M>> + Send,
    M: IntoIterator<Item = Message>,
{
    ctx.listen().priority(place.priority()).on(
        move |step: PreStep, next: Next<PreStep>| async move {
            let opening = Opening::of(&step);
            let mut admission = next.run(step).await?;
            // Context alone is no cause for a turn.
            if let Admission::Enter(messages) = &mut admission
                && !(opening.is_first && messages.is_empty())
            {
                messages.extend(add(opening).await?);
            }
            Ok(admission)
        },
    );
}

/// The newest message in the history from each source that begins with `prefix`, by the rest of its name.
pub(crate) fn in_view(agent: &LocalAgent, prefix: &str) -> Arc<BTreeMap<String, Arc<Message>>> {
    agent.session().history().fold(prefix, |latest: &mut Arc<BTreeMap<_, _>>, message| {
        if let Source::Plugin { plugin } = &message.source
            && let Some(rest) = plugin.strip_prefix(prefix)
        {
            Arc::make_mut(latest).insert(rest.to_owned(), message.clone());
        }
    })
}

/// A message with `text`, unless the newest that the model sees from this source says the same.
pub(crate) fn restate(
    agent: &LocalAgent,
    prefix: &str,
    rest: &str,
    text: String,
) -> Option<Message> {
    let is_known =
        in_view(agent, prefix).get(rest).is_some_and(|it| it.content[0].as_text() == Some(&text));
    (!is_known).then(|| Message::context([prefix, rest].concat(), text))
}

/// `text` between tags, which it can't close.
pub(crate) fn tagged(tag: &str, from: &str, text: &str) -> String {
    let text = text.trim().replace(&format!("</{tag}"), &format!("<\\/{tag}"));
    format!("<{tag} from={from:?}>\n{text}\n</{tag}>")
}
