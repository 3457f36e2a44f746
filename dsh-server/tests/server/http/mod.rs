//! The API, over loopback.

mod access;
mod schema;
mod sessions;
mod streams;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::{Router, middleware};
use dsh_core::HarnessBuilder;
use dsh_core::prelude::*;
use dsh_core::session::{Role, Source};
use dsh_core::testing::{ScriptedModel, ScriptedReply, say};
use dsh_server::{Caller, Server};
use reqwest::Method;
use serde_json::Value;

const TOKEN: &str = "0123456789abcdef";

#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct Tier(u8);

impl PromptValue for Tier {
    const NAME: &'static str = "tier";
}

/// `TOOL {…}` is a call, `hang` never ends, `flood` is 20 MB, and all else is echoed, as results are.
fn parrot(request: &dsh_core::session::Request) -> ScriptedReply {
    let last = request
        .history()
        .iter()
        .rfind(|it| it.role == Role::User && !matches!(it.source, Source::Plugin { .. }))
        .unwrap();
    let text = last.tool_result().map_or_else(|| last.text(), |it| it.text());
    match text.split_once(' ').filter(|(_, it)| it.starts_with('{')) {
        Some((tool, arguments)) => ScriptedReply::default().call(tool, arguments),
        None if text == "hang" => say("So far").hang(),
        None if text == "flood" => {
            (0..2000).fold(say(""), |reply, _| reply.say("x".repeat(10_000)))
        }
        None => say("Heard: ").say(text),
    }
}

fn harness(server: Server) -> HarnessBuilder {
    let pay = Tool::new("pay", "Pays.", |_: NoArgs, tier: With<Tier>| async move {
        Ok(format!("Paid at tier {}", tier.0.0))
    });
    let nap = Tool::new("nap", "Naps.", |_: NoArgs| async {
        tokio::time::sleep(Duration::from_millis(300)).await;
        Ok("Rested")
    });
    let helper = Preset::new("helper").model("scripted/model").system("Help.").tool(nap);
    let helper = helper
        .tool(pay.policy(|_: Call| async { Ok(Verdict::ask("it moves money")) }))
        .plugin(dsh_tools::subagent_tools);
    let others = Preset::new("admin").model("scripted/model");
    Harness::builder()
        .plugin(ScriptedModel::from_fn(parrot))
        .plugin(server)
        .plugin(helper)
        .plugin(others)
        .plugin(dsh_server::web_ui)
}

/// An app that has the API at `/agent`, for the user in the header `x-user` or whoever has the token.
#[derive(Clone)]
struct App {
    harness: Harness,
    url: String,
    user: &'static str,
    client: reqwest::Client,
}

impl App {
    async fn new() -> Self {
        Self::of(harness(Server::new(["helper"]))).await
    }

    async fn of(builder: HarnessBuilder) -> Self {
        let auth = async |mut request: Request| {
            let user = request
                .headers()
                .get("x-user")
                .and_then(|it| it.to_str().ok())
                .filter(|it| !it.is_empty());
            let caller = user.map(|it| Caller::new(it).with(Tier(2)));
            caller.map(|it| request.extensions_mut().insert(it));
            request
        };
        let harness = builder.start().await.unwrap();
        let api = dsh_server::with_token(dsh_server::router(&harness), TOKEN)
            .layer(middleware::map_request(auth));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/agent", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, Router::new().nest("/agent", api)).into_future());
        let client = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .tls_certs_only([])
            .build()
            .unwrap();
        Self { harness, url, user: "ada", client }
    }

    fn by(&self, user: &'static str) -> Self {
        Self { user, ..self.clone() }
    }

    fn request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        self.client.request(method, format!("{}{path}", self.url)).header("x-user", self.user)
    }

    async fn send(&self, method: Method, path: &str, body: Value) -> (u16, Value) {
        let response = self
            .request(method, &format!("/api{path}"))
            .body(body.to_string())
            .send()
            .await
            .unwrap();
        (
            response.status().as_u16(),
            serde_json::from_slice(&response.bytes().await.unwrap()).unwrap_or_default(),
        )
    }

    async fn ok(&self, method: Method, path: &str, body: Value) -> Value {
        let (status, json) = self.send(method, path, body).await;
        assert_eq!(status, 200, "{path}: {json}");
        json
    }

    async fn get(&self, path: &str) -> Value {
        self.ok(Method::GET, path, json!({})).await
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        self.ok(Method::POST, path, body).await
    }

    /// The path of a new session.
    async fn session(&self) -> String {
        path_of(&self.post("/sessions", json!({})).await)
    }

    async fn says(&self, session: &str, text: &str) -> String {
        self.post(&format!("{session}/prompts"), json!({ "text": text, "wait": true })).await["text"].as_str().unwrap().into()
    }

    async fn stream(&self, session: &str, from: u64) -> Events {
        Events::of(self.request(Method::GET, &format!("/api{session}/events?from={from}"))).await
    }

    /// Each operation of the OpenAPI document, with its method and path.
    async fn operations(&self) -> Vec<(Method, String, Value)> {
        let document = self.get("/openapi.json").await;
        let paths = document["paths"].as_object().unwrap().iter();
        let all = paths.flat_map(|(path, it)| {
            it.as_object().unwrap().iter().map(move |(verb, it)| {
                (verb.to_uppercase().parse().unwrap(), path.clone(), it.clone())
            })
        });
        all.collect()
    }
}

fn path_of(summary: &Value) -> String {
    format!("/sessions/{}", summary["id"].as_str().unwrap())
}

struct Events(reqwest::Response, String);

impl Events {
    async fn of(request: reqwest::RequestBuilder) -> Self {
        Self(request.send().await.unwrap().error_for_status().unwrap(), String::new())
    }

    async fn next(&mut self) -> Option<Value> {
        while !self.1.contains("\n\n") {
            let chunk = tokio::time::timeout(Duration::from_secs(30), self.0.chunk())
                .await
                .unwrap()
                .unwrap()?;
            self.1 += str::from_utf8(&chunk).unwrap();
        }
        let event = String::from_iter(self.1.drain(..self.1.find("\n\n").unwrap() + 2));
        let field = |name| event.lines().find_map(|it| it.strip_prefix(name));
        let item: Value = serde_json::from_str(field("data: ").unwrap()).unwrap();
        assert_eq!(field("id: ").map(|it| it.parse().unwrap()), item["seq"].as_u64());
        Some(item)
    }

    /// Up to the first of this type.
    async fn until(&mut self, kind: &str) -> Vec<Value> {
        let mut all = Vec::new();
        while all.last().is_none_or(|it: &Value| it["type"] != kind) {
            all.push(self.next().await.unwrap());
        }
        all
    }
}

async fn eventually(holds: impl AsyncFn() -> bool) {
    let wait = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), wait).await.unwrap();
}
