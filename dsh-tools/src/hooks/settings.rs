//! The files that name hooks.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use dsh_core::Result;
use dsh_core::serde_json::{self, Value};
use serde::{Deserialize, Serialize};

use super::matcher::{Condition, Matcher};

/// Whose format a file has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Product {
    ClaudeCode,
    Codex,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Point {
    SessionStart,
    UserPromptSubmit,
    PreToolUse,
    PermissionRequest,
    Notification,
    PostToolUse,
    PostToolUseFailure,
    SubagentStart,
    SubagentStop,
    Stop,
    SessionEnd,
}

pub(super) struct Hook {
    pub(super) product: Product,
    pub(super) point: Point,
    pub(super) matcher: Matcher,
    pub(super) condition: Option<Condition>,
    pub(super) handler: Handler,
    pub(super) is_sandboxed: bool,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Handler {
    pub(super) command: String,
    /// With these, no shell reads the command.
    pub(super) args: Option<Vec<String>>,
    timeout: Option<f64>,
    #[serde(default, rename = "async")]
    pub(super) is_async: bool,
    #[serde(default)]
    pub(super) async_rewake: bool,
    on_failure: Option<String>,
    #[serde(rename = "if")]
    condition: Option<String>,
}

impl Hook {
    pub(super) fn timeout(&self) -> Duration {
        let usual = Duration::from_secs(if self.point == Point::SessionEnd { 2 } else { 600 });
        self.handler
            .timeout
            .filter(|it| *it > 0.0)
            .and_then(|it| Duration::try_from_secs_f64(it).ok())
            .unwrap_or(usual)
    }

    pub(super) fn blocks_on_failure(&self) -> bool {
        (self.is_sandboxed || self.handler.on_failure.as_deref() == Some("block"))
            && ![Point::Stop, Point::SubagentStop].contains(&self.point)
    }
}

#[derive(Deserialize)]
struct Group {
    matcher: Option<String>,
    hooks: Vec<Value>,
}

/// All that the files say.
#[derive(Default)]
pub(super) struct Settings {
    pub(super) hooks: Vec<Hook>,
    /// Variables for Claude Code's hooks.
    pub(super) env: BTreeMap<String, String>,
    /// The products whose hooks are switched off. The last file to say counts.
    off: Vec<Product>,
}

impl Settings {
    /// Adds a file's hooks, and returns a few words on each that can't be run here.
    pub(super) fn read(
        &mut self,
        product: Product,
        path: &Path,
        text: &str,
    ) -> Result<Vec<String>> {
        let file: Value = match path.extension().is_some_and(|it| it == "toml") {
            // Its own message quotes the line, which may have a key.
            true => toml::from_str(text).map_err(|error| {
                let line = error.span().map_or(1, |at| {
                    text.bytes().take(at.start).filter(|it| *it == b'\n').count() + 1
                });
                format!("{} at line {line}", error.message())
            })?,
            false if text.trim().is_empty() => return Ok(Vec::new()),
            false => serde_json::from_str(text)?,
        };
        if !file.is_object() || !(file["hooks"].is_object() || file["hooks"].is_null()) {
            return Err("it must be an object, with an object of events as its `hooks`".into());
        }
        let is_on =
            file["features"]["hooks"].as_bool().or(file["features"]["codex_hooks"].as_bool());
        if let Some(is_off) = file["disableAllHooks"].as_bool().or(is_on.map(|it| !it)) {
            self.off.retain(|it| *it != product);
            self.off.extend(is_off.then_some(product));
        }
        let env = file["env"]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|_| product == Product::ClaudeCode);
        self.env.extend(env.map(|(name, it)| {
            (name.clone(), it.as_str().map_or_else(|| it.to_string(), String::from))
        }));

        let has_rules =
            |kind: &&str| file["permissions"][*kind].as_array().is_some_and(|it| !it.is_empty());
        let mut left_out = Vec::from_iter(
            ["deny", "ask"]
                .into_iter()
                .filter(has_rules)
                .map(|kind| format!("`permissions.{kind}`")),
        );
        // Codex keeps some of its own state among the events.
        let events = file["hooks"]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, it)| it.is_array() || name.starts_with(char::is_uppercase));
        for (name, groups) in events {
            let at = |error: &dyn std::fmt::Display| format!("in its `{name}` hooks: {error}");
            let groups = Vec::<Group>::deserialize(groups).map_err(|error| at(&error))?;
            let Ok(point) = Point::deserialize(Value::from(&**name)) else {
                left_out.extend((!groups.is_empty()).then(|| format!("the event `{name}`")));
                continue;
            };
            for (matcher, handler) in
                groups.iter().flat_map(|it| it.hooks.iter().map(|handler| (&it.matcher, handler)))
            {
                if let Some(kind) = handler["type"].as_str().filter(|it| *it != "command") {
                    left_out.push(format!("a `{name}` hook of the type `{kind}`"));
                    continue;
                }
                let handler = serde_path_to_error::deserialize::<_, Handler>(handler)
                    .map_err(|error| at(&error))?;
                let matcher = Matcher::new(matcher.as_deref().unwrap_or_default())
                    .map_err(|error| at(&error))?;
                let condition = handler
                    .condition
                    .as_deref()
                    .map(Condition::new)
                    .transpose()
                    .map_err(|error| at(&error))?;
                self.hooks.push(Hook {
                    product,
                    point,
                    matcher,
                    condition,
                    handler,
                    is_sandboxed: false,
                });
            }
        }
        Ok(left_out)
    }

    pub(super) fn finish(mut self, sandboxed: bool) -> Self {
        self.hooks.retain(|hook| !sandboxed || hook.point != Point::SessionEnd);
        self.hooks.iter_mut().for_each(|hook| hook.is_sandboxed = sandboxed);
        self.hooks.retain(|hook| !self.off.contains(&hook.product));
        self
    }
}
