//! Where in an agent's work hooks run, and what comes of their answers.

use std::sync::Arc;

use dsh_core::agent::PerAgent;
use dsh_core::prelude::*;
use dsh_core::session::event::AskKind;
use dsh_core::session::{ErrorCode, LogEvent, Projection, Record};
use dsh_core::tool::{Asking, PostExecute};
use dsh_core::turn::{Admission, PreStep, TurnStopping};
use futures_util::future::join_all;

use super::calls::{paths, response, translate};
use super::runner::{Runner, SOURCE, Subject, agent_type, message};
use super::settings::{Point, Product};
use super::verdict::Said;
use crate::context::{Opening, Place};

#[derive(Default, Clone)]
struct Progress {
    /// The sequence number of the latest reply.
    replied_at: Option<u64>,
    last_reply: Option<Arc<Message>>,
    is_compacted: bool,
    /// Whether a hook has kept this turn from ending.
    is_forced: bool,
}

impl Projection for Progress {
    fn apply(&mut self, record: &Record) {
        match &record.event {
            LogEvent::AssistantMessage(reply) => {
                (self.replied_at, self.last_reply) = (Some(record.seq), Some(reply.message.clone()))
            }
            LogEvent::HistoryEdit(edit) => {
                self.is_compacted |= edit.by != "import" && edit.by != "prune"
            }
            LogEvent::StepStart(_) => self.is_compacted = false,
            LogEvent::TurnStart(_) => self.is_forced = false,
            LogEvent::UserMessage(it) => {
                self.is_forced |= ["Stop", "SubagentStop"]
                    .iter()
                    .any(|point| it.is_context_from(&[SOURCE, point].concat()));
            }
            _ => {}
        }
    }
}

/// Only the stages that have hooks get a listener, since one that may change results delays their storing.
pub(super) fn listen(ctx: &Context, runner: Arc<Runner>) {
    use Point::*;

    let own = |points: &[Point]| runner.has(points).then(|| runner.clone());
    if let Some(runner) = own(&[SessionStart, SessionEnd, SubagentStart, UserPromptSubmit]) {
        let started = PerAgent::new(ctx, "hooks");
        ctx.listen()
            .priority(Place::Hooks.priority())
            .on(move |step: PreStep, next: Next<PreStep>| before_step(runner, started, step, next));
    }
    if let Some(runner) = own(&[PreToolUse]) {
        ctx.on(move |call: PreExecute| before_call(runner, call));
    }
    if let Some(runner) = own(&[PermissionRequest, Notification]) {
        ctx.on(move |asking: Asking| on_ask(runner, asking));
    }
    if let Some(runner) = own(&[PostToolUse, PostToolUseFailure]) {
        ctx.on(move |event: PostExecute, next: Next<PostExecute>| after_call(runner, event, next));
    }
    if let Some(runner) = own(&[Stop, SubagentStop]) {
        ctx.on(move |turn: TurnStopping| on_stop(runner, turn));
    }
}

async fn before_step(
    runner: Arc<Runner>,
    started: PerAgent<()>,
    step: PreStep,
    next: Next<PreStep>,
) -> Result<Admission> {
    let Opening { agent, is_first, said } = Opening::of(&step);
    let Progress { replied_at, is_compacted, .. } = agent.session().project(Progress::clone);
    let is_new = replied_at.is_none_or(|seq| seq < agent.header().shared_len());
    let (is_first_here, kind, mut context) =
        (started.get(&agent).is_none(), agent_type(&agent), Vec::new());
    started.get_or_insert_with(&agent, |ctx| {
        if kind.is_none() {
            at_end(ctx, &runner, &agent);
        }
    })?;
    let start = match &kind {
        Some(kind) => (is_new && is_first_here).then_some((Point::SubagentStart, &**kind)),
        None if is_compacted => Some((Point::SessionStart, "compact")),
        None if is_new && is_first => {
            Some((Point::SessionStart, if replied_at.is_some() { "fork" } else { "startup" }))
        }
        None => (is_first_here && is_first).then_some((Point::SessionStart, "resume")),
    };
    if let Some((point, source)) = start {
        let said = runner
            .run(&agent, point, Subject::Name(source), |_| json!({ "source": source }))
            .await?;
        context.extend(said.context.iter().map(|text| message(point, text)));
    }
    if let Some(prompt) = said {
        let said = runner
            .run(&agent, Point::UserPromptSubmit, Subject::Nothing, |_| json!({ "prompt": prompt }))
            .await?;
        if let Some(reason) = said.blocked() {
            return Ok(Admission::Reject(reason));
        }
        context.extend(said.context.iter().map(|text| message(Point::UserPromptSubmit, text)));
    }
    let mut admission = next.run(step).await?;
    if let Admission::Enter(messages) = &mut admission
        && !(is_first && messages.is_empty())
    {
        messages.extend(context);
    }
    Ok(admission)
}

fn at_end(ctx: &Context, runner: &Arc<Runner>, agent: &LocalAgent) {
    let (runner, mut input) = (runner.clone(), runner.common(agent, Point::SessionEnd));
    input["reason"] = "other".into();
    ctx.defer(move || async move {
        // When it is the hooks that unload, the session goes on.
        if !runner.ctx.is_stale() {
            let hooks = runner.matching(Point::SessionEnd, &Subject::Name("other"));
            join_all(
                hooks.into_iter().map(|at| runner.judge(&runner.settings.hooks[at], None, &input)),
            )
            .await;
        }
    });
}

async fn before_call(runner: Arc<Runner>, call: PreExecute) -> Result<Verdict> {
    let (point, mut said) = (Point::PreToolUse, Said::default());
    // A guard of a path must be passed by neither a link to it nor a link in its place.
    for path in paths(&call).await {
        let translated = translate(&call, path);
        said = said.and(
            runner
                .run(call.agent(), point, Subject::Call(&call, &translated), |_| json!({}))
                .await?,
        );
    }
    if !said.context.is_empty() {
        // After an approval, the policies are asked again.
        let prompt = Prompt::new(message(point, &said.context.join("\n")));
        call.agent()
            .inject(prompt.key(format!("{SOURCE}{}/{}", runner.ctx.fiber().name(), call.id())))
            .await?;
    }
    Ok(match said.blocked() {
        Some(reason) => Verdict::Deny(reason),
        None if said.asks.is_empty() => Verdict::Allow,
        None => Verdict::Ask(said.asks.join("\n")),
    })
}

async fn on_ask(runner: Arc<Runner>, asking: Asking) -> Result<Option<Answer>> {
    let agent = asking.agent();
    // What a subagent asks has passed them there.
    if asking.ask.kind != AskKind::Approval {
        return Ok(None);
    }
    let translated = translate(&asking, paths(&asking).await.remove(0));
    let said = runner
        .run(agent, Point::PermissionRequest, Subject::Call(&asking, &translated), |_| json!({}))
        .await?;
    if let Some(reason) = said.blocked() {
        return Ok(Some(Answer::reject("a hook", reason)));
    }
    if said.allows && said.asks.is_empty() {
        return Ok(Some(Answer::approve("a hook")));
    }
    let (kind, text) = ("permission_prompt", format!("`{}` needs your approval", asking.name()));
    runner
        .run(
            agent,
            Point::Notification,
            Subject::Name(kind),
            |_| json!({ "notification_type": kind, "message": text }),
        )
        .await?;
    Ok(None)
}

async fn after_call(
    runner: Arc<Runner>,
    event: PostExecute,
    next: Next<PostExecute>,
) -> Result<ToolOutput> {
    let call = Call::clone(&event);
    let mut output = next.run(event).await?;
    let point = match output.error {
        None => Point::PostToolUse,
        Some(
            ErrorCode::Denied
            | ErrorCode::UnknownTool
            | ErrorCode::AbortedBeforeDispatch
            | ErrorCode::ToolNotStarted,
        ) => return Ok(output),
        Some(_) => Point::PostToolUseFailure,
    };
    let (translated, text) = (translate(&call, paths(&call).await.remove(0)), output.text());
    let fields = |product| match (point, product) {
        (Point::PostToolUse, _) | (_, Product::Codex) => {
            json!({ "tool_response": response(product, product.pick(&translated), text.clone()) })
        }
        _ => json!({ "error": text, "is_interrupt": call.cancellation().is_cancelled() }),
    };
    let said = runner.run(call.agent(), point, Subject::Call(&call, &translated), fields).await?;
    if let Some(text) = said.output {
        // Its data for display may have what the hook withholds.
        (output.content, output.meta) = (vec![text.into()], Default::default());
    }
    output.context.extend(said.blocks.iter().chain(&said.context).map(|text| message(point, text)));
    Ok(output)
}

async fn on_stop(
    runner: Arc<Runner>,
    TurnStopping { agent, step, .. }: TurnStopping,
) -> Result<Option<()>> {
    let (Progress { last_reply, is_forced, .. }, kind) =
        (agent.session().project(Progress::clone), agent_type(&agent));
    let (point, subject) = kind
        .as_deref()
        .map_or((Point::Stop, Subject::Nothing), |it| (Point::SubagentStop, Subject::Name(it)));
    let fields = json!({ "stop_hook_active": is_forced, "last_assistant_message": last_reply.map(|it| it.text()) });
    let said = runner.run(&agent, point, subject, |_| fields.clone()).await?;
    let reasons = [said.blocks, said.context].concat();
    if !reasons.is_empty() && !said.stops {
        let key = format!("{SOURCE}{}/{}/{}", runner.ctx.fiber().name(), step.turn, step.step);
        agent.steer(Prompt::new(message(point, &reasons.join("\n"))).key(key)).await?;
    }
    Ok(None)
}
