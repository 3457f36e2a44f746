//! JSON-RPC with a language server, and what it has said unasked.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use dsh_core::cordis::{Context, Result, Scope};
use dsh_core::world::{Capture, Input, Output, Process};
use futures_util::future::join;
use futures_util::io::BufReader;
use futures_util::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

const MAX_MESSAGE_BYTES: u64 = 64 << 20;

pub(super) struct Connection {
    /// Its tasks and its process.
    scope: Scope,
    outgoing: mpsc::UnboundedSender<Value>,
    pub(super) state: watch::Sender<State>,
    requests: u64,
}

#[derive(Default)]
pub(super) struct State {
    /// The answer to the latest request.
    answer: Value,
    /// The work that it has begun and not ended, by token: what it calls that, and when it last spoke of it.
    pub(super) busy: HashMap<String, (String, Instant)>,
    /// How much work it has begun in all.
    pub(super) begun: u64,
    /// The file that is open, and its version.
    pub(super) open: Option<(PathBuf, u64)>,
    /// What it last published for that.
    pub(super) diagnostics: Option<Value>,
    /// When it last published, or was told of a change.
    pub(super) stirred: Option<Instant>,
    /// Why it has ended.
    pub(super) ended: Option<String>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.scope.dispose();
    }
}

impl Connection {
    pub(super) fn new(ctx: &Context, name: String, process: Process) -> Result<Self> {
        let Process { stdin, stdout, stderr, tree } = process;
        let (scope, tree) = (ctx.scope(name.as_str())?, Arc::new(tree));
        let ((outgoing, queue), state) =
            (mpsc::unbounded_channel(), watch::Sender::new(State::default()));
        let own = tree.clone();
        scope.defer(move || async move { drop(own.wait_or_stop(async {}).await) });
        scope.spawn(write(stdin, queue));

        let (replies, heard) = (outgoing.clone(), state.clone());
        scope.spawn(async move {
            let mut errors = Capture::new(1000);
            let listen = async {
                let (mut output, mut outcome) = (BufReader::new(stdout), Ok(()));
                while let Ok(Some(message)) =
                    read(&mut output).await.inspect_err(|why| outcome = Err(why.to_string()))
                {
                    heard.send_modify(|state| state.hear(message, &replies));
                }
                tree.stop();
                outcome.err().unwrap_or_default()
            };
            let (why, ()) = join(listen, Process::drain(stderr, |bytes| errors.push(bytes))).await;
            let why = format!("the language server `{name}` has ended. {why} {}", errors.finish());
            heard.send_modify(|state| state.ended = Some(why.trim().into()));
        });
        Ok(Self { scope, outgoing, state, requests: 0 })
    }

    pub(super) fn notify(&self, method: &str, params: Value) {
        self.outgoing.send(json!({ "jsonrpc": "2.0", "method": method, "params": params })).ok();
    }

    /// Returns the result, or the error that the server gave in its place.
    pub(super) async fn request(
        &mut self,
        method: &str,
        params: &Value,
    ) -> Result<Result<Value, Value>> {
        self.requests += 1;
        let id = self.requests;
        self.state.send_modify(|state| state.answer = json!({ "awaited": id }));
        self.outgoing
            .send(json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params }))
            .ok();
        self.until(|state| state.answer["id"] == id).await?;
        let mut answer = Value::Null;
        self.state.send_modify(|state| answer = state.answer.take());
        Ok(if answer["error"].is_null() {
            Ok(answer["result"].take())
        } else {
            Err(answer["error"].take())
        })
    }

    /// It fails if the server ends first.
    pub(super) async fn until(&self, test: impl Fn(&State) -> bool) -> Result<()> {
        let mut changes = self.state.subscribe();
        let state = changes.wait_for(|state| test(state) || state.ended.is_some()).await?;
        state.ended.clone().filter(|_| !test(&state)).map_or(Ok(()), |why| Err(why.into()))
    }
}

impl State {
    fn hear(&mut self, mut message: Value, replies: &mpsc::UnboundedSender<Value>) {
        let (id, params) = (&message["id"], &message["params"]);
        match message["method"].as_str() {
            None if !id.is_null() && *id == self.answer["awaited"] => self.answer = message,
            None => {}
            Some(method) if !id.is_null() => {
                let result = match method {
                    "workspace/configuration" => {
                        json!(vec![(); params["items"].as_array().map_or(0, Vec::len)])
                    }
                    "workspace/applyEdit" => json!({ "applied": false }),
                    _ => Value::Null,
                };
                replies.send(json!({ "jsonrpc": "2.0", "id": id, "result": result })).ok();
            }
            Some("$/progress") if params["value"]["kind"] == "begin" => {
                self.begun += 1;
                let words =
                    ["title", "message"].map(|it| params["value"][it].as_str().unwrap_or_default());
                let name = format!("{:.300}", words.join(" ").trim());
                self.busy.insert(params["token"].to_string(), (name, Instant::now()));
            }
            Some("$/progress") if params["value"]["kind"] == "report" => {
                self.busy
                    .entry(params["token"].to_string())
                    .and_modify(|work| work.1 = Instant::now());
            }
            Some("$/progress") if params["value"]["kind"] == "end" => {
                self.busy.remove(&params["token"].to_string());
            }
            Some("textDocument/publishDiagnostics") => {
                let is_current = |(file, version): &(PathBuf, u64)| {
                    super::server::path(&params["uri"]).as_ref() == Some(file)
                        && params["version"].as_u64().is_none_or(|given| given == *version)
                };
                if self.open.as_ref().is_some_and(is_current) {
                    self.diagnostics = Some(message["params"]["diagnostics"].take());
                    self.stirred = Some(Instant::now());
                }
            }
            Some(_) => {}
        }
    }
}

async fn write(mut stdin: Input, mut queue: mpsc::UnboundedReceiver<Value>) {
    while let Some(message) = queue.recv().await {
        let body = message.to_string();
        let framed = format!("Content-Length: {}\r\n\r\n{body}", body.len());
        // The reader reports a server that has gone.
        stdin.write_all(framed.as_bytes()).await.and(stdin.flush().await).ok();
    }
}

async fn read(output: &mut BufReader<Output>) -> io::Result<Option<Value>> {
    let (mut headers, mut line) = (HashMap::new(), String::new());
    let mut head = (&mut *output).take(64 << 10);
    while head.read_line(&mut line).await? > 0 && !line.trim().is_empty() {
        headers.extend(
            line.split_once(':')
                .map(|(name, value)| (name.to_ascii_lowercase(), value.trim().to_owned())),
        );
        line.clear();
    }
    if line.is_empty() && headers.is_empty() {
        return Ok(None);
    }
    let len = headers
        .get("content-length")
        .and_then(|len| len.parse().ok())
        .filter(|len| *len <= MAX_MESSAGE_BYTES);
    let len = len.ok_or_else(|| {
        io::Error::other("It sent something other than a message of up to 64 MiB.")
    })?;
    let mut body = Vec::new();
    output.take(len).read_to_end(&mut body).await?;
    Ok(Some(Value::Object(serde_json::from_slice(&body)?)))
}
