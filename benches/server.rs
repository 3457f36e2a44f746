//! Many sessions streaming to as many clients over loopback, all in this process. It prints one JSON line for each store.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Extension;
use axum::serve::ListenerExt;
use dsh_core::HarnessBuilder;
use dsh_core::model::{Chunk, ChunkStream, ModelAdapter, Models};
use dsh_core::prelude::*;
use dsh_core::session::Request;
use dsh_core::session::event::Finish;
use dsh_server::{Caller, Server};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::sync::Barrier;

const SESSIONS: usize = 2000;
const DELTAS: usize = 100;
const PERIOD: Duration = Duration::from_millis(100);

/// Each delta is the time at which it was made.
struct Clock(Instant);

impl ModelAdapter for Clock {
    fn stream(&self, _: Request) -> ChunkStream {
        let start = self.0;
        let deltas = stream::iter(0..DELTAS).then(move |_| async move {
            tokio::time::sleep(PERIOD).await;
            Ok(Chunk::Text(format!("{} ", start.elapsed().as_micros())))
        });
        Box::pin(deltas.chain(stream::iter([Ok(Chunk::Finish(Finish::Stop))])))
    }
}

/// The microseconds by which each delta was late. It fails if a record or a delta is missing.
async fn client(
    http: reqwest::Client,
    api: String,
    number: usize,
    start: Instant,
    all_in: Arc<Barrier>,
) -> Result<Vec<u128>> {
    tokio::time::sleep(Duration::from_millis(number as u64)).await;
    let session: Value = serde_json::from_slice(&http.post(&api).send().await?.bytes().await?)?;
    let session = format!("{api}/{}", session["id"].as_str().ok_or("no session was made")?);
    let mut events = http.get(format!("{session}/events")).send().await?.error_for_status()?;
    all_in.wait().await;
    tokio::time::sleep(Duration::from_millis(number as u64)).await;
    http.post(format!("{session}/prompts"))
        .body(r#"{"text":"Go."}"#)
        .send()
        .await?
        .error_for_status()?;
    let (mut text, mut delays, mut next, mut unlogged) = (String::new(), Vec::new(), 0, 0);
    while let Some(chunk) = events.chunk().await? {
        text += str::from_utf8(&chunk)?;
        let whole = String::from_iter(text.drain(..text.rfind('\n').map_or(0, |at| at + 1)));
        for line in whole.lines().filter_map(|it| it.strip_prefix("data: ")) {
            let item: Value = serde_json::from_str(line)?;
            let times = item["data"]["text"].as_str().unwrap_or_default().split_whitespace();
            // A client that lags gets the last deltas only in their chunk.
            let seen =
                if item["type"] == "assistant/chunk" { std::mem::take(&mut unlogged) } else { 0 };
            for time in times.skip(seen) {
                delays.push(start.elapsed().as_micros() - time.parse::<u128>()?);
            }
            match item["seq"].as_u64() {
                Some(seq) => assert_eq!(seq, std::mem::replace(&mut next, seq + 1)),
                None => unlogged += 1,
            }
            if item["type"] == "turn/end" {
                assert_eq!(delays.len(), DELTAS);
                return Ok(delays);
            }
        }
    }
    Err("a stream ended early".into())
}

async fn measure(store: &str, builder: HarnessBuilder) -> Result<()> {
    let start = Instant::now();
    let clock = move |ctx: Context, models: Inject<Models>| async move {
        Ok(models.register(&ctx, "clock", Clock(start)).map(drop)?)
    };
    let server = Server::new(["bench"]).max_streams(SESSIONS, SESSIONS);
    let harness = builder
        .plugin(clock)
        .plugin(Preset::new("bench").model("clock/model"))
        .plugin(server)
        .start()
        .await?;
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let (api, listener) =
        (format!("http://{}/api/sessions", socket.local_addr()?), socket.listen(4096)?);
    let app: axum::Router = dsh_server::router(&harness).layer(Extension(Caller::new("ada")));
    tokio::spawn(axum::serve(listener.tap_io(|it| drop(it.set_nodelay(true))), app).into_future());

    let (http, all_in) =
        (reqwest::Client::builder().no_proxy().build()?, Arc::new(Barrier::new(SESSIONS)));
    let clients = Vec::from_iter(
        (0..SESSIONS)
            .map(|it| tokio::spawn(client(http.clone(), api.clone(), it, start, all_in.clone()))),
    );
    let mut delays = Vec::new();
    for client in clients {
        delays.extend(client.await??);
    }
    delays.sort_unstable();
    let at = |percent: usize| delays[(delays.len() - 1) * percent / 100];
    println!(
        "{}",
        json!({ "store": store, "sessions": SESSIONS, "deltas": delays.len(), "median_us": at(50), "p99_us": at(99), "max_us": at(100) })
    );
    Ok(harness.shutdown().await?)
}

#[tokio::main]
async fn main() -> Result<()> {
    measure("memory", Harness::builder()).await?;
    let folder = tempfile::tempdir()?;
    measure("jsonl", Harness::builder().store(jsonl_store(folder.path()))).await
}
