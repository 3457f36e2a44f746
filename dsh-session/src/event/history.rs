use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Message;

/// The data of `history/replace`. Every call must still have its result afterwards.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HistoryEdit {
    /// Who makes it, such as `prune`.
    pub by: String,
    /// In order, with no overlap, and all by positions in the history before the edit.
    pub replacements: Vec<Replacement>,
}

/// One part of a [`HistoryEdit`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Replacement {
    /// The positions of the messages that go. It may be empty.
    pub range: Range<usize>,
    /// The messages that come in their place.
    pub messages: Vec<Arc<Message>>,
}
