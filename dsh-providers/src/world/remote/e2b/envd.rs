//! Starting a shell through `envd`, the service in each sandbox. It speaks Connect, here in JSON.

use std::io;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Buf, BytesMut};
use dsh_core::cordis::{BoxFuture, Result, Scope};
use dsh_core::credentials::Secret;
use futures_util::future::{Either, select};
use reqwest::header::HeaderMap;
use reqwest::{Client, RequestBuilder, Response};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio_util::compat::TokioAsyncReadCompatExt;

use super::{answer, with_json};
use crate::http::{client, service};
use crate::world::machine::script::{BOOTSTRAP, Link, Transport};

const PIPE_BYTES: usize = 256 * 1024;
const MAX_MESSAGE_BYTES: usize = 16 << 20;
const PING_SECONDS: u64 = 50;

#[derive(Clone)]
pub(super) struct Envd {
    tasks: Scope,
    client: Client,
    url: String,
    headers: HeaderMap,
    token: Secret,
}

/// The events of one process. Each message has a byte of flags, and its length in four.
struct Events {
    response: Response,
    unread: BytesMut,
}

impl Events {
    async fn next(&mut self) -> io::Result<Value> {
        let lost = |why: &dyn std::fmt::Display| {
            io::Error::other(format!("the E2B sandbox stopped answering: {why}"))
        };
        loop {
            if let Some([flags, len @ ..]) = self.unread.first_chunk::<5>().copied() {
                let len = u32::from_be_bytes(len) as usize;
                if len > MAX_MESSAGE_BYTES {
                    return Err(lost(&"it sent a message of more than 16 MiB"));
                }
                if let Some(message) = self.unread.get(5..5 + len) {
                    let mut message: Value = serde_json::from_slice(message)?;
                    self.unread.advance(5 + len);
                    return match message.get_mut("event").filter(|_| flags & 2 == 0) {
                        Some(event) => Ok(event.take()),
                        None => Err(lost(&message["error"]["message"])),
                    };
                }
            }
            let patience = std::time::Duration::from_secs(3 * PING_SECONDS);
            let chunk = tokio::time::timeout(patience, self.response.chunk())
                .await
                .map_err(|error| lost(&error))?;
            self.unread.extend_from_slice(
                &chunk.map_err(|error| lost(&error))?.ok_or_else(|| lost(&"it hung up"))?,
            );
        }
    }
}

impl Envd {
    pub(super) fn new(tasks: Scope, url: &str, headers: HeaderMap, token: Secret) -> Result<Self> {
        Ok(Self {
            tasks,
            client: client::for_service(url)?,
            url: url.trim_end_matches('/').into(),
            headers,
            token,
        })
    }

    fn request(&self, method: &str) -> RequestBuilder {
        let request = self.client.post(format!("{}/process.Process/{method}", self.url));
        request.headers(self.headers.clone()).header("connect-protocol-version", "1")
    }

    async fn tell(&self, method: &str, body: Value) -> bool {
        answer(with_json(self.request(method), &body), &self.token).await.is_ok()
    }

    async fn start(&self) -> io::Result<(Value, Events)> {
        let start =
            json!({ "process": { "cmd": "/bin/sh", "args": ["-c", BOOTSTRAP] }, "stdin": true })
                .to_string();
        let request = self.request("Start").header("content-type", "application/connect+json");
        let body = [&[0][..], &(start.len() as u32).to_be_bytes(), start.as_bytes()].concat();
        let response = service::accepted(
            request.header("keepalive-ping-interval", PING_SECONDS).body(body),
            Some(&self.token),
        );
        let response =
            response.await.map_err(|why| io::Error::other(format!("the E2B sandbox {why}")))?;
        let mut events = Events { response, unread: BytesMut::new() };
        Ok((json!({ "pid": events.next().await?["start"]["pid"] }), events))
    }

    async fn pass_input(&self, process: &Value, mut input: DuplexStream) {
        let mut buffer = vec![0; PIPE_BYTES];
        while let Ok(len @ 1..) = input.read(&mut buffer).await {
            let input = json!({ "stdin": BASE64_STANDARD.encode(&buffer[..len]) });
            if !self.tell("SendInput", json!({ "process": process, "input": input })).await {
                break;
            }
        }
        self.tell("CloseStdin", json!({ "process": process })).await;
    }

    async fn pass_output(
        &self,
        mut events: Events,
        mut outputs: [DuplexStream; 2],
    ) -> io::Result<i32> {
        loop {
            let event = events.next().await?;
            if let Some(end) = event.get("end") {
                // JSON leaves out a zero, and Go gives -1 for a signal.
                return Ok(i32::try_from(end["exitCode"].as_i64().unwrap_or(0))
                    .ok()
                    .filter(|it| *it >= 0)
                    .unwrap_or(255));
            }
            for (name, output) in ["stdout", "stderr"].into_iter().zip(&mut outputs) {
                let bytes =
                    BASE64_STANDARD.decode(event["data"][name].as_str().unwrap_or_default());
                // What no one reads is dropped.
                output.write_all(&bytes.map_err(io::Error::other)?).await.ok();
            }
        }
    }
}

impl Transport for Envd {
    fn connect(&self, _: bool) -> BoxFuture<'_, io::Result<Link>> {
        let [(stdin, input), (stdout, output), (stderr, errors)] =
            [(); 3].map(|()| duplex(PIPE_BYTES));
        let (envd, (report, exit)) = (self.clone(), tokio::sync::oneshot::channel());
        let run = async move {
            let (process, events) = envd.start().await?;
            let passing = (
                Box::pin(envd.pass_output(events, [output, errors])),
                Box::pin(envd.pass_input(&process, input)),
            );
            match select(passing.0, passing.1).await {
                Either::Left((code, _)) => code,
                Either::Right(((), output)) => output.await,
            }
        };
        self.tasks.spawn(async { drop(report.send(run.await)) });
        Box::pin(std::future::ready(Ok(Link {
            stdin: Box::pin(stdin.compat()),
            stdout: Box::pin(stdout.compat()),
            stderr: Box::pin(stderr.compat()),
            exit: Box::pin(async {
                exit.await.map_err(|_| io::Error::other("the world was unloaded"))?
            }),
        })))
    }

    /// That would make a new sandbox, without the files.
    fn reconnects(&self) -> bool {
        false
    }
}
