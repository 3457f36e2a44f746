//! The tests of `dsh-script`, in one program.

#![allow(clippy::unwrap_used, reason = "tests")]

mod code_mode;
mod creator;
mod engine;
mod guards;
mod plugins;
mod presets;
mod recovery;
mod rows;
mod support;
mod workflows;
