//! The HTTP API, and MCP in both directions: our server with our client, and each with the reference implementations.

#![cfg(all(feature = "http", feature = "mcp"))]
#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod both;
mod files;
mod http;
mod reference;
mod support;
