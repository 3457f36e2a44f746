use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::event::{EndReason, PromptValues, Queue};
use crate::{LogEvent, Message, MessageId};

/// Input that was accepted and has not entered the history: a fold over the `inbox/*` events.
#[derive(Debug, Clone, Default)]
pub struct Inbox {
    /// Each queue by order of arrival, so that input which returns is at the front again.
    queues: [BTreeMap<u64, Queued>; 2],
    places: HashMap<MessageId, (Queue, u64)>,
    arrivals: u64,
    /// In the order of the claims.
    claimed: Vec<MessageId>,
    /// How many unclaimed messages wake the agent.
    waking: usize,
}

/// One message in the [`Inbox`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Queued {
    /// Where it waits.
    pub queue: Queue,
    /// Whether it starts a turn. Input that returned from a turn does not.
    pub wakes: bool,
    /// Whether the open turn has taken it.
    pub claimed: bool,
    /// The input.
    pub message: Arc<Message>,
    /// What came with it.
    pub values: Arc<PromptValues>,
}

impl Queued {
    fn is_waking(&self) -> bool {
        self.wakes && !self.claimed
    }
}

impl Inbox {
    /// The message with this id, claimed or not.
    pub fn get(&self, id: &MessageId) -> Option<&Queued> {
        let (queue, arrival) = self.places.get(id)?;
        self.queues[*queue as usize].get(arrival)
    }

    /// The unclaimed messages of `queue`, front first.
    pub fn waiting(&self, queue: Queue) -> impl Iterator<Item = &Queued> {
        self.queues[queue as usize].values().filter(|queued| !queued.claimed)
    }

    /// The messages that the open turn has taken, in the order in which they are to enter.
    pub fn claimed(&self) -> impl Iterator<Item = &Queued> {
        self.claimed.iter().filter_map(|id| self.get(id).filter(|queued| queued.claimed))
    }

    /// Whether an unclaimed message calls for a turn.
    pub fn wakes(&self) -> bool {
        self.waking > 0
    }

    pub(super) fn apply(&mut self, event: &LogEvent) {
        match event {
            LogEvent::InboxAdded(added) => {
                let queued = Queued {
                    queue: added.queue,
                    wakes: added.wakes,
                    claimed: false,
                    message: added.message.clone(),
                    values: added.values.clone(),
                };
                self.arrivals += 1;
                self.waking += usize::from(queued.is_waking());
                self.places.insert(added.message.id.clone(), (added.queue, self.arrivals));
                self.queues[added.queue as usize].insert(self.arrivals, queued);
            }
            LogEvent::InboxReplaced(replaced) => {
                self.edit(&replaced.message.id, |queued| queued.message = replaced.message.clone());
            }
            LogEvent::InboxClaimed(claim) => {
                claim.ids.iter().for_each(|id| self.edit(id, |queued| queued.claimed = true));
                self.claimed.extend_from_slice(&claim.ids);
            }
            LogEvent::InboxRemoved(removed) => removed.ids.iter().for_each(|id| self.remove(id)),
            LogEvent::UserMessage(message) => self.remove(&message.id),
            LogEvent::StepEnd(_) => self.claimed.retain(|id| self.places.contains_key(id)),
            LogEvent::TurnEnd(end) => {
                for id in std::mem::take(&mut self.claimed) {
                    self.edit(&id, |queued| (queued.claimed, queued.wakes) = (false, false));
                    if end.reason == EndReason::Interrupted {
                        self.demote(&id);
                    }
                }
            }
            _ => {}
        }
    }

    /// A prompt that a newer one has overtaken gets no second turn. It enters with the newer one.
    fn demote(&mut self, id: &MessageId) {
        let Some((queue, arrival)) = self.places.get_mut(id) else { return };
        let from = std::mem::replace(queue, Queue::NextStep);
        if let Some(queued) = self.queues[from as usize].remove(arrival) {
            let queued = Queued { queue: Queue::NextStep, ..queued };
            self.queues[Queue::NextStep as usize].insert(*arrival, queued);
        }
    }

    fn edit(&mut self, id: &MessageId, edit: impl FnOnce(&mut Queued)) {
        let Some((queue, arrival)) = self.places.get(id) else { return };
        if let Some(queued) = self.queues[*queue as usize].get_mut(arrival) {
            self.waking -= usize::from(queued.is_waking());
            edit(queued);
            self.waking += usize::from(queued.is_waking());
        }
    }

    fn remove(&mut self, id: &MessageId) {
        let Some((queue, arrival)) = self.places.remove(id) else { return };
        let queue = &mut self.queues[queue as usize];
        self.waking -= usize::from(queue.remove(&arrival).is_some_and(|queued| queued.is_waking()));
        if queue.is_empty() {
            // An emptied map keeps its root node, which every idle agent would pay for.
            *queue = BTreeMap::new();
        }
    }
}
