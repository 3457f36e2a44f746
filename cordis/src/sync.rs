//! The locks, atomics and thread-locals of the kernel, named once so that a model checker can stand
//! in for them under `--cfg shuttle`.

#[cfg(shuttle)]
mod modelled;

pub(crate) use std::sync::atomic::Ordering;
#[cfg(not(shuttle))]
pub(crate) use std::{
    sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize},
    thread_local,
};

#[cfg(shuttle)]
pub(crate) use modelled::*;
#[cfg(not(shuttle))]
pub(crate) use parking_lot::{Mutex, MutexGuard, RwLock};
