//! What the model saw, rebuilt from the log.

use std::sync::Arc;

use axum::Json;
use dsh_core::prelude::*;
use dsh_core::session::{Log, LogEvent, Record, Request, RequestHeader, RequestId};
use serde::Serialize;
use serde_json::Value;

use super::Reply;
use super::routing::{Nothing, Own};
use crate::http::problem::Problem;

impl Own {
    /// The id may have gone to another's session since the caller was checked.
    pub(super) fn check(&self, log: &Log) -> Result<(), Problem> {
        (*log.header() == self.info.header)
            .then_some(())
            .ok_or_else(|| Problem::not_found("session"))
    }

    /// Has `look` find something at the event of the path, off the executor: it goes through the log.
    async fn at_event<T: Send + 'static>(
        self,
        what: &'static str,
        look: fn(&Log, &Record) -> Option<T>,
    ) -> Reply<T> {
        let seq: u64 = self.part("seq").parse().map_err(|_| Problem::not_found(what))?;
        let log = match self.hub.agents.get(&self.info.header.id) {
            Some(open) => open.log().await?,
            None => self.harness.read_session(&self.info.header.id).await?,
        };
        self.check(&log)?;
        let found = self.hub.ctx.runtime().blocking(move || look(&log, log.get(seq)?)).await?;
        found.map(Json).ok_or_else(|| Problem::not_found(what))
    }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Seen {
    /// The `settings`, the `system` prompt and the `tools`.
    #[schemars(with = "Value")]
    header: Arc<RequestHeader>,
    #[schemars(with = "Vec<Value>")]
    messages: Vec<Arc<Message>>,
    /// How it differs from the request of the step before, if there was one.
    changes: Option<Changes>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Changes {
    /// How many messages at the start are the same. The rest are new.
    kept: usize,
    /// How many messages followed those before.
    dropped: usize,
    /// A unified diff, if it has changed.
    system: Option<String>,
    /// Likewise, of their schemas.
    tools: Option<String>,
    settings: Option<String>,
}

fn request_of(record: &Record) -> Option<RequestId> {
    match &record.event {
        LogEvent::AssistantMessage(reply) | LogEvent::SideReply(reply) => Some(reply.request),
        LogEvent::RequestError(failed) => Some(failed.request),
        _ => None,
    }
}

fn diff(old: &str, new: &str) -> Option<String> {
    let mut config = similar::TextDiff::configure();
    config.timeout(std::time::Duration::from_secs(1));
    (old != new)
        .then(|| config.diff_lines(old, new).unified_diff().missing_newline_hint(false).to_string())
}

fn compare(old: &Request, new: &Request) -> Changes {
    let kept = old
        .messages()
        .zip(new.messages())
        .take_while(|(old, new)| Arc::ptr_eq(old, new) || old == new)
        .count();
    let ([was, is], pretty) =
        ([old, new].map(Request::header), |value: Value| format!("{value:#}"));
    Changes {
        kept,
        dropped: old.messages().count() - kept,
        system: diff(&was.system, &is.system),
        tools: diff(&pretty(json!(was.tools)), &pretty(json!(is.tools))),
        settings: diff(&pretty(json!(was.settings)), &pretty(json!(is.settings))),
    }
}

pub(super) async fn request(own: Own, _: Nothing) -> Reply<Seen> {
    let look = |log: &Log, record: &Record| {
        let request = log.request(request_of(record)?)?;
        let earlier = (0..record.seq)
            .rev()
            .filter_map(|seq| log.get(seq))
            .find(|it| matches!(it.event, LogEvent::AssistantMessage(_)));
        let changes =
            earlier.and_then(|it| log.request(request_of(it)?)).map(|old| compare(&old, &request));
        Some(Seen {
            header: request.header().clone(),
            messages: request.messages().cloned().collect(),
            changes,
        })
    };
    own.at_event("request", look).await
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Replaced {
    #[schemars(with = "Vec<Value>")]
    old: Vec<Arc<Message>>,
    #[schemars(with = "Vec<Value>")]
    new: Vec<Arc<Message>>,
}

pub(super) async fn replacements(own: Own, _: Nothing) -> Reply<Vec<Replaced>> {
    let look = |log: &Log, record: &Record| {
        let LogEvent::HistoryEdit(edit) = &record.event else { return None };
        let before = log.prefix(record.seq)?;
        let old = |range: std::ops::Range<usize>| {
            range.filter_map(|at| before.history().get(at).cloned()).collect()
        };
        Some(
            edit.replacements
                .iter()
                .map(|it| Replaced { old: old(it.range.clone()), new: it.messages.clone() })
                .collect(),
        )
    };
    own.at_event("compaction", look).await
}
