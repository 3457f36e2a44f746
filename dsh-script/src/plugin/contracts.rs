//! What a script registers and is told of, and the declarations that are made from that.

use dsh_core::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::events::EVENTS;
use super::services::{self, AnyService};
use crate::declare::{comment, schema_of, type_of};

#[derive(Deserialize)]
pub(super) struct Manifest {
    pub(super) tools: Vec<ToolSpec>,
    pub(super) sections: Vec<SectionSpec>,
    pub(super) commands: Vec<CommandSpec>,
    pub(super) timers: Vec<Timer>,
    pub(super) listeners: Vec<Listener>,
    pub(super) disposes: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct ToolSpec {
    pub(super) name: String,
    /// What the model is told of it.
    pub(super) description: String,
    /// The JSON Schema of its arguments, which is that of an object. They are checked before it runs.
    pub(super) parameters: Option<serde_json::Map<String, Value>>,
    /// The agent's tools that it calls through `call.tools`. After a crash or an approval it runs again from the top, and
    /// must make the same calls, which give their logged results. So make unique names from `call.id`, and not from `Math.random`.
    #[serde(default)]
    pub(super) uses: Vec<String>,
    /// Whether it changes nothing. It then runs beside other calls, and in plan mode.
    #[serde(default)]
    pub(super) read_only: bool,
    /// How long a call may take. The default is 600.
    pub(super) timeout_seconds: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SectionSpec {
    pub(super) name: String,
    pub(super) text: String,
    /// Lower ones come first. The persona has 0, and the default is 50.
    pub(super) order: Option<i32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct CommandSpec {
    /// Without the slash.
    pub(super) name: String,
    pub(super) description: String,
}

#[derive(Deserialize)]
pub(super) struct Timer {
    pub(super) milliseconds: u64,
    pub(super) repeats: bool,
}

#[derive(Deserialize)]
pub(super) struct Listener {
    pub(super) event: String,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct AgentInfo {
    id: String,
    /// The user or tenant.
    #[serde(skip_serializing_if = "Option::is_none")]
    owner: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    preset: Option<String>,
    /// Its name, if it works inside another agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    subagent: Option<String>,
}

impl From<&LocalAgent> for AgentInfo {
    fn from(agent: &LocalAgent) -> Self {
        let it = agent.header();
        let owner = it.owner.as_ref().map(ToString::to_string);
        Self {
            id: it.id.to_string(),
            owner,
            preset: it.preset.clone(),
            subagent: it.subagent.clone(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct CallInfo {
    /// Unique in its session.
    id: String,
    /// The tool.
    name: String,
    arguments: Value,
    read_only: bool,
    agent: AgentInfo,
}

impl From<&Call> for CallInfo {
    fn from(call: &Call) -> Self {
        let (id, name, arguments) =
            (call.id().to_string(), call.name().into(), call.arguments().clone());
        Self { id, name, arguments, read_only: call.is_read_only(), agent: call.agent().into() }
    }
}

/// The type, with the shared ones by name.
pub(super) fn named_type(mut schema: Value, level: usize) -> String {
    for name in ["AgentInfo", "CallInfo"] {
        if schema["title"] == name {
            return name.into();
        }
        if let Some(shared) = schema.pointer_mut(&format!("/$defs/{name}")) {
            *shared = json!({ "const": format!("\0{name}\0") });
        }
    }
    type_of(&schema, level).replace("\"\\u0000", "").replace("\\u0000\"", "")
}

/// The text of `dsh.d.ts`: the types for script plugins, with this crate's services and `more`.
pub fn declarations(more: &[AnyService]) -> String {
    render(&services::all(more), true)
}

/// `is_trusted` is false for a plugin that an agent mounts.
pub(crate) fn render(services: &[AnyService], is_trusted: bool) -> String {
    let shapes = [
        ("AgentInfo", schema_of::<AgentInfo>()),
        ("CallInfo", schema_of::<CallInfo>()),
        ("ToolSpec", schema_of::<ToolSpec>()),
        ("SectionSpec", schema_of::<SectionSpec>()),
        ("CommandSpec", schema_of::<CommandSpec>()),
    ];
    let shapes = String::from_iter(shapes.map(|(name, mut schema)| {
        schema["title"].take();
        format!("  export interface {name} {}\n\n", named_type(schema, 1))
    }));
    let events =
        String::from_iter(EVENTS.iter().filter(|it| is_trusted || !it.needs_trust).map(|it| {
            let [event, answer] = (it.schemas)().map(|schema| named_type(schema, 2));
            let answer =
                if answer == "null" { "unknown".into() } else { format!("Answer<{answer}>") };
            format!("{}    {:?}: (event: {event}) => {answer};\n", comment(it.about, 2), it.name)
        }));
    let services = String::from_iter(services.iter().map(AnyService::declare));
    format!(
        "{}\n{shapes}  export interface Events {{\n{events}  }}\n\n  export interface Services {{\n{services}  }}\n}}\n",
        include_str!("context.txt")
    )
}
