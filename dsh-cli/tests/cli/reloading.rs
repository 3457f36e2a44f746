//! Edits to a watched file, while agents run.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dsh_core::config::{Catalogue, Source};
use dsh_core::cordis::CancelToken;
use dsh_core::cordis::loader::Refused;
use dsh_core::sandbox::Workspace;
use dsh_core::session::Role;
use dsh_core::testing::{ScriptedModel, call, say};
use dsh_core::tool::{PostExecute, Tools};
use dsh_core::turn::{Loop, Loops};
use dsh_providers::MemoryFs;

use crate::support::*;

#[derive(Clone, serde::Deserialize, JsonSchema)]
struct Version {
    number: u32,
}

/// Which versions have done some work.
type Seen = Arc<Mutex<BTreeSet<String>>>;

/// Each takes a while to start, so that there is a gap to fall into.
fn slowly<M>(plugin: impl IntoPlugin<M>) -> cordis::BoxPlugin {
    let plugin = plugin.into_plugin();
    let mount = |ctx: Context| async move {
        ctx.sleep(Duration::from_millis(30)).await?;
        ctx.plugin(plugin);
        Ok(())
    };
    mount.into_plugin()
}

fn catalogue(seen: &Seen) -> Catalogue {
    let seen = seen.clone();
    let own_loop = move |Version { number }| {
        let seen = seen.clone();
        let body = async move |turn: &mut Turn| {
            while let Some(mut step) = turn.step().await? {
                seen.lock().unwrap().insert(format!("loop {number}"));
                let reply = step.request().await?;
                step.call_tools(&reply).await?;
            }
            Ok(())
        };
        slowly(move |ctx: Context, loops: Inject<Loops>| async move {
            Ok(loops.register(&ctx, Loop::new("own", body).version(number)).map(drop)?)
        })
    };
    let model = |Version { number }| {
        slowly(ScriptedModel::from_fn(move |request| match request.history().last().unwrap() {
            last if last.role == Role::User && last.tool_result().is_none() => {
                call("version", "{}")
                    .call("read", json!({ "file_path": "f" }))
                    .call("forbidden", "{}")
            }
            _ => say(format!("model {number}")),
        }))
    };
    let tool = |Version { number }| {
        let body = move |_: NoArgs| async move {
            tokio::time::sleep(Duration::from_millis(20)).await;
            Ok(format!("tool {number}"))
        };
        slowly(move |ctx: Context, tools: Inject<Tools>| async move {
            tools.register(
                &ctx,
                Tool::new("forbidden", "Must not run.", |_: NoArgs| async { Ok("it ran") }),
            )?;
            Ok(tools.register(&ctx, Tool::new("version", "Gives it.", body)).map(drop)?)
        })
    };
    let policy = |_: Version| {
        slowly(|ctx: Context| async move {
            ctx.on(|call: PreExecute| async move {
                Ok(if call.name() == "forbidden" { Verdict::deny("no") } else { Verdict::Allow })
            });
            Ok(())
        })
    };
    dsh_core::config::catalogue()
        .and(dsh_tools::catalogue())
        .factory("own_loop", own_loop)
        .factory("own_model", model)
        .factory("own_tool", tool)
        .factory("own_policy", policy)
        .factory("own_files", |Version { number }| {
            slowly(MemoryFs::new().file("f", format!("files {number}")))
        })
        .plugin("broken", |_: Context| async { Err("it is broken".into()) })
}

const PARTS: [&str; 5] = ["loop", "model", "tool", "files", "policy"];

fn config(user: &User, swapped: usize, more: &str) {
    let row = |(at, part)| {
        format!(
            "  - {{ name: own_{part}, config: {{ number: {} }} }}\n",
            1 + u8::from(at < swapped)
        )
    };
    let rows = String::from_iter(PARTS.iter().enumerate().map(row));
    let start = "- { id: default_loop, disabled: true }\n- insert:\n  - name: file_tools\n";
    user.write("app.yml", &[start, &rows, more].concat());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_agents_work_through_swaps_and_a_rollback() -> Result<()> {
    let (user, seen, stop) = (User::new().await, Seen::default(), CancelToken::new());
    config(&user, 0, "");
    let source = Source::empty().bundle("core").patch_file(user.at("app.yml"));
    let harness = Harness::from_config(catalogue(&seen), source).on_report(drop).start().await?;
    let (loader, refusals, ended) = (
        harness.loader().unwrap(),
        Arc::new(Mutex::new(Vec::new())),
        Arc::new(AtomicUsize::new(0)),
    );
    loader.watch(harness.context());
    let heard = refusals.clone();
    harness
        .context()
        .on(move |refused: &Refused| heard.lock().unwrap().push(refused.error.to_string()));

    let mut workers = tokio::task::JoinSet::new();
    for _ in 0..100 {
        let (harness, seen, stop, ended) =
            (harness.clone(), seen.clone(), stop.clone(), ended.clone());
        workers.spawn(async move {
            let agent = harness.agent("scripted/model").create().await?;
            while !stop.is_cancelled() {
                let mut run = agent.run("Go.");
                while let Some(event) = run.next().await {
                    if let RunEvent::ToolResult { result, .. } = event {
                        seen.lock().unwrap().insert(result.text().replace("1\t", "").trim().into());
                    }
                }
                let outcome = run.await?;
                assert!(outcome.is_completed(), "{outcome:?}");
                seen.lock().unwrap().insert(outcome.text());
                ended.fetch_add(1, SeqCst);
            }
            Ok::<_, Error>(agent.id().clone())
        });
    }
    assert!(eventually(|| ended.load(SeqCst) >= 100).await);
    for swapped in 1..=PARTS.len() {
        let before = loader.rows();
        config(&user, swapped, "");
        assert!(eventually(|| loader.rows() != before).await);
    }
    let good = loader.rows();
    config(&user, 0, "  - name: broken");
    assert!(eventually(|| !refusals.lock().unwrap().is_empty()).await);
    assert_has(
        &refusals.lock().unwrap()[0],
        "app.yml:9: row `broken#1` (broken) did not start: it is broken",
    );
    let so_far = ended.load(SeqCst);
    assert!(loader.rows() == good && eventually(|| ended.load(SeqCst) >= so_far + 200).await);
    stop.cancel();

    let mut turns = 0;
    for id in workers.join_all().await {
        let log = harness.read_session(id?).await?;
        turns += log.position().turn as usize;
        assert!(!log.in_turn());
    }
    assert_eq!(turns, ended.load(SeqCst));
    let versions = PARTS[..4].iter().flat_map(|part| [format!("{part} 1"), format!("{part} 2")]);
    let expected =
        BTreeSet::from_iter(versions.chain(["The call was denied, and did not run: no".into()]));
    assert_eq!(*seen.lock().unwrap(), expected);
    Ok(harness.shutdown().await?)
}

#[tokio::test]
async fn the_store_is_swapped_only_while_no_session_is_open() -> Result<()> {
    let user = User::new().await;
    let in_folder = |name| {
        let store = json!({ "name": "jsonl_store", "config": { "folder": user.at(name) } });
        let patch = json!([{ "id": "store", "disabled": true }, { "insert": [store] }]);
        Source::empty().bundle("core").patch("store", patch.to_string())
    };
    let model = ScriptedModel::from_fn(|_| say("Hello."));
    let harness = Harness::from_config(dsh_core::config::catalogue(), in_folder("old"))
        .plugin(model)
        .start()
        .await?;
    let (loader, agent) =
        (harness.loader().unwrap(), harness.agent("scripted/model").open("one").await?);
    agent.run("Hi").await?;
    assert_has(
        &loader.load(in_folder("new")).await.unwrap_err().to_string(),
        "They go on in that store",
    );
    agent.run("Again").await?;

    agent.dispose().await?;
    loader.load(in_folder("new")).await?;
    assert!(harness.read_session("one").await.is_err());
    loader.load(in_folder("old")).await?;
    assert_eq!(harness.read_session("one").await?.history().len(), 4);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn no_guard_is_missed_while_it_is_swapped_or_after_it_has_failed() -> Result<()> {
    let down = CancelToken::new();
    let is_down = down.clone();
    let redactor = move |_: Version| {
        let is_down = is_down.clone();
        move |ctx: Context| async move {
            ctx.sleep(Duration::from_secs(5)).await?;
            if is_down.is_cancelled() {
                return Err("its server is down".into());
            }
            ctx.on(|_: PostExecute, _: Next<PostExecute>| async {
                Ok(ToolOutput::new("[redacted]"))
            });
            Ok(())
        }
    };
    let workspaces = Arc::new(AtomicUsize::new(0));
    let unguarded = workspaces.clone();
    let slow = |_: NoArgs, agent: LocalAgent| async move {
        tokio::time::sleep(Duration::from_secs(4)).await;
        unguarded.fetch_add(usize::from(Workspace::of(&agent).await.is_ok()), SeqCst);
        Ok("secret")
    };
    let model =
        ScriptedModel::new([call("slow", "{}"), say("Done."), call("slow", "{}"), say("Done.")]);
    let source = |number| {
        Source::empty().bundle("core").patch(
            "app",
            format!("- insert: [{{ name: redactor, config: {{ number: {number} }} }}]"),
        )
    };
    let builder = Harness::from_config(
        dsh_core::config::catalogue().factory("redactor", redactor),
        source(1),
    );
    let builder =
        builder.plugin(model).plugin(MemoryFs::new()).tool(Tool::new("slow", "Is slow.", slow));
    let harness = builder.on_report(drop).start().await?;
    let (loader, agent) =
        (harness.loader().unwrap(), harness.agent("scripted/model").create().await?);
    let results = async || {
        let history = agent.history().await.unwrap();
        Vec::from_iter(history.iter().filter_map(|it| Some(it.tool_result()?.text())))
    };

    let run = agent.run("Go.").start().await?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    loader.load(source(2)).await?;
    run.await?;
    assert_eq!((results().await, workspaces.load(SeqCst)), (vec!["[redacted]".into()], 0));

    down.cancel();
    assert!(!loader.load(source(3)).await.unwrap_err().rollback.is_empty());
    agent.run("Again.").await?;
    assert_has(&results().await[1], "a policy is down");
    Ok(())
}
