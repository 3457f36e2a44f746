//! The changes of state that a fiber may make.

use cordis::FiberState::{self, Active, Disposed, Failed, Loading, Pending, Unloading};

pub fn is_transition(from: FiberState, to: FiberState) -> bool {
    matches!(
        (from, to),
        (Pending, Loading | Unloading)
            | (Loading, Active | Unloading)
            | (Active, Unloading)
            | (Unloading, Disposed | Failed | Loading | Pending)
            | (Failed, Loading | Pending | Unloading)
    )
}
