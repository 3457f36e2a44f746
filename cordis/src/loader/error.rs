//! Why config was refused.

use std::fmt;

use super::Place;

/// Config was refused. The rows that ran before still do, unless [`rollback`](Self::rollback) says otherwise.
#[derive(Clone)]
#[non_exhaustive]
pub struct LoadError {
    /// What is wrong with it. There is at least one.
    pub problems: Vec<Problem>,
    /// The earlier rows that could not be restored.
    pub rollback: Vec<Problem>,
}

/// One cause of a [`LoadError`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Problem {
    /// Where it was written.
    pub place: Place,
    /// The id of its row and the name of that row's plugin, if it has one.
    pub row: Option<(String, String)>,
    /// How far the update had got.
    pub step: Step,
    /// What is wrong.
    pub why: String,
}

/// A step of an update. Only the last touches what runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// Reading and patching the files.
    Compose,
    /// Checking rows against the catalogue.
    Check,
    /// Starting plugins.
    Start,
}

impl Problem {
    pub(super) fn in_text(place: Place, why: impl Into<String>) -> Self {
        Self { place, row: None, step: Step::Compose, why: why.into() }
    }

    pub(super) fn in_file(file: &str, why: impl Into<String>) -> Self {
        Self::in_text(Place { file: file.into(), line: 0 }, why)
    }

    pub(super) fn unknown<'a>(
        place: Place,
        what: &str,
        name: &str,
        known: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        let name = format!("{name:.100}");
        let lower = name.to_lowercase();
        let distance =
            |known: &&str| strsim::osa_distance(&lower, &format!("{known:.100}").to_lowercase());
        let why = match known.into_iter().min_by_key(distance) {
            Some(nearest) => format!("there is no {what} `{name}`; the nearest is `{nearest}`"),
            None => format!("there is no {what} `{name}`, nor any other"),
        };
        Self::in_text(place, why)
    }
}

impl From<Problem> for LoadError {
    fn from(problem: Problem) -> Self {
        vec![problem].into()
    }
}

impl From<Vec<Problem>> for LoadError {
    fn from(problems: Vec<Problem>) -> Self {
        Self { problems, rollback: Vec::new() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.place)?;
        if let Some((id, name)) = &self.row {
            let failed = if self.step == Step::Start { " did not start" } else { "" };
            write!(f, "row `{id}` ({name}){failed}: ")?;
        }
        f.write_str(&self.why)
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = |all: &[Problem]| Vec::from_iter(all.iter().map(Problem::to_string)).join("\n");
        f.write_str(&lines(&self.problems))?;
        if !self.rollback.is_empty() {
            write!(f, "\nThe earlier config could not be restored:\n{}", lines(&self.rollback))?;
        }
        Ok(())
    }
}

/// The same as `Display`, so that a `main` that returns it prints a sentence.
impl fmt::Debug for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for LoadError {}
