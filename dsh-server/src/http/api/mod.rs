//! The routes of the API.

mod recorder;
mod routing;
mod sessions;
mod streams;
mod turns;

use axum::http::Method;
use axum::{Json, Router};
use dsh_core::prelude::*;
use routing::{Nothing, Routes, Visit};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::problem::Problem;
use super::{ANY, markdown, ui};

const MAX_MARKDOWN_BYTES: usize = 2 << 20;

type Reply<T> = Result<Json<T>, Problem>;

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Info {
    /// The default is first.
    presets: Vec<String>,
    models: Vec<String>,
    /// Whether other models than those may be chosen.
    any_model: bool,
    owner: Option<String>,
    operator: bool,
    /// The addresses of the web UI's modules.
    modules: Vec<String>,
}

async fn info(Visit { hub, caller, .. }: Visit, _: Nothing) -> Reply<Info> {
    let (any, models): (Vec<_>, _) = hub.config.models.iter().cloned().partition(|it| it == ANY);
    let (owner, modules) = (
        caller.owner.map(|it| it.to_string()),
        ui::modules(&hub).into_iter().map(|(it, _)| it).collect(),
    );
    Ok(Json(Info {
        presets: hub.presets(),
        models,
        any_model: !any.is_empty(),
        owner,
        operator: caller.is_operator,
        modules,
    }))
}

async fn runtime(Visit { harness, caller, .. }: Visit, _: Nothing) -> Reply<Value> {
    caller.check_operator()?;
    let tree = harness.context().fiber().inspect();
    let mut json = json!(tree);
    for (fiber, json) in tree.fibers.iter().zip(json["fibers"].as_array_mut().into_iter().flatten())
    {
        let reasons = fiber.diagnosis.error.iter().map(ToString::to_string);
        json["why"] =
            reasons.chain(fiber.diagnosis.unmet.iter().map(ToString::to_string)).collect();
    }
    Ok(Json(json))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Texts {
    texts: Vec<String>,
}

async fn parse(Visit { hub, .. }: Visit, Texts { texts }: Texts) -> Reply<Vec<Vec<Value>>> {
    if texts.iter().map(|it| it.len() + 1).sum::<usize>() > MAX_MARKDOWN_BYTES {
        return Err(Problem::invalid("send up to 2 MiB of Markdown at a time"));
    }
    Ok(Json(
        hub.ctx
            .runtime()
            .blocking(move || texts.iter().map(|it| markdown::tree(it)).collect())
            .await?,
    ))
}

pub(super) fn routes() -> Router {
    let (get, post, delete) = (&Method::GET, &Method::POST, &Method::DELETE);
    Routes::new()
        .add(get, "/info", "What the caller can choose from.", info)
        .add(get, "/sessions", "Lists the caller's sessions, newest first.", sessions::list)
        .add(post, "/sessions", "Makes a session.", sessions::create)
        .add(get, "/sessions/{id}", "Describes a session.", sessions::describe)
        .add(
            delete,
            "/sessions/{id}",
            "Cancels its turn, and removes it for good, with its subagents.",
            sessions::delete,
        )
        .add(
            post,
            "/sessions/{id}/fork",
            "Makes a session that begins with its events.",
            sessions::fork,
        )
        .add(
            get,
            "/sessions/{id}/export",
            "Its log as JSON lines, with its attachments.",
            sessions::export,
        )
        .add(
            get,
            "/sessions/{id}/subagents/{name}",
            "Describes the session of one of its subagents.",
            sessions::subagent,
        )
        .add(
            post,
            "/sessions/{id}/prompts",
            "Gives a prompt a turn of its own. It is stored when this answers.",
            turns::prompt,
        )
        .add(
            post,
            "/sessions/{id}/steer",
            "Adds input to the turn under way, or starts one.",
            turns::steer,
        )
        .add(
            post,
            "/sessions/{id}/cancel",
            "Cancels its turn, and all input that waits.",
            turns::cancel,
        )
        .add(
            post,
            "/sessions/{id}/proceed",
            "Goes on with a turn that is paused or unfinished.",
            turns::proceed,
        )
        .add(
            get,
            "/sessions/{id}/asks",
            "The approvals and questions that wait, those of subagents too.",
            turns::asks,
        )
        .add(
            post,
            "/sessions/{id}/asks/{ask}",
            "Answers one, and goes on with the turn.",
            turns::answer,
        )
        .add(
            post,
            "/sessions/{id}/commands",
            "Runs a slash command. For operators.",
            turns::command,
        )
        .add(get, "/sessions/{id}/records", "A page of its stored events.", streams::records)
        .add(
            get,
            "/sessions/{id}/events",
            "Its events as they come, over SSE. `Last-Event-ID` overrides `from`.",
            streams::events,
        )
        .add(
            get,
            "/sessions/{id}/socket",
            "The same over a WebSocket, one in each message.",
            streams::socket,
        )
        .add(
            get,
            "/sessions/{id}/requests/{seq}",
            "What the model saw for the reply or the failed attempt with this number.",
            recorder::request,
        )
        .add(
            get,
            "/sessions/{id}/replacements/{seq}",
            "What the compaction with this number replaced.",
            recorder::replacements,
        )
        .add(
            delete,
            "/owner",
            "Erases all that is the caller's, also what this server doesn't show.",
            sessions::erase,
        )
        .add(get, "/runtime", "The plugin tree. For operators.", runtime)
        .add(post, "/markdown", "Parses texts, for the web UI.", parse)
        .finish()
}
