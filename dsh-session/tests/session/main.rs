//! The behaviour of the session log and its stores, through their public API.

#![allow(clippy::unwrap_used, reason = "helpers fail their test as the test itself would")]

mod announcing;
mod derived;
mod following;
mod format;
mod imports;
mod jsonl;
mod rules;
mod stores;
mod support;
