//! Whose code this thread is polling, so that a wait on oneself can be refused.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{FiberId, Kernel, Load};

type Frames = SmallVec<[Frame; 16]>;

crate::sync::thread_local! {
    // Without a destructor it stays usable in other thread-locals' destructors.
    static STACK: ManuallyDrop<RefCell<Frames>> =
        const { ManuallyDrop::new(RefCell::new(SmallVec::new_const())) };
}

/// A setup, or the disposer, task or call of one effect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Frame {
    kernel: usize,
    pub(super) fiber: FiberId,
    /// 0 for the setup.
    effect: u64,
}

impl Frame {
    /// Starts work that the frames below it don't wait for.
    pub(crate) const BOUNDARY: Self = Self { kernel: 0, fiber: FiberId::REFUSED, effect: 0 };

    pub(crate) fn setup(load: &Load) -> Self {
        Self::effect(load, 0)
    }

    pub(crate) fn effect(load: &Load, effect: u64) -> Self {
        Self { kernel: Arc::as_ptr(&load.kernel).addr(), fiber: load.fiber, effect }
    }

    pub(super) fn is_setup_of(&self, fiber: FiberId) -> bool {
        self.fiber == fiber && self.effect == 0
    }

    /// The effect that it is the code of, if that belongs to the fiber of `load`.
    pub(crate) fn effect_in(&self, load: &Load) -> Option<u64> {
        (self.fiber == load.fiber).then_some(self.effect)
    }

    /// Runs `work`, which must not unwind, in this frame.
    #[inline]
    pub(crate) fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        STACK.with(|stack| stack.borrow_mut().push(self));
        let result = work();
        STACK.with(|stack| {
            let mut stack = stack.borrow_mut();
            stack.pop();
            if stack.is_empty() && stack.spilled() {
                stack.shrink_to_fit();
            }
        });
        result
    }

    /// The frames of `kernel` that wait for the code being polled.
    pub(crate) fn callers(kernel: *const Kernel) -> Frames {
        STACK.with(|stack| {
            let stack = stack.borrow();
            let waiting = stack.iter().rev().take_while(|frame| **frame != Self::BOUNDARY);
            waiting.filter(|frame| frame.kernel == kernel.addr()).copied().collect()
        })
    }
}
