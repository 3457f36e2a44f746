//! The locks, atomics and thread-locals of the kernel, named once so that a model checker can stand
//! in for them.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Ordering};
pub(crate) use std::thread_local;

pub(crate) use parking_lot::{Mutex, MutexGuard, RwLock};
