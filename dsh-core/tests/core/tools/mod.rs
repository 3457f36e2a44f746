//! Tools and their pipeline.

#![allow(clippy::unwrap_used, reason = "helpers fail their test as the test itself would")]

mod cancelling;
mod durability;
mod policies;
mod results;
mod scheduling;
mod schemas;
mod spilling;
mod supplied;
mod support;
