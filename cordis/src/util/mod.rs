//! Small containers with no knowledge of the kernel.

mod ledger;
mod type_map;
mod waiters;

pub(crate) use ledger::Ledger;
pub(crate) use type_map::TypeMap;
pub(crate) use waiters::Waiters;

/// Implements `Debug` as the type's name, for types that hold only closures and kernel state.
macro_rules! opaque_debug {
    ($name:ident $(<$($parameter:ident $(: $bound:path)?),*>)?) => {
        impl$(<$($parameter $(: $bound)?),*>)? std::fmt::Debug for $name$(<$($parameter),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use opaque_debug;
