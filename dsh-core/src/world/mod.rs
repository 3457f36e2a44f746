//! The machine that an agent works on: the seams for files, processes and the shell.
//!
//! A *world* is one plugin that provides [`Fs`], [`Processes`] and [`Shell`]. Tools know only those, so
//! swapping that plugin moves them all. A tool reaches them through the calling agent's
//! [`Workspace`](crate::sandbox::Workspace), which keeps to the sandbox.

mod capture;
mod fs;
mod process;
mod search;

pub use capture::Capture;
pub use fs::{Entry, Expect, Fs, Kind, Metadata, Places, Version};
pub use process::{
    Command, Control, Finished, Input, Output, Process, Processes, Shell, Signal, Streams, Tree,
};
pub use search::{Found, FoundFile, Line, Search};
