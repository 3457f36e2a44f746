//! The kernel's behaviour, through its public API.

#![allow(clippy::unwrap_used, reason = "helpers fail their test as the test itself would")]

mod compile_errors;
mod config;
mod contexts;
mod diagnosis;
mod effects;
mod events;
mod fibers;
mod forms;
mod inspection;
mod leases;
mod loader;
mod model;
mod observers;
mod optional;
mod overlaps;
mod reentrancy;
mod registry;
mod root;
mod runtime;
mod scopes;
mod services;
mod support;
mod test_kit;
mod threads;
mod timers;
mod transitions;
