use dsh_core::testing::{assert_logged, call};
use dsh_tools::{TimeContext, standard};

use super::*;

#[tokio::test]
async fn over_2000_steps_each_request_begins_with_the_one_before() -> Result<()> {
    const STEPS: usize = 2000;
    let bodies = Arc::new(Mutex::new((Vec::<u8>::new(), 0)));
    let own = bodies.clone();
    // Each call changes something that a plugin tells the model of.
    let serve = move |body: axum::body::Bytes| async move {
        let (last, count) = &mut *own.lock().unwrap();
        let end = last.windows(2).rposition(|it| it == b"}]").unwrap_or(0);
        assert!(
            body.starts_with(&last[..end]),
            "request {count} begins otherwise than the one before"
        );
        (*last, *count) = (body.to_vec(), *count + 1);
        let goal =
            |action| json!({ "goal_id": "goal-1", "revision": *count / 400 + 1, "action": action });
        let (name, arguments) = match *count % 400 {
            _ if *count == 1 => {
                ("create_goal", json!({ "objective": "Go on.", "max_goal_rounds": 1 }))
            }
            1 => ("read", json!({ "file_path": "a/f" })),
            2 => {
                ("write", json!({ "file_path": format!("{count}/AGENTS.md"), "content": "More." }))
            }
            3 => (
                "todo_write",
                json!({ "todos": [{ "content": count.to_string(), "status": "pending" }] }),
            ),
            4 => ("skill", json!({ "name": "tea" })),
            5 => ("update_goal", goal("pause")),
            6 => ("schedule_create", json!({ "prompt": "Sip.", "after_seconds": 9999 })),
            _ => ("job_list", json!({})),
        };
        let call = json!({ "index": 0, "id": format!("c{count}"), "function": { "name": name, "arguments": arguments.to_string() } });
        let delta = if *count % 500 == 0 {
            json!({ "content": "Done." })
        } else {
            json!({ "tool_calls": [call] })
        };
        let chunk = json!({ "choices": [{ "index": 0, "delta": delta, "finish_reason": "stop" }] });
        ([("content-type", "text/event-stream")], format!("data: {chunk}\n\ndata: [DONE]\n\n"))
    };
    let url = crate::support::serve(axum::Router::new().fallback(serve)).await?;
    let provider =
        dsh_providers::Provider::new("own", dsh_providers::Protocol::ChatCompletions).base_url(url);
    let preset = standard().model("own/model").plugin(TimeContext::new());
    let harness =
        Harness::builder().plugin(provider).plugin(project()).plugin(preset).start().await?;
    for turn in 0..STEPS / 500 {
        let agent = harness.preset("standard").open("long").await?;
        dsh_tools::plan::set(&agent.local().unwrap(), turn == 2).await?;
        assert_eq!(agent.run("Go on.").await?.steps, 500);
        agent.dispose().await?;
    }
    let (last, count) = &*bodies.lock().unwrap();
    assert_eq!(*count, STEPS);
    for part in [
        "<instructions",
        "<skills",
        "Plan mode is on",
        "The goal goal-1",
        "times in a row",
        "It is ",
    ] {
        assert_has(&String::from_utf8_lossy(last), part);
    }
    Ok(())
}

fn project() -> MemoryFs {
    let files = MemoryFs::new()
        .file("AGENTS.md", "Be brief.")
        .file("a/AGENTS.md", "Be kind.")
        .file("a/f", "x");
    files.file(".agents/skills/tea/SKILL.md", "Warm the pot.")
}

#[tokio::test]
async fn what_its_plugins_said_returns_in_the_step_that_compacts() -> Result<()> {
    let todos = json!({ "todos": [{ "content": "Pour", "status": "pending" }] });
    let replies = [
        call("read", json!({ "file_path": "a/f" })),
        call("todo_write", todos),
        say("Done. ".repeat(999)).usage(900, 0),
        say("A summary."),
        say("Done."),
    ];
    let model =
        ScriptedModel::new(replies).info(dsh_core::model::ModelInfo::new().context_window(1000));
    let harness = Harness::builder()
        .plugin(model.clone())
        .plugin(project())
        .plugin(standard().model(MODEL))
        .start()
        .await?;
    let agent = harness.preset("standard").create().await?;
    agent.run("Begin.").await?;
    agent.run("Go on.").await?;
    let seen = String::from_iter(model.requests().last().unwrap().messages().map(|it| it.text()));
    assert!(
        !seen.contains("Begin.")
            && ["Be brief.", "Be kind.", "- tea", "[ ] Pour"].iter().all(|it| seen.contains(it)),
        "{seen}"
    );
    assert_logged(&harness, &model).await;
    Ok(())
}

#[test]
fn it_unloads_without_a_trace() {
    unloads([standard().model(MODEL).into_plugin(), project().named("files")], harness(), &[]);
}
