//! Against a stand-in for E2B's API and `envd`, whose sandbox is this machine.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use base64::prelude::*;
use dsh_core::credentials::{Credentials, Secret};
use dsh_core::serde_json::{self, Value};
use dsh_providers::{E2bWorld, e2b_world};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::ChildStdin;
use tokio::sync::mpsc;

use super::lifetimes::assert_unload_leaves_nothing;
use super::*;

const KEY: &str = "e2b_0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Default)]
struct StandIn {
    /// The method, the path and the body of each request to the API.
    asked: Arc<Mutex<Vec<(String, Value)>>>,
    inputs: Arc<Mutex<HashMap<u64, ChildStdin>>>,
}

fn frame(flags: u8, message: Value) -> std::io::Result<Vec<u8>> {
    let message = message.to_string();
    Ok([&[flags][..], &(message.len() as u32).to_be_bytes(), message.as_bytes()].concat())
}

type Frames = mpsc::Sender<std::io::Result<Vec<u8>>>;

async fn pass(name: &str, output: Option<impl AsyncRead + Unpin>, frames: &Frames) {
    let (Some(mut output), mut buffer) = (output, vec![0; 32 << 10]) else { return };
    while let Ok(len @ 1..) = output.read(&mut buffer).await {
        let data = json!({ name: BASE64_STANDARD.encode(&buffer[..len]) });
        frames.send(frame(0, json!({ "event": { "data": data } }))).await.ok();
    }
}

impl StandIn {
    async fn listen(&self) -> Result<String> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        let listener =
            axum::serve::ListenerExt::tap_io(listener, |socket| drop(socket.set_nodelay(true)));
        tokio::spawn(
            axum::serve(listener, Router::new().fallback(answer).with_state(self.clone()))
                .into_future(),
        );
        Ok(url)
    }

    fn start(&self, request: &Value) -> Result<Response> {
        let mut command =
            tokio::process::Command::new(request["process"]["cmd"].as_str().ok_or("no command")?);
        command
            .args(serde_json::from_value::<Vec<String>>(request["process"]["args"].clone())?)
            .process_group(0);
        command.stdin(if request["stdin"] == true { Stdio::piped() } else { Stdio::null() });
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (pid, (frames, mut body)) = (child.id().ok_or("no process")?, mpsc::channel(4));
        self.inputs.lock().extend(child.stdin.take().map(|input| (pid.into(), input)));
        let inputs = self.inputs.clone();
        tokio::spawn(async move {
            for event in [json!({ "start": { "pid": pid } }), json!({ "keepalive": {} })] {
                frames.send(frame(0, json!({ "event": event }))).await.ok();
            }
            tokio::join!(
                pass("stdout", child.stdout.take(), &frames),
                pass("stderr", child.stderr.take(), &frames)
            );
            let mut end = json!({ "exited": true, "status": "exited" });
            match child.wait().await.ok().and_then(|status| status.code()).unwrap_or(-1) {
                0 => {}
                code => end["exitCode"] = code.into(),
            }
            inputs.lock().remove(&pid.into());
            frames.send(frame(0, json!({ "event": { "end": end } }))).await.ok();
            frames.send(frame(2, json!({}))).await.ok();
        });
        let body = Body::from_stream(futures_util::stream::poll_fn(move |cx| body.poll_recv(cx)));
        Ok(([("content-type", "application/connect+json")], body).into_response())
    }

    async fn process(&self, method: &str, body: &[u8]) -> Result<Response> {
        if method == "Start" {
            return self.start(&serde_json::from_slice(&body[5..])?);
        }
        let request: Value = serde_json::from_slice(body)?;
        let pid = request["process"]["pid"].as_u64().ok_or("no process")?;
        let mut input = self.inputs.lock().remove(&pid).ok_or("no such process")?;
        match method {
            "SendInput" => {
                input
                    .write_all(
                        &BASE64_STANDARD
                            .decode(request["input"]["stdin"].as_str().ok_or("no input")?)?,
                    )
                    .await?;
                self.inputs.lock().insert(pid, input);
            }
            "CloseStdin" => drop(input),
            _ => return Err("no such method".into()),
        }
        Ok(Json(json!({})).into_response())
    }
}

async fn answer(
    State(it): State<StandIn>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let has = |name: &str, value: &str| headers.get(name).is_some_and(|found| found == value);
    if let Some(method) = uri.path().strip_prefix("/process.Process/") {
        if !has("x-access-token", "token")
            || !has("e2b-sandbox-id", "sb1")
            || !has("e2b-sandbox-port", "49983")
        {
            return StatusCode::UNAUTHORIZED.into_response();
        }
        let not_found =
            |error| (StatusCode::NOT_FOUND, Json(json!({ "code": "not_found", "message": error })));
        return it.process(method, &body).await.map_err(not_found).into_response();
    }
    if !has("x-api-key", KEY) {
        let message = format!("Invalid API key {:?}", headers.get("x-api-key"));
        return (StatusCode::UNAUTHORIZED, Json(json!({ "code": 401, "message": message })))
            .into_response();
    }
    let asked = format!("{method} {uri}");
    it.asked.lock().push((asked.clone(), serde_json::from_slice(&body).unwrap_or_default()));
    let sandbox = Json(json!({
        "templateID": "base", "sandboxID": "sb1", "clientID": "c", "envdVersion": "0.6.0", "envdAccessToken": "token",
    }));
    match &*asked {
        "POST /v2/sandboxes" => (StatusCode::CREATED, sandbox).into_response(),
        "POST /v2/sandboxes/sb1/connect" => sandbox.into_response(),
        "POST /sandboxes/sb1/timeout" | "DELETE /sandboxes/sb1" => {
            StatusCode::NO_CONTENT.into_response()
        }
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}

struct Keys(&'static str, String);

#[cordis::service]
impl Credentials for Keys {
    async fn get(&self, name: &str) -> Result<Option<Secret>> {
        Ok(Some(if name == "E2B_API_KEY" { self.0.into() } else { self.1.as_str().into() }))
    }
}

async fn start_on(server: &StandIn, key: &'static str, world: E2bWorld) -> Result<Harness> {
    let keys = Arc::new(Keys(key, server.listen().await?));
    Ok(Harness::builder().provide::<dyn Credentials>(keys).plugin(world).start().await?)
}

#[tokio::test]
#[ignore = "needs Linux with `script`"]
async fn it_conforms_and_deletes_only_a_sandbox_that_it_made() -> Result<()> {
    let (server, folder) = (StandIn::default(), tempfile::tempdir()?);
    let world = e2b_world("base").workspace(folder.path());
    let harness = start_on(&server, KEY, world.clone()).await?;
    check_world(harness.context()).await;
    assert_unload_leaves_nothing(harness).await?;
    start_on(&server, KEY, world.existing("sb1")).await?.shutdown().await?;

    let mut asked = server.asked.lock().clone();
    asked.retain(|(what, _)| !what.ends_with("/timeout"));
    let expected = json!([
        ["POST /v2/sandboxes", { "templateID": "base", "timeout": 300, "allow_internet_access": false }],
        ["DELETE /sandboxes/sb1", null],
        ["POST /v2/sandboxes/sb1/connect", { "timeout": 300 }],
    ]);
    assert_eq!(json!(asked), expected);
    Ok(())
}

#[tokio::test]
async fn a_refused_key_is_reported_and_not_shown() {
    let error = start_on(&StandIn::default(), "e2b_wrong", e2b_world("base"))
        .await
        .unwrap_err()
        .to_string();
    assert!(error.contains("E2B answered 401") && !error.contains("e2b_wrong"), "{error}");
}

#[tokio::test]
#[ignore = "needs E2B's SDK, in the Python at DSH_TEST_PYTHON"]
async fn the_official_sdk_accepts_the_stand_in() -> Result<()> {
    let server = StandIn::default();
    let (url, script) =
        (server.listen().await?, concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/check_e2b.py"));
    let mut python = tokio::process::Command::new(std::env::var("DSH_TEST_PYTHON")?);
    python.arg(script).envs([
        ("E2B_API_URL", &*url),
        ("E2B_SANDBOX_URL", &url),
        ("E2B_API_KEY", KEY),
    ]);
    let output = python.output().await?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let asked = Vec::from_iter(server.asked.lock().iter().map(|(what, _)| what.clone()));
    let connect = "POST /v2/sandboxes/sb1/connect";
    assert_eq!(
        asked,
        ["POST /v2/sandboxes", connect, "POST /sandboxes/sb1/timeout", "DELETE /sandboxes/sb1"]
    );
    assert_eq!(server.asked.lock()[0].1["allow_internet_access"], false);
    Ok(())
}
