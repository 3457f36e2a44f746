use smallvec::SmallVec;

/// Values in order of insertion, each removable by its id in amortised logarithmic time.
pub(crate) struct Ledger<T> {
    /// Sorted by id. The last entry is never a gap.
    entries: SmallVec<[(u64, Option<T>); 1]>,
    gaps: usize,
    last_id: u64,
}

impl<T> Default for Ledger<T> {
    fn default() -> Self {
        Self { entries: SmallVec::new(), gaps: 0, last_id: 0 }
    }
}

impl<T> Ledger<T> {
    /// Ids start at 1 and are never reused.
    pub(crate) fn push(&mut self, value: T) -> u64 {
        self.last_id += 1;
        self.entries.push((self.last_id, Some(value)));
        self.last_id
    }

    pub(crate) fn get_mut(&mut self, id: u64) -> Option<&mut T> {
        self.place(id)?.as_mut()
    }

    pub(crate) fn remove(&mut self, id: u64) -> Option<T> {
        let value = self.place(id)?.take()?;
        self.gaps += 1;
        while matches!(self.entries.last(), Some((_, None))) {
            self.entries.pop();
            self.gaps -= 1;
        }
        if self.gaps > self.entries.len() / 2 {
            self.entries.retain(|(_, value)| value.is_some());
            self.gaps = 0;
        }
        Some(value)
    }

    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = (u64, &T)> {
        self.entries.iter().filter_map(|(id, value)| Some((*id, value.as_ref()?)))
    }

    pub(crate) fn iter_mut(&mut self) -> impl DoubleEndedIterator<Item = (u64, &mut T)> {
        self.entries.iter_mut().filter_map(|(id, value)| Some((*id, value.as_mut()?)))
    }

    fn place(&mut self, id: u64) -> Option<&mut Option<T>> {
        let index = match self.entries.last() {
            Some((last, _)) if *last == id => self.entries.len() - 1,
            _ => self.entries.binary_search_by_key(&id, |(id, _)| *id).ok()?,
        };
        Some(&mut self.entries[index].1)
    }
}
