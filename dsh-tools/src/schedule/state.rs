//! A session's reminders, as its log has them.

use dsh_core::session::event::PromptValues;
use dsh_core::session::{CallId, CustomEvent, Projection, Record};
use serde::{Deserialize, Serialize};

/// When a reminder is due. Spans count from the time of its event.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum When {
    /// Once, after this many seconds.
    AfterSeconds(u32),
    /// Once, at this Unix time in milliseconds.
    At(u64),
    /// Again and again. Runs that are missed are made up for by one.
    EverySeconds(u32),
}

/// A follow-up that is to come.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reminder {
    /// Such as `schedule-1`.
    pub id: String,
    /// What the model is told.
    pub prompt: String,
    /// When.
    pub when: When,
    /// The call that made it.
    pub call: CallId,
    /// Those of the prompt that it runs for.
    pub values: PromptValues,
}

/// `schedule/change`: a reminder is made, delivered or deleted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ScheduleChanged {
    /// This one is new.
    Created(Reminder),
    /// The one with this id is in the inbox.
    Delivered(String),
    /// The one with this id is not to come.
    Deleted(String),
}

impl CustomEvent for ScheduleChanged {
    const TYPE: &'static str = "schedule/change";
}

#[derive(Default)]
pub(super) struct Schedule {
    /// Each with when it is next due, in Unix milliseconds.
    pub(super) open: Vec<(u64, Reminder)>,
    /// The call that made each so far.
    pub(super) calls: Vec<CallId>,
}

fn millis(seconds: u32) -> u64 {
    u64::from(seconds.max(1)) * 1000
}

impl Projection for Schedule {
    fn apply(&mut self, record: &Record) {
        match record.event.decode() {
            Some(Ok(ScheduleChanged::Created(reminder))) => {
                let due = match reminder.when {
                    When::AfterSeconds(span) | When::EverySeconds(span) => {
                        record.time.saturating_add(millis(span))
                    }
                    When::At(time) => time,
                };
                self.calls.push(reminder.call.clone());
                self.open.push((due, reminder));
            }
            Some(Ok(ScheduleChanged::Deleted(id))) => self.open.retain(|(_, it)| it.id != id),
            Some(Ok(ScheduleChanged::Delivered(id))) => {
                self.open.retain_mut(|(due, it)| match it.when {
                    When::EverySeconds(span) if it.id == id => {
                        let passed = record.time.saturating_sub(*due);
                        *due = due
                            .saturating_add(passed - passed % millis(span))
                            .saturating_add(millis(span));
                        true
                    }
                    _ => it.id != id,
                })
            }
            _ => {}
        }
    }
}
