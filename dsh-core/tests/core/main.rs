//! Behaviour tests of `dsh-core`, through its public API.

mod agents;
mod cancel;
mod compaction;
mod compile_errors;
mod harness;
mod imports;
mod inbox;
mod lifecycles;
mod loops;
mod presets;
mod replay;
mod requests;
mod resume;
mod runs;
mod safety;
mod side_requests;
mod store_failures;
mod stress;
mod support;
mod system_prompt;
mod tools;
mod turns;
