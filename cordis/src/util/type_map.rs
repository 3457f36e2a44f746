use std::any::TypeId;
use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

/// A map from types that only grows, and is read without a lock: a trie of write-once cells.
pub(crate) struct TypeMap<V>(OnceLock<Box<Node<V>>>);

struct Node<V> {
    key: TypeId,
    value: V,
    children: [TypeMap<V>; 4],
}

impl<V> Default for TypeMap<V> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<V> TypeMap<V> {
    #[inline]
    pub(crate) fn get(&self, key: TypeId) -> Option<&V> {
        let mut path = Path::to(key);
        let mut node = self.0.get()?;
        while node.key != key {
            node = node.children[path.next_branch()].0.get()?;
        }
        Some(&node.value)
    }

    pub(crate) fn get_or_insert(&self, key: TypeId, make: impl Fn() -> V) -> &V {
        let mut path = Path::to(key);
        let mut map = self;
        loop {
            let node = map.0.get_or_init(|| {
                Box::new(Node { key, value: make(), children: Default::default() })
            });
            if node.key == key {
                return &node.value;
            }
            map = &node.children[path.next_branch()];
        }
    }
}

/// The branches that lead to a key. A `TypeId` is a hash already, so its bits serve as they are.
struct Path(u64);

impl Path {
    #[inline]
    fn to(key: TypeId) -> Self {
        let mut path = Self(0);
        key.hash(&mut path);
        path
    }

    #[inline]
    fn next_branch(&mut self) -> usize {
        self.0 = self.0.rotate_right(2);
        (self.0 & 3) as usize
    }
}

impl Hasher for Path {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |bits, byte| bits.rotate_left(8) ^ u64::from(*byte));
    }

    #[inline]
    fn write_u64(&mut self, bits: u64) {
        self.0 ^= bits;
    }
}
