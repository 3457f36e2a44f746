//! The seam for language servers: what a name in source code means, and what is wrong in a file.

use std::path::{Path, PathBuf};

use cordis::Result;

use crate::sandbox::Workspace;

/// Answers questions about the files of a workspace, as they are on disk at that moment, though it may miss
/// a change to an ignored one. Whatever it starts
/// for that runs in the workspace's sandbox. Each `file` is [resolved](Workspace::to_read).
///
/// Test a provider with `testing::check_lsp`.
#[cordis::service(name = "lsp")]
pub trait Lsp {
    /// The places that have this `relation` to the name at `place`.
    async fn find(
        &self,
        workspace: &Workspace,
        relation: Relation,
        place: Place,
    ) -> Result<Vec<Place>>;

    /// The type and documentation of the name at `place`, as Markdown. It is empty if there is none.
    async fn hover(&self, workspace: &Workspace, place: Place) -> Result<String>;

    /// The errors and warnings in `file`.
    async fn diagnostics(&self, workspace: &Workspace, file: &Path) -> Result<Vec<Diagnostic>>;
}

/// How a place relates to a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Relation {
    /// It defines it.
    Definition,
    /// It uses or declares it.
    Reference,
    /// It implements it.
    Implementation,
}

/// A place in a file.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// The file.
    pub file: PathBuf,
    /// The line, from 1.
    pub line: u32,
    /// The column, from 1, in UTF-16 units.
    pub column: u32,
}

/// Something that is wrong in a file.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Diagnostic {
    /// How wrong.
    pub severity: Severity,
    /// Where.
    pub place: Place,
    /// What.
    pub message: String,
}

/// How much a [`Diagnostic`] matters, from most to least.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// The code is wrong.
    Error,
    /// It may be.
    Warning,
    /// A remark or a hint.
    Note,
}
