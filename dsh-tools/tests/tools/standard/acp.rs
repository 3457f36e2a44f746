//! With an agent on the protocol's official Python library.

use dsh_core::subagent::Subagent;
use dsh_core::testing::check_subagents;
use dsh_providers::AcpAgent;
use dsh_tools::{agent_tool, subagent_tools};

use super::*;

fn program(args: &[&str]) -> AcpAgent {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/acp_agent.py");
    AcpAgent::new(std::env::var("DSH_TEST_PYTHON").unwrap(), [&[script], args].concat())
        .env("INK", "blue")
}

struct Project(tempfile::TempDir);

impl Project {
    fn new() -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        std::fs::create_dir(project.0.path().join("work")).unwrap();
        project
    }

    fn builder(&self) -> HarnessBuilder {
        harness()
            .plugin(local_world(self.0.path().join("work")))
            .store(jsonl_store(self.0.path().join("sessions")))
    }

    async fn user(&self, args: &[&str]) -> Result<User> {
        let harness = self
            .builder()
            .plugin(subagent_tools)
            .plugin(program(args).plugin("other", "Another agent."))
            .start()
            .await?;
        Ok(User { agent: harness.agent(MODEL).open("one").await?, harness })
    }

    fn text(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join("work").join(name))
            .unwrap_or_default()
            .trim()
            .replace('\n', ", ")
    }
}

fn task(prompt: &str) -> Value {
    json!({ "prompt": prompt, "provider": "other" })
}

#[tokio::test]
#[ignore = "needs a sandbox, and the Python of DSH_TEST_PYTHON"]
async fn it_keeps_the_contract_and_goes_on_with_its_session_or_is_told_of_it() -> Result<()> {
    check_subagents(Project::new().builder(), program(&[])).await;
    for (args, calls, told) in [
        (&["load"][..], "new, prompt, load only, prompt", false),
        (&[], "new, prompt, new, prompt", true),
    ] {
        let project = Project::new();
        let user = project.user(args).await?;
        assert!(user.ok("subagent", task("One")).await.starts_with("Got: One"));
        user.harness.shutdown().await?;
        let user = project.user(args).await?;
        user.ok("send_message", json!({ "subagent_id": "agent-1", "message": "Two" })).await;
        let answer = user.ok("wait_agent", json!({ "subagent_id": "agent-1" })).await;
        assert_eq!(
            (answer.contains("User: One"), answer.contains("long ago"), &*project.text("calls")),
            (told, false, calls)
        );
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a sandbox, and the Python of DSH_TEST_PYTHON"]
async fn what_it_asks_is_put_to_the_parent_s_user_and_it_stays_in_the_sandbox() -> Result<()> {
    let project = Project::new();
    let user = project.user(&[]).await?;
    let (asked, refused) =
        user.asked("subagent", task("write a"), Answer::reject("ada", "no")).await;
    assert_eq!(
        (&*asked, &*refused.result.text(), &*project.text("a")),
        ("agent-1: Write a", "Got: no\n[agent-1 has finished]", "")
    );
    user.asked("subagent", task("write a"), Answer::approve("ada")).await;
    assert_eq!(project.text("a"), "blue");
    let (_, outside) = user.asked("subagent", task("write ../b"), Answer::approve("ada")).await;
    assert!(outside.error.is_some() && project.text("../b").is_empty());
    user.fails("subagent", task("die"), "out of tea").await;
    Ok(())
}

#[tokio::test]
#[ignore = "needs a sandbox, and the Python of DSH_TEST_PYTHON"]
async fn a_cancel_reaches_it_and_a_restart_sends_no_prompt_twice() -> Result<()> {
    let project = Project::new();
    let user = project.user(&["load"]).await?;
    let run = user.start("subagent", task("hang")).start().await?;
    eventually(|| project.text("calls") == "new, prompt").await;
    let unfinished = [
        user.agent.export().await?,
        user.harness.export_session(Subagent::all(&user.local())[0].id()).await?,
    ];
    user.agent.cancel().await?;
    run.await?;
    eventually(|| project.text("calls") == "new, prompt, cancel").await;

    let ask = user.start("subagent", task("write a")).await?.asks.remove(0);
    user.harness.shutdown().await?;
    let user = project.user(&["load"]).await?;
    assert_has(&user.agent.answer(&ask.id, Answer::approve("ada")).await?.text(), "was lost");

    // As a kill would have left them.
    let killed = Project::new();
    std::fs::create_dir(killed.0.path().join("sessions"))?;
    for log in unfinished {
        log.write_jsonl(killed.0.path().join(format!("sessions/{}.jsonl", log.header().id)))?;
    }
    assert_has(&killed.user(&["load"]).await?.agent.proceed().await?.text(), "was lost");
    assert_eq!(killed.text("calls"), "");
    Ok(())
}

#[tokio::test]
#[ignore = "needs a sandbox, and the Python of DSH_TEST_PYTHON"]
async fn it_is_stopped_while_it_waits_for_permission_and_when_the_sandbox_narrows() -> Result<()> {
    let project = Project::new();
    let user = project.user(&[]).await?;
    assert_eq!(user.start("subagent", task("write a")).await?.reason, EndReason::Waiting);
    user.agent.cancel().await?;
    eventually(|| project.text("calls") == "new, prompt, cancel").await;

    user.ok(
        "subagent",
        json!({ "prompt": "hang", "provider": "other", "run_in_background": true }),
    )
    .await;
    eventually(|| project.text("calls").ends_with("prompt")).await;
    let sandbox = user.local().context().get::<dsh_core::sandbox::Sandbox>().unwrap();
    sandbox.set_mode(&user.local(), Mode::ReadOnly).await?;
    eventually(|| user.told("subagents").concat().contains("agent-2 did not finish")).await;
    Ok(())
}

#[tokio::test]
async fn a_program_that_is_missing_or_speaks_no_acp_fails_its_call() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let missing = agent_tool("missing", "", AcpAgent::new("no-such-program", [""; 0]));
    let mute = agent_tool("mute", "", AcpAgent::new("sh", ["-c", "echo not JSON; echo usage >&2"]));
    let user = User::of(unconfined(folder.path()).tool(missing).tool(mute)).await?;
    user.fails("missing", json!({ "prompt": "Hi" }), "no-such-program").await;
    user.fails("mute", json!({ "prompt": "Hi" }), "usage").await;
    Ok(())
}

#[test]
fn it_unloads_without_a_trace() {
    let plugins =
        [AcpAgent::new("agent", [""; 0]).plugin("other", ""), subagent_tools.into_plugin()];
    unloads(plugins, harness(), &[line("subagent", task("Hi"))]);
}
