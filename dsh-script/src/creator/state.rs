//! An agent's own plugins, as its log has them.

use std::collections::BTreeMap;
use std::sync::Arc;

use dsh_core::prelude::*;
use dsh_core::session::{CallId, CustomEvent, ErrorCode, Failure, Projection, Record};
use serde::{Deserialize, Serialize};

/// `script/defined`: a version of a plugin, which never changes. Nothing of it has run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Defined {
    /// The plugin's id.
    pub plugin: String,
    /// The version's id, such as `v2`. It is unique in the session.
    pub package: String,
    /// A title.
    pub name: String,
    /// What it is for.
    pub purpose: String,
    /// Its TypeScript.
    pub code: Arc<str>,
    /// The call that defined it.
    pub call: CallId,
}

impl CustomEvent for Defined {
    const TYPE: &'static str = "script/defined";
}

/// `script/mounted`: which version of a plugin runs from here on, if any.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Mounted {
    /// The plugin's id.
    pub plugin: String,
    /// The version.
    pub package: Option<String>,
}

impl CustomEvent for Mounted {
    const TYPE: &'static str = "script/mounted";
}

/// `script/undefined`: a plugin is unmounted, and its versions can't run again.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Undefined {
    /// The plugin's id.
    pub plugin: String,
}

impl CustomEvent for Undefined {
    const TYPE: &'static str = "script/undefined";
}

/// Each with its sequence number.
#[derive(Default)]
struct Logged {
    count: usize,
    defined: Vec<(u64, Arc<Defined>)>,
    mounted: BTreeMap<String, (u64, String)>,
}

impl Projection for Logged {
    fn apply(&mut self, record: &Record) {
        match &record.event {
            event if let Some(Ok(defined)) = event.decode::<Defined>() => {
                self.count += 1;
                self.defined.push((record.seq, Arc::new(defined)));
            }
            event if let Some(Ok(Mounted { plugin, package })) = event.decode() => {
                self.mounted.remove(&plugin);
                self.mounted.extend(package.map(|package| (plugin, (record.seq, package))));
            }
            event if let Some(Ok(Undefined { plugin })) = event.decode() => {
                self.mounted.remove(&plugin);
                self.defined.retain(|(_, it)| it.plugin != plugin);
            }
            _ => {}
        }
    }
}

/// A subagent has its parent's plugins by its scope, and must not mount them again from a forked log.
fn first_own(agent: &LocalAgent) -> u64 {
    if agent.parent().is_some() { agent.header().shared_len() } else { 0 }
}

pub(super) fn defined(agent: &LocalAgent) -> Vec<Arc<Defined>> {
    let first = first_own(agent);
    agent.session().project(|it: &Logged| {
        it.defined.iter().filter(|(seq, _)| *seq >= first).map(|(_, it)| it.clone()).collect()
    })
}

/// The versions that are to run, in the order in which they were mounted.
pub(super) fn wanted(agent: &LocalAgent) -> Vec<Arc<Defined>> {
    let mut mounted =
        agent.session().project(|it: &Logged| Vec::from_iter(it.mounted.values().cloned()));
    mounted.sort();
    let all = if mounted.is_empty() { Vec::new() } else { defined(agent) };
    mounted
        .iter()
        .filter_map(|(_, package)| all.iter().find(|it| it.package == *package).cloned())
        .collect()
}

pub(super) fn next_package(agent: &LocalAgent) -> String {
    format!("v{}", agent.session().project(|it: &Logged| it.count) + 1)
}

pub(super) fn invalid(why: impl std::fmt::Display) -> Error {
    Failure::new(ErrorCode::InvalidArgs, why).into()
}

/// The version of `plugin` with this id, or else its latest.
pub(super) fn find(
    agent: &LocalAgent,
    plugin: &str,
    package: Option<&str>,
) -> Result<Arc<Defined>> {
    let found = defined(agent)
        .into_iter()
        .rfind(|it| it.plugin == plugin && package.is_none_or(|id| it.package == id));
    found.ok_or_else(|| {
        invalid("You have no such plugin or version. `cordis_inspect_self` lists them.")
    })
}
