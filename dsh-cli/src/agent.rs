//! Opening a session as it was made.

use std::path::PathBuf;

use dsh_core::SetupError;
use dsh_core::agent::AgentBuilder;
use dsh_core::prelude::*;
use dsh_core::session::store::StoreError;
use dsh_core::session::{Log, ModelName};
use serde_json::Value;

use crate::args::{AgentOptions, Layers};
use crate::exit::Exit;
use crate::profile::{CUSTOM, DEFAULT_PRESET};

/// The folder and the layers that a session was begun with. They are stored as its parameters, since in another folder
/// an approved command would do something else, and without a layer it might lack a guard.
#[derive(Clone)]
pub(crate) struct Setting {
    folder: String,
    flags: Vec<String>,
}

impl Setting {
    pub(crate) fn new(folder: PathBuf, layers: &Layers) -> Self {
        let whole = |path: &PathBuf| path.canonicalize().unwrap_or_else(|_| path.clone());
        let patches = layers.patch.iter().map(|path| format!("--patch {}", whole(path).display()));
        let flags = layers.profile.iter().map(|name| format!("--profile {name}")).chain(patches);
        Self { folder: folder.to_string_lossy().into(), flags: flags.collect() }
    }

    pub(crate) fn params(&self) -> Value {
        json!({ "folder": self.folder, "flags": self.flags })
    }

    pub(crate) fn other_folder<'a>(&self, log: &'a Log) -> Option<&'a str> {
        log.header().params["folder"].as_str().filter(|folder| *folder != self.folder)
    }

    fn check(&self, log: &Log) -> Result<(), Exit> {
        let (id, stored) = (&log.header().id, &log.header().params);
        let flags = stored["flags"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let lacking =
            Vec::from_iter(flags.filter(|flag| !self.flags.iter().any(|given| given == flag)));
        let why = match self.other_folder(log) {
            Some(folder) => format!("in {folder}; run this there"),
            _ if !lacking.is_empty() => format!("with `{}`; add that", lacking.join(" ")),
            _ => return Ok(()),
        };
        Err(Exit::usage(format_args!(
            "`{id}` was begun {why}, or make a copy for here with `dsh sessions fork {id}`"
        )))
    }
}

pub(crate) async fn stored(harness: &Harness, options: &AgentOptions) -> Result<Option<Log>, Exit> {
    let Some(id) = &options.session else { return Ok(None) };
    match harness.read_session(id).await {
        Err(SetupError::Store(StoreError::NotFound(_))) => Ok(None),
        read => Ok(Some(read?)),
    }
}

fn last_model(log: &Log) -> Option<&ModelName> {
    log.request_header().map(|header| &header.settings.model).or(log.header().model.as_ref())
}

/// An agent such as the session has had.
pub(crate) fn like(harness: &Harness, log: &Log) -> AgentBuilder {
    let builder = harness.preset(log.header().preset.as_deref().unwrap_or(DEFAULT_PRESET));
    last_model(log).into_iter().fold(builder, |it, model| it.model(model.as_str()))
}

/// The model that the options choose. A session's history goes to no other provider unasked.
pub(crate) fn chosen_model(
    options: &AgentOptions,
    stored: Option<&Log>,
) -> Result<Option<String>, Exit> {
    let custom = stored.and_then(last_model).filter(|model| model.provider() == CUSTOM);
    Ok(match (&options.base_url, &options.model, custom) {
        (Some(_), Some(model), _) => Some(format!("{CUSTOM}/{model}")),
        (Some(_), None, same) => {
            Some(same.map_or(format!("{CUSTOM}/default"), ToString::to_string))
        }
        (None, None, Some(_)) => {
            return Err(Exit::usage("this session needs its `--base-url` again"));
        }
        (None, model, _) => model.clone(),
    })
}

pub(crate) async fn open_agent(
    harness: &Harness,
    setting: &Setting,
    options: &AgentOptions,
) -> Result<LocalAgent, Exit> {
    let stored = stored(harness, options).await?;
    stored.iter().try_for_each(|log| setting.check(log))?;
    let builder = match (&stored, &options.preset) {
        (Some(log), Some(preset)) if log.header().preset.as_ref() != Some(preset) => {
            return Err(Exit::usage("a session can't change its preset; leave out `--preset`"));
        }
        (Some(log), _) => like(harness, log),
        (None, preset) => {
            harness.preset(preset.as_deref().unwrap_or(DEFAULT_PRESET)).params(setting.params())
        }
    };
    let builder =
        chosen_model(options, stored.as_ref())?.into_iter().fold(builder, AgentBuilder::model);
    let agent = match &options.session {
        Some(id) => builder.open(id).await?,
        None => builder.create().await?,
    };
    agent.local().ok_or_else(|| Exit::failed("the agent is not local"))
}
