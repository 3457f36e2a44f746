use std::time::Duration;

use dsh_core::cordis::Plugin;
use dsh_core::prelude::*;
use dsh_core::session::{LogEvent, Projection, Record};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::{Opening, Place, add_to_steps, in_view};

const SOURCE: &str = "time";

/// Plugin: tells the model the time before a step, and how much has passed since it was last told.
///
/// ```
/// use std::time::Duration;
///
/// let preset = dsh_tools::standard().plugin(dsh_tools::TimeContext::new().zone("Europe/Oslo").every(Duration::from_secs(600)));
/// ```
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[must_use = "it does nothing until it is mounted"]
pub struct TimeContext {
    /// Such as `Europe/Oslo`. The default is this machine's.
    zone: Option<String>,
    /// The least time between two messages. The default is none.
    every_seconds: u32,
}

impl TimeContext {
    /// Before each step, in this machine's time zone.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses the time zone with this IANA name.
    pub fn zone(self, name: impl Into<String>) -> Self {
        Self { zone: Some(name.into()), ..self }
    }

    /// Tells it at most once in `interval`.
    pub fn every(self, interval: Duration) -> Self {
        Self { every_seconds: interval.as_secs().try_into().unwrap_or(u32::MAX), ..self }
    }
}

/// When the model was last told, and whether that step is over.
#[derive(Default, Clone, Copy)]
struct Told(Option<(u64, bool)>);

impl Projection for Told {
    fn apply(&mut self, record: &Record) {
        match &record.event {
            LogEvent::UserMessage(message) if message.is_context_from(SOURCE) => {
                self.0 = Some((record.time, false))
            }
            LogEvent::StepEnd(_) => self.0 = self.0.map(|(time, _)| (time, true)),
            _ => {}
        }
    }
}

impl Plugin for TimeContext {
    type Params = ();

    async fn setup(&self, ctx: Context, (): ()) -> Result<()> {
        let zone = self.zone.as_deref().map_or_else(|| Ok(TimeZone::system()), TimeZone::get)?;
        let interval = i64::from(self.every_seconds);
        add_to_steps(&ctx, Place::Time, move |Opening { agent, .. }| async move {
            let now = Timestamp::try_from(agent.context().runtime().now())?;
            let told = agent.session().project(|told: &Told| told.0);
            let passed = told.map(|(then, _)| {
                (now.as_millisecond().saturating_sub_unsigned(then) / 1000).max(0)
            });
            let is_recent =
                passed.is_some_and(|it| it < interval) || told.is_some_and(|(_, is_over)| !is_over);
            if is_recent && !in_view(&agent, SOURCE).is_empty() {
                return Ok(None);
            }
            let passed = passed.map(|it| {
                format!(", {:#} since you were last told", SignedDuration::from_secs(it))
            });
            let now = now.to_zoned_datetime(zone).strftime("%A %F %T %:z (%Q)");
            Ok(Some(Message::context(
                SOURCE,
                format!("It is {now}{}.", passed.unwrap_or_default()),
            )))
        });
        Ok(())
    }

    fn name(&self) -> &str {
        "time_context"
    }
}
