//! What an agent knows of a file, and the rule that it changes only what it knows.

use std::collections::HashMap;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use dsh_core::prelude::*;
use dsh_core::session::{CustomEvent, ErrorCode, Failure, LogEvent, Projection, Record};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// `fs/observed`: the agent has read or written a file with this content.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Observed {
    /// Its resolved path.
    pub path: String,
    /// The first 32 hex digits of its SHA-256.
    pub digest: String,
}

impl CustomEvent for Observed {
    const TYPE: &'static str = "fs/observed";
}

#[derive(Default)]
struct Seen(HashMap<String, String>);

impl Projection for Seen {
    fn apply(&mut self, record: &Record) {
        if let Some(Ok(Observed { path, digest })) = record.event.decode() {
            self.0.insert(path, digest);
        }
    }
}

pub(super) fn digest(bytes: &[u8]) -> String {
    Sha256::digest(bytes).into_iter().take(16).map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn observe(agent: &LocalAgent, path: &Path, digest: String) -> Result<()> {
    if knowledge(agent, path, Some(&digest)) != Knowledge::Current {
        agent
            .session()
            .append(LogEvent::custom(&Observed { path: path.to_string_lossy().into(), digest })?)?;
    }
    Ok(())
}

fn knowledge(agent: &LocalAgent, path: &Path, digest: Option<&str>) -> Knowledge {
    agent.session().project(|Seen(seen)| match (digest, seen.get(&*path.to_string_lossy())) {
        (None, _) => Knowledge::NoFile,
        (Some(_), None) => Knowledge::Unread,
        (Some(now), Some(then)) if now == then => Knowledge::Current,
        (Some(_), Some(_)) => Knowledge::Outdated,
    })
}

/// What an agent knows of a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Knowledge {
    /// The file doesn't exist.
    NoFile,
    /// It hasn't read it.
    Unread,
    /// The file has changed since it did.
    Outdated,
    /// It has read or written the file as it is.
    Current,
}

/// A change to a file that the sandbox allows, before it is made.
#[derive(Debug)]
#[non_exhaustive]
pub struct Intent {
    /// The agent.
    pub agent: LocalAgent,
    /// The file's resolved path.
    pub path: PathBuf,
    /// What the agent knows of it.
    pub knowledge: Knowledge,
}

impl Intent {
    /// `digest` is that of the file as it is.
    pub(super) fn new(agent: &LocalAgent, path: &Path, digest: Option<&str>) -> Self {
        Self { agent: agent.clone(), path: path.into(), knowledge: knowledge(agent, path, digest) }
    }

    fn check(&self) -> Result<()> {
        let (code, why) = match self.knowledge {
            Knowledge::NoFile | Knowledge::Current => return Ok(()),
            Knowledge::Unread => ("FS_NOT_OBSERVED", "You have not read this file"),
            Knowledge::Outdated => return Err(outdated()),
        };
        Err(Failure::new(
            ErrorCode::Other(code.into()),
            format!("{why}, so it was not changed. Read it first."),
        )
        .into())
    }

    pub(super) async fn clear_write(self) -> Result<()> {
        let ctx = self.agent.context().clone();
        ctx.waterfall(WriteIntent(self), |intent| async move { intent.check() }).await
    }

    pub(super) async fn clear_edit(self) -> Result<()> {
        let ctx = self.agent.context().clone();
        ctx.waterfall(EditIntent(self), |intent| async move { intent.check() }).await
    }
}

pub(super) fn outdated() -> Error {
    let why = "The file has changed since you read it, so it was left alone. Read it again.";
    Failure::new(ErrorCode::Other("FS_STALE_VERSION".into()), why).into()
}

/// `fs/write-intent`: a file is to be made or replaced. A listener refuses with an error, and allows whatever the
/// agent knows by not calling `next`.
#[derive(Debug, Event)]
#[event(name = "fs/write-intent", waterfall(()))]
pub struct WriteIntent(Intent);

/// `fs/edit-intent`: like [`WriteIntent`], for a change to a part of a file.
#[derive(Debug, Event)]
#[event(name = "fs/edit-intent", waterfall(()))]
pub struct EditIntent(Intent);

impl Deref for WriteIntent {
    type Target = Intent;

    fn deref(&self) -> &Intent {
        &self.0
    }
}

impl Deref for EditIntent {
    type Target = Intent;

    fn deref(&self) -> &Intent {
        &self.0
    }
}
