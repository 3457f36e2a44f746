//! The program as people run it, and config that changes under running agents.

#![allow(clippy::unwrap_used, reason = "helpers fail their test as the test itself would")]

mod chat;
mod config;
mod reference;
mod reloading;
mod run;
mod serving;
mod sessions;
mod standard;
mod support;
