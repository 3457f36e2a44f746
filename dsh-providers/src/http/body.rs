//! A request body that shares its bytes with earlier requests.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use http_body::{Frame, SizeHint};
use serde::Serialize;

/// Encoded messages are sealed into shared pieces of about this size.
const PIECE_BYTES: usize = 64 * 1024;

/// The items of a JSON array, each after a comma. A clone copies only the last, unsealed piece.
#[derive(Default)]
pub(crate) struct Pieces {
    sealed: Vec<Bytes>,
    open: Vec<u8>,
    /// The start of the last item, if that has an array of parts which is still open.
    group: Option<&'static str>,
}

impl Clone for Pieces {
    fn clone(&self) -> Self {
        // A clone becomes a body, and must not be copied again for its last brackets.
        let mut open = Vec::with_capacity(self.open.len() + "]}]}".len());
        open.extend_from_slice(&self.open);
        Self { sealed: self.sealed.clone(), open, group: self.group }
    }
}

impl Pieces {
    pub(crate) fn push(&mut self, item: &impl Serialize) {
        self.open.push(b',');
        self.write(item);
    }

    /// Adds a part to the last item if that began as `group`, and otherwise begins such an item.
    pub(crate) fn push_in(&mut self, group: &'static str, part: &impl Serialize) {
        if self.group == Some(group) {
            return self.push(part);
        }
        self.end_group();
        self.group = Some(group);
        self.open.push(b',');
        self.open.extend_from_slice(group.as_bytes());
        self.write(part);
    }

    fn end_group(&mut self) {
        if self.group.take().is_some() {
            self.open.extend_from_slice(b"]}");
        }
    }

    fn write(&mut self, value: &impl Serialize) {
        // Writing to memory can't fail, and the wire types have only string keys.
        serde_json::to_writer(&mut self.open, value).ok();
        if self.open.len() >= PIECE_BYTES {
            self.sealed.push(std::mem::take(&mut self.open).into_boxed_slice().into());
        }
    }

    /// `head`, which leaves an object and its last array open, then the items, then the end of both.
    pub(crate) fn into_body(mut self, head: Bytes) -> Body {
        let has_items = !self.sealed.is_empty() || !self.open.is_empty();
        self.end_group();
        self.open.extend_from_slice(b"]}");
        let mut pieces = VecDeque::from(self.sealed);
        pieces.push_back(self.open.into());
        if has_items && head.ends_with(b"[") {
            pieces[0].advance(1);
        }
        pieces.push_front(head);
        Body(pieces)
    }
}

pub(crate) struct Body(VecDeque<Bytes>);

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.get_mut().0.pop_front().map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.iter().map(|piece| piece.len() as u64).sum())
    }
}
