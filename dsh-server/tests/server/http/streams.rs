//! Live events.

use futures_util::StreamExt;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;

use super::*;

async fn stored(app: &App, session: &str) -> Vec<Value> {
    app.get(&format!("{session}/records?limit=2000")).await["records"].as_array().unwrap().clone()
}

#[tokio::test]
async fn a_client_that_reconnects_after_each_event_misses_nothing_and_sees_nothing_twice() {
    let folder = tempfile::tempdir().unwrap();
    let app = App::of(harness(Server::new(["helper"])).store(jsonl_store(folder.path()))).await;
    let (session, mut seen) = (app.session().await, Vec::<Value>::new());
    for text in ["nap {}", "Hi"] {
        app.post(&format!("{session}/prompts"), json!({ "text": text })).await;
    }
    while seen.iter().filter(|it| it["type"] == "turn/end").count() < 2 {
        let request = app.request(Method::GET, &format!("/api{session}/events?from=0"));
        let mut events = Events::of(
            seen.last()
                .into_iter()
                .fold(request, |it, last| it.header("last-event-id", last["seq"].to_string())),
        )
        .await;
        let record = loop {
            match events.next().await.unwrap() {
                delta if delta["seq"].is_null() => {}
                record => break record,
            }
        };
        assert!(
            app.get(&session).await["len"].as_u64() > record["seq"].as_u64(),
            "{record} is not stored"
        );
        seen.push(record);
    }
    assert_eq!(seen, stored(&app, &session).await);
    assert_eq!(
        app.send(Method::GET, &format!("{session}/events?from=999"), json!({})).await.0,
        400
    );
}

#[tokio::test]
async fn a_socket_has_the_same_and_a_late_client_gets_the_reply_so_far() -> Result<()> {
    let app = App::new().await;
    let session = app.session().await;
    app.says(&session, "Hi").await;
    app.post(&format!("{session}/prompts"), json!({ "text": "hang" })).await;
    let from = app.get(&session).await["len"].as_u64().unwrap();
    assert_eq!(
        app.stream(&session, from).await.until("delta").await.pop().unwrap()["data"]["kind"],
        "text"
    );

    // That client has left, and the turn goes on.
    let mut request = format!("{}/api{session}/socket?from=3", app.url.replace("http", "ws"))
        .into_client_request()?;
    request.headers_mut().insert("x-user", "ada".parse()?);
    let (mut socket, _) = tokio_tungstenite::connect_async(request).await?;
    let (mut records, mut text) = (Vec::new(), String::new());
    while text != "So far" {
        let item: Value = serde_json::from_str(socket.next().await.unwrap()?.to_text()?)?;
        match item["seq"].is_null() {
            true => text += item["data"]["text"].as_str().unwrap(),
            false => records.push(item),
        }
    }
    assert_eq!(records, stored(&app, &session).await[3..]);
    Ok(())
}

#[tokio::test]
async fn a_client_that_reads_nothing_holds_no_one_up() {
    let app = App::new().await;
    let session = app.session().await;
    let _stalled = app.stream(&session, 0).await;
    assert_eq!(app.says(&session, "flood").await.len(), 20_000_000);
    assert_eq!(app.says(&session, "Hi").await, "Heard: Hi");
}

#[tokio::test]
async fn what_another_process_stores_arrives_too() {
    let folder = tempfile::tempdir().unwrap();
    let start = || App::of(harness(Server::new(["helper"])).store(jsonl_store(folder.path())));
    let (first, second) = (start().await, start().await);
    let session = first.session().await;
    let mut streams = [first.stream(&session, 0).await, second.stream(&session, 0).await];
    first.says(&session, "pay {}").await;
    let ask = second.get(&format!("{session}/asks")).await[0]["id"].take();
    second
        .post(&format!("{session}/asks/{}", ask.as_str().unwrap()), json!({ "kind": "approve" }))
        .await;
    for events in &mut streams {
        let records = Vec::from_iter(
            events.until("turn/end").await.into_iter().filter(|it| !it["seq"].is_null()),
        );
        assert_eq!(records, stored(&second, &session).await);
    }
}
