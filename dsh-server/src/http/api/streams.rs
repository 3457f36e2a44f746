//! A session's events: in pages, over SSE and over a WebSocket.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::FromRequestParts;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use dsh_core::prelude::{JsonSchema, json, schemars};
use dsh_core::session::Record;
use futures_util::{Stream, StreamExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Reply;
use super::routing::{Described, Own};
use crate::http::feed::{self, Item};
use crate::http::problem::Problem;

const MAX_PAGE: usize = 2000;
const PING: Duration = Duration::from_secs(15);
/// A client that takes nothing for this long gives up its place.
const STALL: Duration = Duration::from_secs(60);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Range {
    /// The number of the first. The default is 0.
    from: Option<u64>,
    /// Up to 2,000. The default is 500.
    limit: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Records {
    /// Each has `seq`, `time`, `type` and `data`.
    #[schemars(with = "Vec<Value>")]
    records: Vec<Arc<Record>>,
}

pub(super) async fn records(own: Own, Range { from, limit }: Range) -> Reply<Records> {
    let (hub, header, limit) =
        (&own.hub, &own.info.header, limit.unwrap_or(500).clamp(1, MAX_PAGE));
    let records = hub
        .sessions
        .read_from(&hub.ctx, &header.id, from.unwrap_or(0).min(own.info.len), limit)
        .await?;
    // The id may have gone to another's session meanwhile.
    hub.find(header.id.as_str(), &own.caller).await?;
    Ok(Json(Records { records }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Start {
    /// The number of the first event. The default is 0.
    from: Option<u64>,
}

fn open(own: &Own, from: Option<u64>) -> Result<impl Stream<Item = Item> + Send + use<>, Problem> {
    let (from, len) = (from.unwrap_or(0), own.info.len);
    if from > len {
        return Err(Problem::invalid(format_args!(
            "the session has {len} events, numbered from 0"
        )));
    }
    feed::open(own.hub.clone(), own.info.header.clone(), from)
}

pub(super) struct Live<const IS_SOCKET: bool>(Response);

impl<const IS_SOCKET: bool> IntoResponse for Live<IS_SOCKET> {
    fn into_response(self) -> Response {
        self.0
    }
}

impl<const IS_SOCKET: bool> Described for Live<IS_SOCKET> {
    fn describe() -> (&'static str, Value) {
        let about = "JSON objects with a `type` and `data`. Those with a `seq` are durable.";
        match IS_SOCKET {
            true => ("101", json!({ "description": about })),
            false => {
                ("200", json!({ "description": about, "content": { "text/event-stream": {} } }))
            }
        }
    }
}

pub(super) async fn events(own: Own, Start { from }: Start) -> Result<Live<false>, Problem> {
    let last = own.header("last-event-id")?.map(|it| it.trim().parse::<u64>()).transpose();
    let last =
        last.map_err(|_| Problem::invalid("`Last-Event-ID` must be the number of an event"))?;
    let events =
        open(&own, last.map(|it| it.saturating_add(1)).or(from))?.map(|item| match &item {
            Item::Record(record) => Event::default().id(record.seq.to_string()).json_data(item),
            Item::Note(_) => Event::default().json_data(item),
        });
    Ok(Live(
        (
            [("x-accel-buffering", "no")],
            Sse::new(events).keep_alive(KeepAlive::new().interval(PING)),
        )
            .into_response(),
    ))
}

pub(super) async fn socket(mut own: Own, Start { from }: Start) -> Result<Live<true>, Problem> {
    let upgrade = WebSocketUpgrade::from_request_parts(&mut own.visit.parts, &())
        .await
        .map_err(Problem::invalid)?;
    let items = open(&own, from)?;
    Ok(Live(
        upgrade
            .read_buffer_size(1024)
            .max_message_size(1024)
            .max_frame_size(1024)
            .on_upgrade(|socket| pour(items, socket)),
    ))
}

async fn pour(items: impl Stream<Item = Item>, mut socket: WebSocket) {
    let (mut items, mut pings) =
        (pin!(items), tokio::time::interval_at(tokio::time::Instant::now() + PING, PING));
    loop {
        let message = tokio::select! {
            item = items.next() => item.and_then(|it| serde_json::to_string(&it).ok()).map_or(Message::Close(None), Message::text),
            _ = pings.tick() => Message::Ping(Default::default()),
            heard = socket.recv() => if let Some(Ok(_)) = heard { continue } else { return },
        };
        let is_last = matches!(message, Message::Close(_));
        if !matches!(tokio::time::timeout(STALL, socket.send(message)).await, Ok(Ok(()))) || is_last
        {
            return;
        }
    }
}
