//! A shop's axum app, with its own login and its own tool, that has the API and the web UI under `/agent`.
//!
//! `cargo run --example embedded --features server`, and log in as `ada` or `bob` with the password `tea`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use axum::extract::{Form, Request};
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect};
use axum::routing::get;
use axum::{Router, middleware};
use dsh_core::prelude::*;
use dsh_core::testing::{ScriptedModel, call, say};
use dsh_server::{Caller, Server};

const FORM: &str = "<form method=post><input name=user placeholder=User> <input name=password type=password placeholder=Password> <button>Log in</button></form>";

/// Who is asking. The model neither sees nor chooses it.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct Customer(String);

impl PromptValue for Customer {
    const NAME: &'static str = "customer";
}

/// Lists the customer's orders.
#[tool(read_only)]
async fn orders(customer: With<Customer>) -> &'static str {
    if customer.0.0 == "ada" { "a kettle, which has been sent" } else { "nothing" }
}

/// The user of each cookie.
#[derive(Clone, Default)]
struct Logins(Arc<Mutex<HashMap<String, String>>>);

#[derive(serde::Deserialize)]
struct Login {
    user: String,
    password: String,
}

impl Logins {
    fn add(&self, Login { user, password }: Login) -> Option<impl IntoResponse + use<>> {
        (["ada", "bob"].contains(&&*user) && password == "tea").then_some(())?;
        let cookie = format!("shop={:x}{:x}", getrandom::u64().ok()?, getrandom::u64().ok()?);
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(cookie.clone(), user);
        Some(([(header::SET_COOKIE, cookie + "; HttpOnly; SameSite=Lax")], Redirect::to("/agent")))
    }

    fn recognise(&self, mut request: Request) -> Request {
        let cookies = request
            .headers()
            .get(header::COOKIE)
            .and_then(|it| it.to_str().ok())
            .unwrap_or_default();
        let known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(user) = cookies.split("; ").find_map(|it| known.get(it)) {
            request.extensions_mut().insert(Caller::new(&**user).with(Customer(user.clone())));
        }
        request
    }
}

async fn shop(model: &str) -> Result<(Router, Harness)> {
    let stand_in = ScriptedModel::from_fn(|request| {
        match request.history().last().and_then(|it| it.tool_result()) {
            Some(result) => say(format!(
                "You have ordered {}. (With no `DEEPSEEK_API_KEY`, a script stands in for the model.)",
                result.text()
            )),
            None => call("orders", json!({})),
        }
    });
    let support = Preset::new("support")
        .model(model)
        .system("You help the customers of a shop.")
        .tool(orders);
    let harness =
        Harness::builder().plugin(dsh_providers::models()).plugin(stand_in).plugin(support);
    let harness =
        harness.plugin(Server::new(["support"])).plugin(dsh_server::web_ui).start().await?;

    let logins = Logins::default();
    let own = logins.clone();
    let log_in = async move |Form(login)| {
        own.add(login).ok_or((StatusCode::UNAUTHORIZED, "That is not right."))
    };
    let agent = dsh_server::router(&harness).layer(middleware::map_request(move |request| {
        std::future::ready(logins.recognise(request))
    }));
    Ok((Router::new().route("/", get(Html(FORM)).post(log_in)).nest("/agent", agent), harness))
}

#[tokio::main]
async fn main() -> Result<()> {
    let has_key = std::env::var_os("DEEPSEEK_API_KEY").is_some();
    let (app, harness) =
        shop(if has_key { "deepseek/deepseek-flash" } else { "scripted/model" }).await?;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("http://{}", listener.local_addr()?);
    // Shutting the harness down lets steps finish, and ends the event streams that axum would wait for.
    let stop = async move {
        tokio::signal::ctrl_c().await.ok();
        harness.shutdown().await.unwrap_or_else(|error| eprintln!("{error}"));
    };
    Ok(axum::serve(listener, app).with_graceful_shutdown(stop).await?)
}

#[tokio::test]
async fn each_customer_gets_their_own_orders() -> Result<()> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, shop("scripted/model").await?.0).into_future());
    let client = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .tls_certs_only([])
        .build()?;
    assert_eq!(client.get(format!("{url}/agent")).send().await?.status(), 401);
    for (user, expected) in [("ada", "a kettle"), ("bob", "nothing")] {
        let form = client.post(&url).header("content-type", "application/x-www-form-urlencoded");
        let login = form.body(format!("user={user}&password=tea")).send().await?;
        let post = |path: &str| {
            client
                .post(format!("{url}/agent/api{path}"))
                .header("cookie", &login.headers()["set-cookie"])
        };
        let session: serde_json::Value =
            serde_json::from_slice(&post("/sessions").send().await?.bytes().await?)?;
        let prompt =
            post(&format!("/sessions/{}/prompts", session["id"].as_str().unwrap_or_default()));
        assert!(
            prompt
                .body(r#"{"text":"My orders?","wait":true}"#)
                .send()
                .await?
                .text()
                .await?
                .contains(expected)
        );
    }
    Ok(())
}
