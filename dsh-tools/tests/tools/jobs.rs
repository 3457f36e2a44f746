use dsh_core::jobs::Jobs;
use dsh_core::testing::{ScriptedModel, call, say};

use crate::support::*;

async fn background(user: &User, command: &str) -> String {
    id_in(
        &user
            .ok(
                "bash",
                json!({ "command": command, "description": "test", "run_in_background": true }),
            )
            .await,
    )
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_job_gives_its_new_output_and_ends_when_it_is_killed_or_its_agent_goes() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let user = User::of(unconfined(folder.path()).plugin(dsh_tools::coding_tools)).await?;
    let [killed, left] = ["a", "b"].map(|name| Daemon::in_folder(folder.path(), name));
    let id = background(&user, &format!("echo up; {}; sleep 600", killed.script())).await;
    background(&user, &format!("{}; sleep 600", left.script())).await;
    eventually(|| killed.is_running() && left.is_running()).await;

    let output = json!({ "job_id": id, "wait": true, "timeout_ms": 100 });
    assert_eq!(user.ok("job_output", output.clone()).await, format!("up\n[{id} running]"));
    user.neighbour().await?.fails("job_output", output, "no such job").await;
    assert_eq!(
        user.ok("job_kill", json!({ "job_id": id })).await,
        format!("[{id} ended: stopped]")
    );
    assert_eq!((killed.is_running(), left.is_running()), (false, true));
    assert!(
        user.ok("job_list", json!({}))
            .await
            .starts_with(&format!("{id} (test) ended: stopped\njob-"))
    );
    user.agent.dispose().await?;
    assert!(!left.is_running());
    Ok(())
}

#[tokio::test]
async fn an_agent_hears_of_a_job_that_ends_while_it_is_idle() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let user = User::of(unconfined(folder.path()).plugin(dsh_tools::coding_tools)).await?;
    let id = background(&user, "until [ -e go ]; do sleep 0.01; done; echo last; exit 4").await;
    std::fs::write(folder.path().join("go"), "")?;
    let (session, notice) =
        (user.agent.local().unwrap(), format!("The job {id} (test) has ended: exit code 4"));
    eventually(|| session.session().history().iter().any(|message| message.text() == notice)).await;
    assert_eq!(
        user.ok("job_output", json!({ "job_id": id })).await,
        format!("last\n[{id} ended: exit code 4]")
    );
    Ok(())
}

/// Starts a job that takes this many seconds, or that ignores a request to stop.
#[tool]
async fn nap(seconds: u64, agent: LocalAgent, jobs: Inject<Jobs>) -> Result<String> {
    jobs.start(agent.context(), &agent, "nap", move |_| async move {
        tokio::time::sleep(std::time::Duration::from_secs(seconds)).await;
        Ok("rested".into())
    })
}

#[tokio::test(start_paused = true)]
async fn jobs_wake_an_agent_only_three_times_in_a_row() -> Result<()> {
    let model =
        ScriptedModel::from_fn(|request| match request.history().last().unwrap().tool_result() {
            Some(_) => say("It runs."),
            None => call("nap", json!({ "seconds": 1 })),
        });
    let user = User::of(Harness::builder().plugin(model.clone()).tool(nap)).await?;
    for round in 1..=2 {
        user.agent.run("Go.").await?;
        tokio::time::sleep(std::time::Duration::from_secs(60)).await;
        assert_eq!((model.requests().len(), user.agent.inbox().await?.len()), (round * 2 * 4, 1));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn ten_jobs_run_at_once_and_one_that_will_not_stop_is_dropped() -> Result<()> {
    let user = User::of(builder().tool(nap).plugin(dsh_tools::job_tools)).await?;
    let (long, mut id) = (json!({ "seconds": 1_000_000 }), String::new());
    for _ in 0..10 {
        id = user.ok("nap", long.clone()).await;
    }
    user.fails("nap", long.clone(), "10 jobs are running already").await;
    assert_has(&user.ok("job_kill", json!({ "job_id": id })).await, "ended: stopped");
    user.ok("nap", long).await;
    Ok(())
}
