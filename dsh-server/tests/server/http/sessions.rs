//! What a client can do with a session.

use dsh_core::session::event::{HistoryEdit, Replacement};
use dsh_core::session::{Log, LogEvent};

use super::*;

fn id_in(session: &str) -> &str {
    session.trim_start_matches("/sessions/")
}

#[tokio::test]
async fn a_prompt_with_a_key_runs_once() -> Result<()> {
    let app = App::new().await;
    let session = app.session().await;
    let send = async |body: &str| {
        let response = app
            .request(Method::POST, &format!("/api{session}/prompts"))
            .header("idempotency-key", "k")
            .body(body.to_owned())
            .send()
            .await?;
        Ok::<_, Error>((response.status().as_u16(), response.text().await?))
    };
    let body = r#"{"text":"Hi","wait":true}"#;
    let (first, second) = tokio::try_join!(send(body), send(body))?;
    assert!(first == second && first.1.contains(r#""text":"Heard: Hi""#), "{first:?} {second:?}");
    assert_eq!(send(&format!("\u{feff}{body}\r\n")).await?, first);
    assert_eq!(send(r#"{"text":"Other"}"#).await?.0, 409);
    assert_eq!(app.harness.read_session(id_in(&session)).await?.history().len(), 2);
    Ok(())
}

#[tokio::test]
async fn bad_input_is_named_and_leaves_nothing_in_the_log() {
    let app = App::new().await;
    let session = app.session().await;
    for (body, saying) in [
        (json!({ "text": " " }), "give a `text`"),
        (json!({ "txet": "Hi" }), "unknown field `txet`"),
        (json!({ "images": ["?"] }), "base64"),
        (json!({ "images": ["PHN2Zz4="] }), "must be a PNG"),
    ] {
        let (status, problem) = app.send(Method::POST, &format!("{session}/prompts"), body).await;
        assert!(status == 400 && problem["error"].as_str().unwrap().contains(saying), "{problem}");
    }
    assert_eq!(app.get(&session).await["len"], 0);
    app.post(&format!("{session}/prompts"), json!({ "images": ["iVBORw=="], "wait": true })).await;
    assert_eq!(
        app.get(&format!("{session}/records?limit=1")).await["records"][0]["data"]["message"]["content"]
            [0]["mediaType"],
        "image/png"
    );
}

#[tokio::test]
async fn an_approval_is_answered_once_and_records_who_gave_it() {
    let app = App::new().await;
    let session = app.session().await;
    let mut events = app.stream(&session, 0).await;
    for (prompt, subagent) in [
        ("pay {}", json!(null)),
        (r#"subagent {"prompt":"pay {}","run_in_background":true}"#, json!("agent-1")),
    ] {
        app.says(&session, prompt).await;
        eventually(async || app.get(&format!("{session}/asks")).await[0].is_object()).await;
        let ask = app.get(&format!("{session}/asks")).await[0].take();
        assert_eq!(
            [&ask["call"]["name"], &ask["text"], &ask["subagent"]],
            [&json!("pay"), &json!("it moves money"), &subagent]
        );
        let path = format!("{session}/asks/{}", ask["id"].as_str().unwrap());
        assert_eq!(
            app.send(Method::POST, &path, json!({ "kind": "reply", "value": 1 })).await.0,
            409
        );
        app.post(&path, json!({ "kind": "approve" })).await;
        assert_eq!(app.send(Method::POST, &path, json!({ "kind": "reject" })).await.0, 409);
        if subagent.is_null() {
            assert_eq!(
                events.until("ask/answered").await.pop().unwrap()["data"]["answer"]["by"],
                "ada"
            );
        }
        while !events.next().await.unwrap().to_string().contains("Paid at tier 2") {}
        events.until("turn/end").await;
    }
}

#[tokio::test]
async fn steering_enters_the_turn_and_cancel_ends_it() {
    let app = App::new().await;
    let session = app.session().await;
    let mut events = app.stream(&session, 0).await;
    app.post(&format!("{session}/prompts"), json!({ "text": "nap {}" })).await;
    events.until("tool/call").await;
    app.post(&format!("{session}/steer"), json!({ "text": "hang" })).await;
    assert_eq!(
        events.until("delta").await.iter().filter(|it| it["type"] == "turn/start").count(),
        0
    );
    assert_eq!(app.get(&session).await["running"], true);
    app.post(&format!("{session}/cancel"), json!({})).await;
    assert_eq!(
        events.until("turn/end").await.pop().unwrap()["data"]["reason"]["kind"],
        "cancelled"
    );
}

#[tokio::test]
async fn sessions_are_listed_found_forked_exported_and_removed() -> Result<()> {
    let app = App::new().await;
    let mut all = Vec::new();
    for text in ["Tea", "Coffee", "Cocoa"] {
        all.push(app.session().await);
        app.says(&all[all.len() - 1], text).await;
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    let titles = |page: &Value| {
        Value::from_iter(page["sessions"].as_array().unwrap().iter().map(|it| it["title"].clone()))
    };
    let first = app.get("/sessions?limit=2").await;
    let second = app.get(&format!("/sessions?after={}", first["next"].as_str().unwrap())).await;
    assert_eq!(
        [titles(&first), titles(&second), second["next"].clone()],
        [json!(["Cocoa", "Coffee"]), json!(["Tea"]), json!(null)]
    );

    let end = app.get(&all[0]).await["len"].as_u64().unwrap() - 1;
    app.says(&all[0], "With MILK").await;
    assert_eq!(titles(&app.get("/sessions?q=milk").await), json!(["Tea"]));
    let fork = path_of(&app.post(&format!("{}/fork", all[0]), json!({ "at": end })).await);
    assert_eq!(
        app.send(Method::POST, &format!("{}/fork", all[0]), json!({ "at": 999 })).await.0,
        400
    );
    let mut events = app.stream(&all[0], 0).await;
    app.ok(Method::DELETE, &all[0], json!({})).await;
    events.until("deleted").await;
    assert_eq!(events.next().await, None);

    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(
        &file,
        app.request(Method::GET, &format!("/api{fork}/export")).send().await?.bytes().await?,
    )?;
    assert_eq!(
        Vec::from_iter(Log::read_jsonl(&file)?.history().iter().map(|it| it.text())),
        ["Tea", "Heard: Tea"]
    );
    assert_eq!(app.ok(Method::DELETE, "/owner", json!({})).await["sessions"], 3);
    assert_eq!(
        (titles(&app.get("/sessions").await), app.harness.agents().list().len()),
        (json!([]), 0)
    );
    Ok(())
}

#[tokio::test]
async fn the_recorder_has_what_the_model_saw_and_what_a_compaction_replaced() -> Result<()> {
    let model = ScriptedModel::from_fn(parrot).provider("seen");
    let app =
        App::of(harness(Server::new(["helper"]).models(["seen/model"])).plugin(model.clone()))
            .await;
    let session = path_of(&app.post("/sessions", json!({ "model": "seen/model" })).await);
    app.says(&session, "One").await;
    app.says(&session, "Two").await;
    let agent = app.harness.agents().get(id_in(&session)).unwrap().local().unwrap();
    let replacements = vec![Replacement {
        range: 0..4,
        messages: vec![Arc::new(Message::context("summary", "Counting."))],
    }];
    let edit = agent
        .session()
        .append(LogEvent::HistoryEdit(HistoryEdit { by: "test".into(), replacements }))?
        .seq;
    let prompt = agent.context().get::<dsh_core::system_prompt::SystemPrompt>().unwrap();
    prompt.section(
        agent.context(),
        dsh_core::system_prompt::Section::text("style", "Be brief.").order(1),
    )?;
    app.says(&session, "Three").await;

    let (log, mut changes) = (agent.log().await?, Vec::new());
    for (reply, sent) in log
        .records()
        .filter(|it| matches!(it.event, LogEvent::AssistantMessage(_)))
        .zip(model.requests())
    {
        let mut seen = app.get(&format!("{session}/requests/{}", reply.seq)).await;
        changes.extend(seen.as_object_mut().unwrap().remove("changes"));
        assert_eq!(seen, json!(sent));
    }
    let counts = |it: &Value| [it["kept"].as_u64(), it["dropped"].as_u64()].map(Option::unwrap);
    assert_eq!(
        (changes[0].is_null(), counts(&changes[1]), counts(&changes[2])),
        (true, [1, 0], [0, 3])
    );
    assert!(
        changes[1]["system"].is_null()
            && changes[2]["system"].as_str().unwrap().contains("+Be brief.")
    );
    let replaced = app.get(&format!("{session}/replacements/{edit}")).await[0].take();
    assert_eq!(
        [&replaced["old"][3]["content"][0]["text"], &replaced["new"][0]["content"][0]["text"]],
        ["Heard: Two", "Counting."]
    );
    Ok(())
}

#[tokio::test]
async fn an_idle_agent_is_unloaded_and_comes_back_under_an_open_stream() {
    let app =
        App::of(harness(Server::new(["helper"]).unload_after(Duration::from_millis(50)))).await;
    let session = app.session().await;
    let mut events = app.stream(&session, 0).await;
    let mut seen = Vec::new();
    for text in ["nap {}", "Again"] {
        app.post(&format!("{session}/prompts"), json!({ "text": text })).await;
        seen.extend(events.until("turn/end").await.iter().filter_map(|it| it["seq"].as_u64()));
        // As an open page does.
        let is_unloaded = async || {
            app.get(&format!("{session}/asks")).await;
            app.harness.agents().list().is_empty()
        };
        eventually(is_unloaded).await;
    }
    assert_eq!(seen, Vec::from_iter(0..app.get(&session).await["len"].as_u64().unwrap()));
}

#[tokio::test]
async fn a_shutdown_drains_and_only_the_server_s_own_turns_go_on_after_a_restart() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let start = || App::of(harness(Server::new(["helper"])).store(jsonl_store(folder.path())));
    let app = start().await;
    let session = app.session().await;
    let mut events = app.stream(&session, 0).await;
    let other = app.harness.preset("helper").owner("ada").open("other").await?;
    let _run = other.run("nap {}").start().await?;
    app.post(&format!("{session}/prompts"), json!({ "text": "nap {}" })).await;
    let at = events.until("tool/call").await.pop().unwrap()["seq"].clone();
    let fork = path_of(&app.post(&format!("{session}/fork"), json!({ "at": at })).await);
    app.harness.shutdown().await?;
    while events.next().await.is_some() {}
    assert_eq!(app.send(Method::GET, &session, json!({})).await.0, 503);

    let app = start().await;
    let rest = app.stream(&session, at.as_u64().unwrap() + 1).await.until("turn/end").await;
    assert!(json!(rest).to_string().contains("Heard: Rested"));
    for left in [&*fork, "/sessions/other"] {
        assert_eq!(app.get(left).await["state"], "unfinished");
    }
    app.post(&format!("{fork}/proceed"), json!({})).await;
    app.stream(&fork, 0).await.until("turn/end").await;
    Ok(())
}
