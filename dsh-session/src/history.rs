//! Snapshots of the conversation.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::event::Replacement;
use crate::shared_list::SharedList;
use crate::{LogEvent, Message};

/// The messages of a log at one moment: immutable, shared, and cloned in constant time.
#[derive(Clone)]
pub struct History {
    messages: SharedList<Arc<Message>>,
    range: Range<usize>,
    /// Shared by snapshots that each extend those before them, and so renewed by a replacement.
    folds: Arc<Folds>,
    /// Shared by all snapshots of one log.
    log: Arc<()>,
}

impl History {
    pub(crate) fn new() -> Self {
        Self {
            messages: SharedList::default(),
            range: 0..0,
            folds: Arc::default(),
            log: Arc::default(),
        }
    }

    pub(crate) fn apply(&mut self, event: &LogEvent) {
        match event {
            LogEvent::HistoryEdit(edit) => {
                let mut edited = Self { log: self.log.clone(), ..Self::new() };
                self.replaced(&edit.replacements).for_each(|kept| edited.push(kept.clone()));
                *self = edited;
            }
            LogEvent::UserMessage(message) => self.push(message.clone()),
            LogEvent::AssistantMessage(reply) if !reply.message.content.is_empty() => {
                self.push(reply.message.clone());
            }
            LogEvent::ToolResult(result) => self.push(result.message.clone()),
            _ => {}
        }
    }

    fn push(&mut self, message: Arc<Message>) {
        self.messages.push(message);
        self.range.end += 1;
    }

    /// `range` must lie within a history that starts at 0.
    pub(crate) fn part(&self, range: Range<usize>) -> Self {
        Self { range, ..self.clone() }
    }

    /// A copy that will grow on its own, and so can't share folds.
    pub(crate) fn branch(&self) -> Self {
        Self { folds: Arc::default(), log: Arc::default(), ..self.clone() }
    }

    pub(crate) fn is_from_same_log(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.log, &other.log)
    }

    /// The messages after `replacements`, which must be in order and in bounds.
    pub(crate) fn replaced<'a>(
        &'a self,
        replacements: &'a [Replacement],
    ) -> impl Iterator<Item = &'a Arc<Message>> {
        let rest = replacements.last().map_or(0, |last| last.range.end)..self.len();
        let parts = replacements.iter().scan(0, |from, Replacement { range, messages }| {
            let kept = std::mem::replace(from, range.end)..range.start;
            Some(self.messages.range(kept).chain(messages))
        });
        parts.flatten().chain(self.messages.range(rest))
    }

    /// Whether this is `earlier` with only appends since, and no replacement. It takes constant time.
    pub fn continues(&self, earlier: &Self) -> bool {
        Arc::ptr_eq(&self.folds, &earlier.folds)
            && self.range.start == earlier.range.start
            && self.len() >= earlier.len()
    }

    /// How many messages it has.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// The message at `index`.
    pub fn get(&self, index: usize) -> Option<&Arc<Message>> {
        self.messages.get((index < self.len()).then(|| self.range.start + index)?)
    }

    /// The newest message.
    pub fn last(&self) -> Option<&Arc<Message>> {
        self.iter().next_back()
    }

    /// The messages, oldest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Arc<Message>> {
        self.messages.range(self.range.clone())
    }

    /// Folds the messages into an `S`, going on from where the last fold of this log with the same
    /// type and `key` stopped. This is how an adapter encodes each message only once.
    ///
    /// `push` must depend on nothing but `key` and its arguments. The result is a clone of the kept
    /// state, so make that cheap.
    ///
    /// ```
    /// # fn count(history: &dsh_session::History) -> usize {
    /// #[derive(Clone, Default)]
    /// struct Characters(usize);
    ///
    /// let Characters(total) = history.fold("", |total: &mut Characters, message| {
    ///     total.0 += message.text().chars().count();
    /// });
    /// # total }
    /// ```
    pub fn fold<S>(&self, key: &str, mut push: impl FnMut(&mut S, &Arc<Message>)) -> S
    where
        S: Default + Clone + Send + 'static,
    {
        // A part that doesn't start at the beginning continues no kept fold.
        let unshared = Folds::default();
        let folds = if self.range.start == 0 { &self.folds } else { &unshared };
        folds.advance(key, self.len(), |state: &mut S, from| {
            let unseen = self.range.start + from..self.range.end;
            self.messages.range(unseen).for_each(|message| push(state, message));
            state.clone()
        })
    }
}

impl fmt::Debug for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl serde::Serialize for History {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

/// Folds over a growing list, each kept with the number of items that it has seen.
#[derive(Default)]
pub(crate) struct Folds(Mutex<Vec<Fold>>);

struct Fold {
    key: String,
    seen: usize,
    state: Box<dyn Any + Send>,
}

impl Folds {
    /// Calls `advance` with a state and how many items it has seen, to bring it to `len`.
    pub(crate) fn advance<S: Default + Send + 'static, R>(
        &self,
        key: &str,
        len: usize,
        advance: impl FnOnce(&mut S, usize) -> R,
    ) -> R {
        let same = |fold: &Fold| fold.state.is::<S>() && fold.key == key;
        // The state leaves the table while user code works on it, so no lock is held meanwhile.
        let kept = self.0.lock().extract_if(.., |fold| same(fold) && fold.seen <= len).next();
        let kept = kept.and_then(|fold| Some((fold.key, fold.seen, fold.state.downcast().ok()?)));
        let (key, seen, mut state) =
            kept.unwrap_or_else(|| (key.to_owned(), 0, Box::<S>::default()));
        let result = advance(&mut state, seen);
        let mut folds = self.0.lock();
        if !folds.iter().any(same) {
            folds.push(Fold { key, seen: len, state });
        }
        result
    }
}
