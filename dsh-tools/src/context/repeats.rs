use dsh_core::prelude::*;
use dsh_core::serde_json::{self, Value};
use dsh_core::session::{LogEvent, Projection, Record, Source};

use super::{Opening, Place, add_to_steps};

const SOURCE: &str = "repeat-reminder";
const REMIND_AT: [usize; 3] = [3, 5, 8];

#[derive(Default)]
struct Streak {
    call: (String, Value),
    count: usize,
    due: Option<String>,
}

impl Projection for Streak {
    fn apply(&mut self, record: &Record) {
        match &record.event {
            LogEvent::UserMessage(message) if message.source == Source::User => self.count = 0,
            LogEvent::UserMessage(message) if message.is_context_from(SOURCE) => self.due = None,
            LogEvent::TurnEnd(_) => self.due = None,
            LogEvent::AssistantMessage(reply) => {
                for call in reply.message.tool_calls() {
                    let arguments = serde_json::from_str(call.arguments_json());
                    let this = (
                        call.name.clone(),
                        arguments.unwrap_or_else(|_| call.arguments.as_str().into()),
                    );
                    self.count = if this == self.call { self.count + 1 } else { 1 };
                    self.call = this;
                    if REMIND_AT.contains(&self.count) {
                        self.due = Some(format!(
                            "You have called `{:.100}` {} times in a row with the arguments {:.500}. Unless you are \
                             waiting for something to change, it will give the same again. Try another way, or stop.",
                            call.name, self.count, call.arguments
                        ));
                    }
                }
            }
            _ => {}
        }
    }
}

/// Plugin: tells the model at its third, fifth and eighth equal call in a row that it is repeating itself. It blocks
/// nothing.
pub async fn repeat_reminder(ctx: Context) -> Result<()> {
    add_to_steps(&ctx, Place::Reminder, |Opening { agent, .. }| async move {
        Ok(agent
            .session()
            .project(|it: &Streak| it.due.clone())
            .map(|text| Message::context(SOURCE, text)))
    });
    Ok(())
}
