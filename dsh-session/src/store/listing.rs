use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::StoreError;
use crate::{InvalidName, Owner, SessionHeader, SessionId, SessionState};

/// What a store knows of a session without reading its log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct SessionInfo {
    /// Its fixed header.
    pub header: Arc<SessionHeader>,
    /// How many records it has.
    pub len: u64,
    /// What it needs next.
    pub state: SessionState,
    /// The time of its last own record, or else of its creation, in Unix milliseconds.
    pub updated_at: u64,
}

impl SessionInfo {
    /// That of a session with no records of its own.
    pub fn new(header: Arc<SessionHeader>, state: SessionState) -> Self {
        Self { len: header.shared_len(), updated_at: header.created_at, header, state }
    }

    /// For [`SessionStore::fork`](super::SessionStore::fork): checks that this is still `source`, and
    /// has the records that `fork` is to share.
    ///
    /// # Errors
    /// [`StoreError::NotFound`] if not.
    pub fn check_source(
        &self,
        source: &SessionHeader,
        fork: &SessionHeader,
    ) -> Result<(), StoreError> {
        let fits = *self.header == *source && self.len >= fork.shared_len();
        fits.then_some(()).ok_or_else(|| StoreError::NotFound(source.id.clone()))
    }

    /// Its place in a list.
    pub fn cursor(&self) -> Cursor {
        Cursor::of(&self.header)
    }
}

/// A place in a list of sessions. It stays right as sessions come and go, and converts to and from
/// text that is safe in a URL.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Cursor {
    /// When the session there was created.
    pub created_at: u64,
    /// Its id, which settles ties byte by byte.
    pub id: SessionId,
}

impl Cursor {
    pub(super) fn of(header: &SessionHeader) -> Self {
        Self { created_at: header.created_at, id: header.id.clone() }
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.created_at, self.id)
    }
}

impl FromStr for Cursor {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let cursor = text.split_once('-').and_then(|(time, id)| {
            Some(Self { created_at: time.parse().ok()?, id: id.parse().ok()? })
        });
        cursor.ok_or_else(|| InvalidName::new(text, "a cursor: use the `next` of a page"))
    }
}

impl From<Cursor> for String {
    fn from(cursor: Cursor) -> Self {
        cursor.to_string()
    }
}

impl TryFrom<String> for Cursor {
    type Error = InvalidName;

    fn try_from(text: String) -> Result<Self, InvalidName> {
        text.parse()
    }
}

/// Some of the sessions that pass a [`Filter`], newest first.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Page {
    /// The sessions.
    pub sessions: Vec<SessionInfo>,
    /// If there are more, what to give [`Filter::after`] for them.
    pub next: Option<Cursor>,
}

/// Which sessions to list.
///
/// ```
/// use dsh_session::SessionState;
/// use dsh_session::store::Filter;
///
/// let to_approve = Filter::owned_by("ada").state(SessionState::Waiting).limit(20);
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Filter {
    /// Only those of this owner.
    pub owner: Option<Owner>,
    /// Only those in this state.
    pub state: Option<SessionState>,
    /// Only those that are listed after this place, which are the older ones.
    pub after: Option<Cursor>,
    /// The size of the page.
    pub limit: usize,
}

impl Filter {
    pub(crate) const MAX_LIMIT: usize = 10_000;

    /// Every session, of any owner or none.
    pub fn all() -> Self {
        Self { owner: None, state: None, after: None, limit: 100 }
    }

    /// The sessions of `owner`.
    pub fn owned_by(owner: impl Into<Owner>) -> Self {
        Self { owner: Some(owner.into()), ..Self::all() }
    }

    /// Only the sessions in `state`.
    pub fn state(self, state: SessionState) -> Self {
        Self { state: Some(state), ..self }
    }

    /// The page that follows one with this [`next`](Page::next). `None` is the first page.
    pub fn after(self, cursor: impl Into<Option<Cursor>>) -> Self {
        Self { after: cursor.into(), ..self }
    }

    /// Sets the size of the page, which is 100 by default, at least 1 and at most 10,000.
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// The page among `headers`. `info` is asked only until that is full.
    pub(super) fn page(
        &self,
        headers: impl IntoIterator<Item = Arc<SessionHeader>>,
        info: impl FnMut(Arc<SessionHeader>) -> Option<SessionInfo>,
    ) -> Vec<SessionInfo> {
        let owned = headers.into_iter().filter(|it| self.owner.is_none() || self.owner == it.owner);
        let mut headers: Vec<_> = owned
            .filter(|header| self.after.as_ref().is_none_or(|after| Cursor::of(header) < *after))
            .collect();
        headers.sort_by(|a, b| (b.created_at, &b.id).cmp(&(a.created_at, &a.id)));
        let infos = headers.into_iter().filter_map(info);
        infos
            .filter(|it| self.state.is_none_or(|state| state == it.state))
            .take(self.limit)
            .collect()
    }
}
