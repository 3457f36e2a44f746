//! The tools, as a model calls them.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod edits;
mod guards;
mod images;
mod jobs;
mod lifecycles;
mod lsp;
mod reads;
mod shells;
mod standard;
mod support;
mod terminals;
mod web;
