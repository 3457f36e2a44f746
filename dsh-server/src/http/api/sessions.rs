//! Making, finding and removing sessions.

use axum::Json;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use dsh_core::agent::{AgentBuilder, Status};
use dsh_core::model::Models;
use dsh_core::prelude::*;
use dsh_core::session::store::{Cursor, Filter, SessionInfo};
use dsh_core::session::{LogEvent, SessionState, Source, Usage};
use dsh_tools::todos::Todo;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Reply;
use super::routing::{Described, Nothing, Own, Visit};
use crate::http::hub::{Hub, allows};
use crate::http::problem::Problem;

const MAX_PAGE: usize = 200;
/// How many sessions one request looks at. Its `next` goes on from there.
const MAX_LOOKED_AT: usize = 1000;

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Summary {
    id: String,
    /// Just after the server has started, this and `model`, `planMode`, `todos` and `usage` may be from an earlier part of a long session.
    title: Option<String>,
    preset: Option<String>,
    model: Option<String>,
    plan_mode: bool,
    /// `idle`, `unfinished`, `waiting` or `paused`.
    #[schemars(with = "String")]
    state: SessionState,
    /// Whether this process is at work on it.
    running: bool,
    /// How many events it has stored.
    len: u64,
    /// In milliseconds since 1970.
    created_at: u64,
    updated_at: u64,
    forked_from: Option<String>,
    /// The session that it works inside, if it is a subagent.
    parent: Option<String>,
    #[schemars(with = "Vec<Value>")]
    todos: Vec<Todo>,
    #[schemars(with = "Value")]
    usage: Usage,
}

async fn summarise(hub: &Hub, info: &SessionInfo) -> Summary {
    let (header, digest) = (&info.header, hub.digests.of(info).await);
    let running = match hub.agents.get(&header.id) {
        Some(agent) => agent.status().await.is_ok_and(|it| it == Status::Running),
        None => false,
    };
    Summary {
        id: header.id.to_string(),
        title: digest.title,
        preset: header.preset.clone(),
        model: digest.model.or_else(|| Some(header.model.as_ref()?.to_string())),
        plan_mode: digest.plan_mode,
        state: info.state,
        running,
        len: info.len,
        created_at: header.created_at,
        updated_at: info.updated_at,
        forked_from: header.forked_from.as_ref().map(|it| it.session.to_string()),
        parent: header.subagent.as_ref().and(header.parent.as_ref()).map(ToString::to_string),
        todos: digest.todos,
        usage: digest.usage,
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Listing {
    /// Only those with this text in their title, a prompt or an answer, in any letter case.
    q: Option<String>,
    /// The `next` of the page before.
    #[schemars(with = "Option<String>")]
    after: Option<Cursor>,
    /// Up to 200. The default is 50.
    limit: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Page {
    sessions: Vec<Summary>,
    /// Set if there may be more, even after a short page.
    next: Option<String>,
}

async fn mentions(hub: &Hub, info: &SessionInfo, text: &str) -> bool {
    let has = |it: &str| it.to_lowercase().contains(text);
    if hub.digests.of(info).await.title.is_some_and(|it| has(&it)) {
        return true;
    }
    for from in (0..info.len).step_by(4096) {
        let records =
            hub.sessions.read_from(&hub.ctx, &info.header.id, from, 4096).await.unwrap_or_default();
        let said = |event: &LogEvent| match event {
            LogEvent::UserMessage(it) => it.source == Source::User && has(&it.text()),
            LogEvent::AssistantMessage(it) => has(&it.text()),
            _ => false,
        };
        if records.iter().any(|it| said(&it.event)) {
            return true;
        }
    }
    false
}

pub(super) async fn list(
    Visit { hub, caller, .. }: Visit,
    Listing { q, after, limit }: Listing,
) -> Reply<Page> {
    let (wanted, limit) =
        (q.unwrap_or_default().trim().to_lowercase(), limit.unwrap_or(50).clamp(1, MAX_PAGE));
    let filter = caller.owner.clone().map_or_else(Filter::all, Filter::owned_by);
    let (mut sessions, mut after, mut looked_at) = (Vec::new(), after, 0);
    loop {
        let page =
            hub.sessions.list(&hub.ctx, filter.clone().after(after).limit(limit.max(100))).await?;
        for (at, info) in page.sessions.iter().enumerate() {
            if !hub.shows(&info.header, &caller) || info.header.subagent.is_some() {
                continue;
            }
            if wanted.is_empty() || mentions(&hub, info, &wanted).await {
                sessions.push(summarise(&hub, info).await);
            }
            looked_at += 1;
            // A cursor has a session's id, so it is always one of the caller's.
            if sessions.len() == limit || looked_at == MAX_LOOKED_AT {
                let is_last = at + 1 == page.sessions.len() && page.next.is_none();
                return Ok(Json(Page {
                    sessions,
                    next: (!is_last).then(|| info.cursor().to_string()),
                }));
            }
        }
        after = page.next;
        if after.is_none() {
            return Ok(Json(Page { sessions, next: None }));
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct New {
    preset: Option<String>,
    /// As `provider/model`.
    model: Option<String>,
}

fn unknown_provider(agent: &LocalAgent) -> Option<String> {
    let (ctx, model) = (agent.context(), agent.header().model.as_ref()?);
    ctx.get::<Models>()?.describe(ctx, model).is_none().then(|| model.provider().into())
}

async fn make(
    Visit { harness, hub, caller, .. }: &Visit,
    builder: AgentBuilder,
    model: Option<String>,
) -> Reply<Summary> {
    if model.as_ref().is_some_and(|it| !allows(&hub.config.models, it)) {
        return Err(Problem::invalid(format_args!(
            "choose no model, or one of {:?}",
            hub.config.models
        )));
    }
    let builder = caller
        .owner
        .clone()
        .into_iter()
        .fold(builder, AgentBuilder::owner)
        .params(&hub.config.params);
    let is_typed = model.as_ref().is_some_and(|it| !hub.config.models.contains(it));
    let agent = model.into_iter().fold(builder, AgentBuilder::model).create().await?;
    // Only now can it be checked, since a preset may have providers of its own.
    if let Some(provider) = agent.local().filter(|_| is_typed).and_then(|it| unknown_provider(&it))
    {
        agent.dispose().await?;
        harness.delete_session(agent.id()).await?;
        return Err(Problem::invalid(format_args!(
            "no model provider is named `{provider:.100}`; give a model as `provider/model`, or none"
        )));
    }
    let agent = hub.keep(agent);
    Ok(Json(summarise(hub, &hub.find(agent.id().as_str(), caller).await?).await))
}

pub(super) async fn create(visit: Visit, New { preset, model }: New) -> Reply<Summary> {
    let (hub, presets) = (&visit.hub, visit.hub.presets());
    let chosen = presets.iter().find(|it| preset.as_ref().is_none_or(|name| name == *it));
    let builder =
        hub.agents.preset(chosen.ok_or_else(|| {
            Problem::invalid(format_args!("choose one of the presets {presets:?}"))
        })?);
    make(&visit, hub.config.model.iter().fold(builder, AgentBuilder::model), model).await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Fork {
    /// The last event to share. By default all are.
    at: Option<u64>,
    /// Another model to go on with.
    model: Option<String>,
}

pub(super) async fn fork(own: Own, Fork { at, model }: Fork) -> Reply<Summary> {
    let header = &own.info.header;
    let builder = own.hub.agents.preset(
        header
            .preset
            .as_ref()
            .ok_or_else(|| Problem::conflict("a subagent can't be forked; fork its parent"))?,
    );
    make(
        &own,
        if let Some(at) = at { builder.fork_at(&header.id, at) } else { builder.fork(&header.id) },
        model,
    )
    .await
}

pub(super) async fn describe(own: Own, _: Nothing) -> Reply<Summary> {
    Ok(Json(summarise(&own.hub, &own.info).await))
}

pub(super) async fn subagent(own: Own, _: Nothing) -> Reply<Summary> {
    let mut header = own.info.header.clone();
    loop {
        let id = dsh_core::subagent::session_of(&header, own.part("name"))
            .map_err(|_| Problem::not_found("subagent"))?;
        match (own.hub.find(id.as_str(), &own.caller).await, &header.forked_from) {
            (Ok(info), _) => return Ok(Json(summarise(&own.hub, &info).await)),
            // One that a fork's shared events name is its source's.
            (Err(_), Some(source)) => {
                let source = own.hub.find(source.session.as_str(), &own.caller).await?.header;
                header = Some(source)
                    .filter(|it| it.created_at <= header.created_at && it.id != own.info.header.id)
                    .ok_or_else(|| Problem::not_found("subagent"))?;
            }
            (Err(problem), None) => return Err(problem),
        }
    }
}

pub(super) async fn delete(own: Own, _: Nothing) -> Reply<Nothing> {
    let header = &own.info.header;
    if header.subagent.is_some() {
        return Err(Problem::conflict("a subagent goes with its parent; delete that"));
    }
    if let Some(agent) = own.hub.agents.get(&header.id) {
        // What it fails to store is about to be removed.
        agent.dispose().await.ok();
    }
    own.hub.forget(|it| it.id == header.id);
    own.harness.delete_session(&header.id).await?;
    Ok(Json(Nothing {}))
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Erased {
    /// How many there were.
    sessions: u64,
}

pub(super) async fn erase(Visit { harness, hub, caller, .. }: Visit, _: Nothing) -> Reply<Erased> {
    let owner = caller
        .owner
        .ok_or_else(|| Problem::conflict("your sessions have no owner; delete them one by one"))?;
    let erased = harness.erase_owner(owner.clone()).await;
    hub.forget(|it| it.owner.as_ref() == Some(&owner));
    Ok(Json(Erased { sessions: erased? }))
}

pub(super) struct Download(Response);

impl IntoResponse for Download {
    fn into_response(self) -> Response {
        self.0
    }
}

impl Described for Download {
    fn describe() -> (&'static str, Value) {
        ("200", json!({ "description": "The log.", "content": { "application/jsonl": {} } }))
    }
}

pub(super) async fn export(own: Own, _: Nothing) -> Result<Download, Problem> {
    let log = own.harness.export_session(&own.info.header.id).await?;
    own.check(&log)?;
    let file = format!("attachment; filename=\"{}.jsonl\"", log.header().id);
    let text = own.hub.ctx.runtime().blocking(move || log.to_jsonl()).await??;
    Ok(Download(
        ([(header::CONTENT_TYPE, "application/jsonl"), (header::CONTENT_DISPOSITION, &file)], text)
            .into_response(),
    ))
}
