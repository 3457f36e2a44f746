use futures_channel::oneshot::{self, Receiver, Sender};

/// Futures waiting for a change. Dropping the list wakes them with no value.
pub(crate) struct Waiters<T>(Vec<Sender<T>>);

impl<T> Default for Waiters<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Clone> Waiters<T> {
    pub(crate) fn subscribe(&mut self) -> Receiver<T> {
        // Sweeping only before the list would grow keeps abandoned waits from piling up cheaply.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|sender| !sender.is_canceled());
        }
        let (sender, receiver) = oneshot::channel();
        self.0.push(sender);
        receiver
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn send(self, value: &T) {
        for sender in self.0 {
            sender.send(value.clone()).ok();
        }
    }
}
