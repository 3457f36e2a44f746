//! The suites for the seams that look things up: language servers and the web.

use cordis::Result;

use super::world::same;
use crate::lsp::{Lsp, Place, Relation, Severity};
use crate::sandbox::Workspace;
use crate::web::{WebFetch, WebSearch};
use crate::world::Expect;

/// Two files of one language, for [`check_lsp`]. Each is a name and a text.
#[derive(Debug, Clone, Copy)]
pub struct LspSample<'a> {
    /// It defines a function `greet`, at the first mention of that.
    pub library: (&'a str, &'a str),
    /// It calls that function at the last mention of it, and has no error.
    pub user: (&'a str, &'a str),
}

/// Checks that an [`Lsp`] finds a definition, references and a type across two files, which it writes to the
/// workspace, and that it notices when they change on disk.
///
/// # Panics
/// At the first promise that is broken.
pub async fn check_lsp(
    lsp: &dyn Lsp,
    workspace: &Workspace,
    LspSample { library, user }: LspSample<'_>,
) {
    let write = async |name: &str, text: &str, at: fn(&str) -> Option<usize>| -> Result<Place> {
        let file = workspace.to_write(name).await?;
        workspace.fs().write(&file, text.into(), Expect::Anything).await?;
        let before = &text[..at(text).ok_or("the sample has no `greet`")?];
        let column = before.rsplit('\n').next().unwrap_or_default().encode_utf16().count();
        Ok(Place { file, line: before.matches('\n').count() as u32 + 1, column: column as u32 + 1 })
    };
    let check = async {
        let defined = write(library.0, library.1, |text| text.find("greet")).await?;
        let used = write(user.0, user.1, |text| text.rfind("greet")).await?;
        let errors = async || -> Result<usize> {
            Ok(lsp
                .diagnostics(workspace, &used.file)
                .await?
                .iter()
                .filter(|it| it.severity == Severity::Error)
                .count())
        };
        same(lsp.find(workspace, Relation::Definition, used.clone()).await?, [defined.clone()])?;
        let references = lsp.find(workspace, Relation::Reference, defined.clone()).await?;
        same(
            (&references, references.contains(&used) && references.contains(&defined)),
            (&references, true),
        )?;
        same(lsp.hover(workspace, used.clone()).await?.contains("greet"), true)?;
        same(errors().await?, 0)?;

        let moved =
            write(library.0, &format!("\n\n{}", library.1), |text| text.find("greet")).await?;
        same(lsp.find(workspace, Relation::Definition, used.clone()).await?, [moved])?;
        write(library.0, &library.1.replace("greet", "salute"), |_| Some(0)).await?;
        same(errors().await? > 0, true)
    };
    check.await.unwrap_or_else(|error| panic!("the language server breaks a promise: {error}"));
}

/// Checks that a [`WebFetch`] reads text, and only that. `serve` puts a page with this status, content type and
/// body where it may be fetched, and returns its address.
///
/// # Panics
/// At the first promise that is broken.
pub async fn check_web_fetch(web: &dyn WebFetch, serve: impl AsyncFn(u16, &str, &[u8]) -> String) {
    let pages: [(u16, &str, &[u8], Option<&str>); 5] = [
        (
            200,
            "text/html",
            b"<script>x()</script><h1>Tea</h1><p>is <a href='/t'>hot</a>",
            Some("# Tea\n\nis [hot](/t)"),
        ),
        (200, "Text/Plain; charset=\"ISO-8859-1\"", b"<b>caf\xe9", Some("<b>caf\u{e9}")),
        (200, "application/json", b"\xef\xbb\xbf{\"a\": 1}", Some("{\"a\": 1}")),
        (404, "text/plain", b"gone", Some("gone")),
        (200, "image/png", b"\x89PNG\0", None),
    ];
    for (status, kind, body, text) in pages {
        let page = web.fetch(&serve(status, kind, body).await).await;
        let found = page.as_ref().ok().map(|page| (page.status, page.text.as_str()));
        assert_eq!(found, text.map(|text| (status, text)), "a page of {kind} gave {page:?}");
    }
    for url in ["file:///", "data:text/plain,x", "tea"] {
        assert!(web.fetch(url).await.is_err(), "{url} is no web address");
    }
}

/// Checks that a [`WebSearch`] keeps to a limit and gives plain text, with a `query` that has three hits or more.
///
/// # Panics
/// At the first promise that is broken.
pub async fn check_web_search(web: &dyn WebSearch, query: &str) {
    for limit in [1, 3] {
        let hits = web
            .search(query, limit)
            .await
            .unwrap_or_else(|error| panic!("the search fails: {error}"));
        assert_eq!(hits.len(), limit, "it returns as many as it is asked for");
        for hit in hits {
            let marked_up = ["</", "&amp;", "&#"]
                .iter()
                .any(|mark| hit.snippet.contains(mark) || hit.title.contains(mark));
            assert!(
                hit.url.starts_with("http") && !hit.title.is_empty() && !marked_up,
                "this is no plain hit: {hit:?}"
            );
        }
    }
}
