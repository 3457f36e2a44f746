//! The seams for the web: fetching a page, and searching.

use cordis::Result;

/// Reads pages. It runs where the harness does, whatever an agent's world and sandbox are.
///
/// Test a provider with `testing::check_web_fetch`.
#[cordis::service(name = "web-fetch")]
pub trait WebFetch {
    /// The page at `url`, whatever its status. An address that isn't HTTP or HTTPS is an error, and so is
    /// content that isn't text.
    async fn fetch(&self, url: &str) -> Result<Page>;
}

/// A page, as text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Page {
    /// Its address, after redirects.
    pub url: String,
    /// Its HTTP status.
    pub status: u16,
    /// HTML as Markdown, and other text as it is.
    pub text: String,
    /// Whether there was more than is read.
    pub cut_off: bool,
}

/// Searches the web.
///
/// Test a provider with `testing::check_web_search`.
#[cordis::service(name = "web-search")]
pub trait WebSearch {
    /// Up to `limit` pages, the best first.
    async fn search(&self, query: &str, limit: usize) -> Result<Vec<Hit>>;
}

/// A page that a search found.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hit {
    /// Its title.
    pub title: String,
    /// Its address.
    pub url: String,
    /// A few lines of it, as plain text.
    pub snippet: String,
}
