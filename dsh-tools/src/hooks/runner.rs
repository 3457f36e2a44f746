//! Running the hooks of one point.

use std::sync::Arc;

use dsh_core::agent::{Cancel, PerAgent};
use dsh_core::prelude::*;
use dsh_core::sandbox::{Mode, Sandbox, Workspace};
use dsh_core::serde_json::Value;
use dsh_core::session::CustomEvent;
use dsh_core::session::event::CancelCause;
use dsh_core::world::{Command, Finished, Fs, Processes, Shell};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::calls::Translated;
use super::matcher::Matcher;
use super::settings::{Hook, Point, Product, Settings};
use super::verdict::Said;
use crate::context::tagged;
use crate::{note, plan, subagents};

pub(super) const SOURCE: &str = "hook:";
pub(super) const PROJECT: &str = "CLAUDE_PROJECT_DIR";

/// `hook/ran`: a hook has ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HookRan {
    /// Such as `PreToolUse`.
    pub event: String,
    /// As its settings have it.
    pub command: String,
    /// Its exit code, unless it timed out or could not be started.
    pub code: Option<i32>,
    /// Whether it blocked what it was asked about.
    pub blocked: bool,
}

impl CustomEvent for HookRan {
    const TYPE: &'static str = "hook/ran";
}

/// What hooks are asked about.
pub(super) enum Subject<'a> {
    /// Matchers don't count.
    Nothing,
    Name(&'a str),
    Call(&'a Call, &'a [Translated; 2]),
}

pub(super) struct Runner {
    pub(super) ctx: Context,
    pub(super) settings: Settings,
    pub(super) fs: Arc<dyn Fs>,
    pub(super) processes: Arc<dyn Processes>,
    pub(super) shell: Arc<dyn Shell>,
    /// The context of each agent's hooks that run in the background.
    pub(super) tasks: PerAgent<Context>,
}

pub(super) fn message(point: Point, text: &str) -> Message {
    Message::context(format!("{SOURCE}{point:?}"), tagged("hook", &format!("{point:?}"), text))
}

pub(super) fn agent_type(agent: &LocalAgent) -> Option<String> {
    let task = subagents::tasks::of(&agent.parent()?, agent.header().subagent.as_ref()?);
    Some(
        task.map(|(it, _)| it.provider)
            .ok()
            .filter(|it| it != subagents::FRESH)
            .unwrap_or("general-purpose".into()),
    )
}

impl Runner {
    pub(super) fn has(&self, points: &[Point]) -> bool {
        self.settings.hooks.iter().any(|hook| points.contains(&hook.point))
    }

    /// The fields that all hooks get.
    pub(super) fn common(&self, agent: &LocalAgent, point: Point) -> Value {
        let mode = match agent.context().get::<Sandbox>().map(|it| it.mode(agent)) {
            _ if plan::is_on(agent) => "plan",
            Some(Mode::FullAccess) => "bypassPermissions",
            _ => "default",
        };
        let folder =
            self.fs.places().workspace.join(agent.header().cwd.as_deref().unwrap_or_default());
        let mut fields = json!({
            "hook_event_name": point,
            "session_id": agent.root().id(),
            // Scripts open it, and could not read our log.
            "transcript_path": "/dev/null",
            "cwd": folder.components().as_path().to_string_lossy(),
            "permission_mode": mode,
            "model": agent.settings().model.as_str(),
            "turn_id": agent.session().read(|log| log.position().turn).to_string(),
        });
        if let Some(kind) = agent_type(agent) {
            (fields["agent_id"], fields["agent_type"]) =
                (json!(agent.header().subagent), kind.into());
        }
        fields
    }

    /// The positions of the hooks that are for `subject`, each command once.
    pub(super) fn matching(&self, point: Point, subject: &Subject<'_>) -> Vec<usize> {
        let (hooks, mut found) = (&self.settings.hooks, Vec::<usize>::new());
        // Codex has one point after a call, however that went.
        let is_here = |hook: &Hook| {
            hook.point == point
                || (point, hook.point, hook.product)
                    == (Point::PostToolUseFailure, Point::PostToolUse, Product::Codex)
        };
        for (at, hook) in hooks.iter().enumerate().filter(|(_, hook)| is_here(hook)) {
            let fits = match subject {
                Subject::Nothing => hook.condition.is_none(),
                Subject::Name(name) => hook.condition.is_none() && hook.matcher.fits(name),
                Subject::Call(_, call) => {
                    let Translated { names, input } = hook.product.pick(call);
                    let names = Vec::from_iter(names.iter().map(String::as_str));
                    names.iter().any(|name| hook.matcher.fits(name))
                        && hook.condition.as_ref().is_none_or(|it| it.fits(&names, input))
                }
            };
            if fits
                && found.iter().all(|it| {
                    (hooks[*it].product, &hooks[*it].handler) != (hook.product, &hook.handler)
                })
            {
                found.push(at);
            }
        }
        found
    }

    /// Runs them all at once. `more` gives the fields of the point's own.
    pub(super) async fn run(
        self: &Arc<Self>,
        agent: &LocalAgent,
        point: Point,
        subject: Subject<'_>,
        more: impl Fn(Product) -> Value,
    ) -> Result<Said> {
        let mut awaited = Vec::new();
        for at in self.matching(point, &subject) {
            let hook = &self.settings.hooks[at];
            let mut input = self.common(agent, hook.point);
            if let Subject::Call(call, translated) = subject {
                let Translated { names, input: arguments } = hook.product.pick(translated);
                (input["tool_name"], input["tool_input"]) = (json!(names[0]), arguments.clone());
                input["tool_use_id"] = json!(call.id());
            }
            more(hook.product)
                .as_object()
                .into_iter()
                .flatten()
                .for_each(|(name, value)| input[name] = value.clone());
            if hook.handler.is_async || hook.handler.async_rewake || point == Point::Notification {
                let work = self.clone().in_background(agent.clone(), at, input);
                self.tasks.get_or_insert_with(agent, Context::clone)?.spawn(work).label("a hook");
            } else {
                // A plan is approved only by a hook that names it.
                let is_unmeant = input["tool_name"] == "ExitPlanMode"
                    && !matches!(hook.matcher, Matcher::Names(_));
                awaited.push(async move {
                    let (said, ran) = self.judge(hook, Some(agent), &input).await;
                    (Said { allows: said.allows && !is_unmeant, ..said }, ran)
                });
            }
        }
        let mut all = Said::default();
        for (said, ran) in join_all(awaited).await {
            note(agent, &ran)?;
            all = all.and(said);
        }
        if all.stops && ![Point::Stop, Point::SubagentStop].contains(&point) {
            agent.cancel_with(Cancel::by(CancelCause::Hook)).await?;
        }
        Ok(all)
    }

    async fn in_background(
        self: Arc<Self>,
        agent: LocalAgent,
        at: usize,
        input: Value,
    ) -> Result<()> {
        let hook = &self.settings.hooks[at];
        let (said, ran) = self.judge(hook, Some(&agent), &input).await;
        agent.record(&ran).await?;
        for text in &said.context {
            agent.inject(message(hook.point, text)).await?;
        }
        if let Some(text) = said.blocked().filter(|_| hook.handler.async_rewake) {
            agent.steer(message(hook.point, &text)).await?;
        }
        Ok(())
    }

    pub(super) async fn judge(
        &self,
        hook: &Hook,
        agent: Option<&LocalAgent>,
        input: &Value,
    ) -> (Said, HookRan) {
        let ended = self.execute(hook, agent, input).await;
        let said = match &ended {
            Ok(ended) => Said::of(hook, input, ended),
            Err(error) => Said::failure(hook, format!("could not be run: {error}")),
        };
        said.for_user.iter().for_each(|text| self.ctx.report(text.clone()));
        let code = ended.ok().filter(|it| !it.stopped).map(|it| it.code);
        let (event, command) = (format!("{:?}", hook.point), hook.handler.command.clone());
        let ran = HookRan { event, command, code, blocked: !said.blocks.is_empty() };
        (said, ran)
    }

    async fn execute(
        &self,
        hook: &Hook,
        agent: Option<&LocalAgent>,
        input: &Value,
    ) -> Result<Finished> {
        let project = self.fs.places().workspace.to_string_lossy();
        let expand = |word: &String| word.replace(&format!("${{{PROJECT}}}"), &project);
        let mut command = match &hook.handler.args {
            Some(args) => Command::new(expand(&hook.handler.command)).args(args.iter().map(expand)),
            None => self.shell.script(&hook.handler.command),
        };
        for (name, value) in
            self.settings.env.iter().filter(|_| hook.product == Product::ClaudeCode)
        {
            command = command.env(name, value);
        }
        let command = command.env(PROJECT, &project);
        let process = match agent.filter(|_| hook.is_sandboxed) {
            Some(agent) => Workspace::of(agent).await?.spawn(command).await?,
            None => self.processes.spawn(command).await?,
        };
        Ok(process
            .finish_or_stop(
                format!("{input}\n").as_bytes(),
                self.ctx.runtime().sleep(hook.timeout()),
            )
            .await?)
    }
}
