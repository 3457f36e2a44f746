//! What a session has spent, by its log.

use std::collections::HashMap;
use std::ops::AddAssign;
use std::time::Duration;

use dsh_session::{CustomEvent, Log, LogEvent, Usage, Usd};
use serde::{Deserialize, Serialize};

/// An amount of all that a [`Budget`](super::Budget) can cap.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Spend {
    /// Steps.
    pub steps: u64,
    /// Input and output tokens.
    pub tokens: u64,
    /// The time that turns ran.
    pub time: Duration,
    /// What the tokens cost.
    pub cost: Usd,
}

impl Spend {
    pub(super) const STEP: Self = Self { steps: 1, ..Self::NOTHING };
    pub(super) const NOTHING: Self =
        Self { steps: 0, tokens: 0, time: Duration::ZERO, cost: Usd::ZERO };

    pub(super) fn beyond(self, other: Self) -> Self {
        Self {
            steps: self.steps.saturating_sub(other.steps),
            tokens: self.tokens.saturating_sub(other.tokens),
            time: self.time.saturating_sub(other.time),
            cost: self.cost.saturating_sub(other.cost),
        }
    }
}

impl From<Usage> for Spend {
    fn from(usage: Usage) -> Self {
        let tokens =
            usage.input_tokens.unwrap_or(0).saturating_add(usage.output_tokens.unwrap_or(0));
        Self { tokens, cost: usage.cost.unwrap_or_default(), ..Self::NOTHING }
    }
}

impl AddAssign for Spend {
    fn add_assign(&mut self, other: Self) {
        self.steps = self.steps.saturating_add(other.steps);
        self.tokens = self.tokens.saturating_add(other.tokens);
        self.time = self.time.saturating_add(other.time);
        self.cost = self.cost + other.cost;
    }
}

/// `budget/charge`: spending that no other event shows. It is logged only under a budget.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Charge {
    /// Time, or an estimate of tokens that the provider didn't count.
    pub spend: Spend,
    /// If this is set, `spend` is instead all that the child with this `chargedAs` has spent so far. A charge that a crash
    /// loses is thus made up by the next.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub child: Option<String>,
}

impl CustomEvent for Charge {
    const TYPE: &'static str = "budget/charge";
}

#[derive(Debug, Default)]
pub(super) struct Meter {
    read: u64,
    pub(super) turn: Spend,
    pub(super) session: Spend,
    pub(super) children: HashMap<String, Spend>,
}

impl Meter {
    pub(super) fn catch_up(&mut self, log: &Log) {
        let from = std::mem::replace(&mut self.read, log.len()).max(log.header().shared_len());
        for record in log.records_from(from) {
            let spend = match &record.event {
                LogEvent::TurnStart(_) => {
                    self.turn = Spend::NOTHING;
                    continue;
                }
                LogEvent::StepStart(_) => Spend::STEP,
                other => match other.decode() {
                    Some(Ok(Charge { spend, child: None })) => spend,
                    Some(Ok(Charge { spend, child: Some(child) })) => {
                        let known = self.children.entry(child).or_default();
                        let more = spend.beyond(*known);
                        *known += more;
                        more
                    }
                    _ => other.usage().unwrap_or_default().into(),
                },
            };
            self.turn += spend;
            self.session += spend;
        }
    }
}
