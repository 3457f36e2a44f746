//! Fetching pages, and searching.

mod address;
mod fetch;
mod markdown;
mod search;

pub use fetch::{HttpFetch, http_fetch};
pub use search::{brave_search, searxng};
