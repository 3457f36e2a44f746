//! A growing list whose snapshots share their items.

use std::ops::Range;
use std::sync::Arc;

const BITS: u32 = 5;
const WIDTH: usize = 1 << BITS;

/// A trie of 32-way nodes. A clone copies one pointer; a push copies only those nodes on its path
/// that a clone still holds.
#[derive(Clone)]
pub(crate) struct SharedList<T> {
    root: Arc<Node<T>>,
    /// The levels of branches above the leaves.
    height: u32,
    len: usize,
}

#[derive(Clone)]
enum Node<T> {
    Leaf(Vec<T>),
    Branch(Vec<Arc<Node<T>>>),
}

impl<T> Node<T> {
    fn empty(height: u32) -> Arc<Self> {
        Arc::new(if height == 0 { Self::Leaf(Vec::new()) } else { Self::Branch(Vec::new()) })
    }
}

impl<T> Default for SharedList<T> {
    fn default() -> Self {
        Self { root: Node::empty(0), height: 0, len: 0 }
    }
}

fn branch_of(index: usize, height: u32) -> usize {
    (index >> (BITS * height)) % WIDTH
}

impl<T: Clone> SharedList<T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn push(&mut self, item: T) {
        if self.len == WIDTH << (BITS * self.height) {
            self.root = Arc::new(Node::Branch(vec![self.root.clone()]));
            self.height += 1;
        }
        let (mut node, mut height) = (&mut self.root, self.height);
        loop {
            match Arc::make_mut(node) {
                Node::Leaf(items) => break items.push(item),
                Node::Branch(children) => {
                    let branch = branch_of(self.len, height);
                    height -= 1;
                    if branch == children.len() {
                        children.push(Node::empty(height));
                    }
                    node = &mut children[branch];
                }
            }
        }
        self.len += 1;
    }

    /// Replaces the item at `index`, which must be in bounds.
    pub(crate) fn set(&mut self, index: usize, item: T) {
        self.leaf_mut(index, |_, _| {})[index % WIDTH] = item;
    }

    /// Keeps the first `len` items.
    pub(crate) fn truncate(&mut self, len: usize) {
        match len.checked_sub(1) {
            _ if len >= self.len => {}
            None => *self = Self::default(),
            Some(last) => {
                let leaf = self.leaf_mut(last, |children, branch| children.truncate(branch + 1));
                leaf.truncate(last % WIDTH + 1);
                self.len = len;
            }
        }
    }

    /// Unshares the path to `index`, showing `visit` each node's children and the one on the path.
    fn leaf_mut(
        &mut self,
        index: usize,
        visit: impl Fn(&mut Vec<Arc<Node<T>>>, usize),
    ) -> &mut Vec<T> {
        let (mut node, mut height) = (&mut self.root, self.height);
        loop {
            match Arc::make_mut(node) {
                Node::Leaf(items) => return items,
                Node::Branch(children) => {
                    let branch = branch_of(index, height);
                    visit(children, branch);
                    (node, height) = (&mut children[branch], height - 1);
                }
            }
        }
    }

    pub(crate) fn get(&self, index: usize) -> Option<&T> {
        (index < self.len).then(|| &self.leaf(index)[index % WIDTH])
    }

    /// The items in `range`, as far as the list reaches.
    pub(crate) fn range(&self, range: Range<usize>) -> impl DoubleEndedIterator<Item = &T> {
        (range.start..range.end.min(self.len)).map(|index| &self.leaf(index)[index % WIDTH])
    }

    fn leaf(&self, index: usize) -> &[T] {
        let (mut node, mut height) = (&self.root, self.height);
        loop {
            match &**node {
                Node::Leaf(items) => return items,
                Node::Branch(children) => node = &children[branch_of(index, height)],
            }
            height -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::SharedList;

    #[test]
    fn snapshots_keep_their_items_as_the_list_grows_through_three_levels() {
        let mut list = SharedList::default();
        let mut snapshots = Vec::new();
        for item in 0..40_000 {
            if [0, 31, 32, 33, 1024, 1025, 32_768].contains(&item) {
                snapshots.push((item, list.clone()));
            }
            list.push(item);
        }
        for (len, mut snapshot) in snapshots {
            assert_eq!(snapshot.get(len), None);
            snapshot.push(usize::MAX);
            assert!(snapshot.range(0..usize::MAX).copied().eq((0..len).chain([usize::MAX])));
        }
        for len in [0, 1, 32, 33, 1024, 39_999] {
            let mut cut = list.clone();
            cut.truncate(len);
            (len..len + 70).for_each(|item| cut.push(item + 1));
            cut.set(len, 0);
            let expected = (0..len).chain([0]).chain(len + 2..len + 71);
            assert!(cut.range(0..usize::MAX).copied().eq(expected), "cut at {len}");
        }
        assert!(list.range(0..usize::MAX).copied().eq(0..40_000));
    }
}
