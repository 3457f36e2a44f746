//! What a hook has said, by its exit code and its output.

use dsh_core::serde_json::{self, Value};
use dsh_core::world::Finished;

use super::settings::{Hook, Point, Product};

const MAX_TEXT: usize = 10_000;

/// Of one hook or, [merged](Self::and), of several.
#[derive(Default)]
pub(super) struct Said {
    /// Reasons to deny a call, refuse a prompt, object to a result, or keep a turn from ending.
    pub(super) blocks: Vec<String>,
    pub(super) asks: Vec<String>,
    pub(super) allows: bool,
    pub(super) context: Vec<String>,
    /// What the model is to get in the place of a call's result.
    pub(super) output: Option<String>,
    /// Whether the agent is to stop.
    pub(super) stops: bool,
    pub(super) for_user: Vec<String>,
}

fn cut(text: &str) -> String {
    format!("{:.MAX_TEXT$}", text.trim())
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(cut).filter(|it| !it.is_empty())
}

impl Said {
    pub(super) fn and(mut self, other: Self) -> Self {
        self.blocks.extend(other.blocks);
        self.asks.extend(other.asks);
        self.context.extend(other.context);
        self.for_user.extend(other.for_user);
        Self {
            allows: self.allows || other.allows,
            stops: self.stops || other.stops,
            output: other.output.or(self.output),
            ..self
        }
    }

    pub(super) fn blocked(&self) -> Option<String> {
        (!self.blocks.is_empty()).then(|| self.blocks.join("\n"))
    }

    pub(super) fn failure(hook: &Hook, why: String) -> Self {
        let why = format!("the {:?} hook `{:.200}` {why}", hook.point, hook.handler.command);
        Self {
            blocks: Vec::from_iter(hook.blocks_on_failure().then(|| why.clone())),
            for_user: vec![why],
            ..Self::default()
        }
    }

    /// `input` is what the hook was given.
    pub(super) fn of(hook: &Hook, input: &Value, ended: &Finished) -> Self {
        let (output, errors) =
            (ended.stdout.trim_start_matches('\u{feff}').trim(), cut(&ended.stderr));
        let json = (output.starts_with('{') && output.ends_with('}'))
            .then(|| serde_json::from_str::<Value>(output));
        let mut said = match (json, ended.code) {
            _ if ended.stopped => {
                return Self::failure(hook, format!("timed out after {:?}", hook.timeout()));
            }
            (Some(Ok(json)), _) => Self::of_json(hook, input, &json),
            (_, 2) => Self::default(),
            // Such as one that was too long to be read whole.
            (Some(Err(_)), _) if output.contains("\"deny\"") || output.contains("\"block\"") => {
                Self { blocks: vec!["a hook has blocked it".into()], ..Self::default() }
            }
            (Some(Err(error)), 0) => Self::failure(hook, format!("printed bad JSON: {error}")),
            (None, 0)
                if [Point::SessionStart, Point::SubagentStart, Point::UserPromptSubmit]
                    .contains(&hook.point) =>
            {
                Self { context: Vec::from_iter(text(&output.into())), ..Self::default() }
            }
            (None, 0) => Self::default(),
            (_, code) => Self::failure(hook, format!("exited with {code}: {errors}")),
        };
        if ended.code == 2 && said.blocks.is_empty() {
            said.blocks.push(if errors.is_empty() {
                "a hook has blocked it".into()
            } else {
                errors
            });
        }
        if hook.product == Product::Codex && hook.point == Point::PostToolUse {
            said.output = said.blocked().or(said.output);
            said.blocks.clear();
        }
        said
    }

    fn of_json(hook: &Hook, input: &Value, json: &Value) -> Self {
        let (own, mut said) = (&json["hookSpecificOutput"], Self::default());
        let decisions = [
            (&json["decision"], &json["reason"]),
            (&own["permissionDecision"], &own["permissionDecisionReason"]),
            (&own["decision"]["behavior"], &own["decision"]["message"]),
        ];
        for (decision, reason) in decisions {
            let reason = || text(reason).unwrap_or("a hook says so".into());
            match decision.as_str().map(str::to_lowercase).as_deref() {
                Some("block" | "deny") => said.blocks.push(reason()),
                Some("allow" | "approve") => said.allows = true,
                // `ask`, `defer`, and what we don't know.
                Some(_) => said.asks.push(reason()),
                None => {}
            }
        }
        // No policy can change a call's arguments, so the model has to.
        let wanted = [&own["updatedInput"], &own["decision"]["updatedInput"]]
            .into_iter()
            .find(|it| it.is_object());
        if let Some(wanted) = wanted.filter(|it| **it != input["tool_input"]) {
            said.blocks.push(format!(
                "a hook wants it made with these values instead: {}",
                cut(&wanted.to_string())
            ));
        }
        let output = [&own["updatedToolOutput"], &own["updatedMCPToolOutput"]]
            .into_iter()
            .find(|it| !it.is_null());
        said.output = output.map(|it| {
            it.as_str().or(it["stdout"].as_str()).map_or_else(|| it.to_string(), String::from)
        });
        said.context.extend(text(&own["additionalContext"]));
        said.for_user.extend(text(&json["systemMessage"]));
        if json["continue"] == false {
            match hook.product == Product::Codex && hook.point == Point::PostToolUse {
                true => said.blocks.push(
                    text(&json["stopReason"]).unwrap_or("a hook has withheld the result".into()),
                ),
                false => {
                    said.stops = true;
                    said.for_user.extend(text(&json["stopReason"]));
                }
            }
        }
        said
    }
}
