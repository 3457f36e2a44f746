//! How full the context is.

use dsh_session::{Block, CustomEvent, LogEvent, Message, Projection, Record, RequestId, Session};

use super::CompactionEnded;

const IMAGE_TOKENS: u64 = 1_500;

/// A rough count of a message's tokens: one for four bytes of text, and 1,500 for an image.
pub fn estimate_tokens(message: &Message) -> u64 {
    fn blocks(all: &[Block]) -> u64 {
        let one = |block: &Block| match block {
            Block::Text { text } | Block::Reasoning { text } => text.len() as u64 / 4,
            Block::ToolCall(call) => (call.name.len() + call.arguments.len()) as u64 / 4,
            Block::ToolResult(result) => blocks(&result.content),
            Block::Image(_) => IMAGE_TOKENS,
            _ => 0,
        };
        all.iter().map(one).sum()
    }
    4 + blocks(&message.content)
}

/// The provider's last count, with an estimate only for what has changed since.
#[derive(Default)]
struct Pressure {
    /// The estimate of each message of the history, and their sum.
    estimates: Vec<u64>,
    estimated: u64,
    /// The provider's last count, and the sum of the estimates at that moment.
    counted: (u64, u64),
    /// The fewest tokens there have been since the last compaction ended.
    lowest: Option<u64>,
}

impl Pressure {
    fn tokens(&self) -> u64 {
        let (count, then) = self.counted;
        count.saturating_add(self.estimated).saturating_sub(then)
    }

    fn push(&mut self, message: &Message) {
        self.estimates.push(estimate_tokens(message));
        self.estimated += estimate_tokens(message);
    }
}

impl Projection for Pressure {
    fn apply(&mut self, record: &Record) {
        match &record.event {
            LogEvent::UserMessage(message) => self.push(message),
            LogEvent::ToolResult(result) => self.push(&result.message),
            LogEvent::AssistantMessage(reply) => {
                if !reply.message.content.is_empty() {
                    self.push(&reply.message);
                }
                // Some servers report zero for a count that they don't have.
                if let (RequestId::Step(_), Some(input @ 1..)) =
                    (reply.request, reply.usage.input_tokens)
                {
                    self.counted = (
                        input.saturating_add(reply.usage.output_tokens.unwrap_or(0)),
                        self.estimated,
                    );
                }
            }
            LogEvent::HistoryEdit(edit) => {
                for replacement in edit.replacements.iter().rev() {
                    let new = replacement.messages.iter().map(|message| estimate_tokens(message));
                    self.estimates.splice(replacement.range.clone(), new);
                }
                let before = std::mem::replace(&mut self.estimated, self.estimates.iter().sum());
                // The estimates may be far off for this text, so what goes is scaled by the count.
                let (count, then) = self.counted;
                let share =
                    u128::from(count) * u128::from(self.estimated) / u128::from(then.max(1));
                if self.estimated < then.min(before) {
                    self.counted = (share as u64, self.estimated);
                }
            }
            event if event.kind() == CompactionEnded::TYPE => self.lowest = Some(self.tokens()),
            _ => {}
        }
        self.lowest = self.lowest.map(|lowest| lowest.min(self.tokens()));
    }
}

pub(super) fn tokens(session: &Session) -> u64 {
    session.project(Pressure::tokens)
}

/// How many tokens have come since the last compaction, if there was one.
pub(super) fn growth(session: &Session) -> Option<u64> {
    session.project(|pressure: &Pressure| Some(pressure.tokens() - pressure.lowest?))
}
