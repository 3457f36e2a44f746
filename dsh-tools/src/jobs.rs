use std::time::Duration;

use dsh_core::jobs::{Job, Jobs};
use dsh_core::prelude::*;
use dsh_core::tool::Tools;

use crate::register;

/// Plugin: the tools `job_output`, `job_kill` and `job_list`, for an agent's [jobs](dsh_core::jobs).
pub async fn job_tools(ctx: Context, tools: Inject<Tools>) -> Result<()> {
    register(&ctx, &tools, [job_output().max_output(64_000), job_kill(), job_list()])
}

fn status(job: &Job) -> String {
    job.ending().map_or("running".into(), |ending| format!("ended: {ending}"))
}

fn news(job: &Job) -> String {
    // In this order, a job that is said to have ended has no more output.
    let (status, output) = (status(job), job.read());
    format!(
        "{output}{}[{} {status}]",
        if output.is_empty() || output.ends_with('\n') { "" } else { "\n" },
        job.id()
    )
}

/// Returns what a background job has printed since you last asked, and whether it still runs.
#[tool(read_only)]
async fn job_output(
    job_id: String,
    /// First wait for the job to end. If it doesn't in time, it goes on.
    wait: Option<bool>,
    /// How long to wait. The default is 30000, and the most 600000.
    timeout_ms: Option<u64>,
    agent: LocalAgent,
    jobs: Inject<Jobs>,
) -> Result<String> {
    let job = jobs.get(&agent, &job_id)?;
    if wait == Some(true) {
        let limit = Duration::from_millis(timeout_ms.unwrap_or(30_000).min(600_000));
        agent.context().runtime().timeout(limit, job.wait()).await;
    }
    Ok(news(&job))
}

/// Stops a background job, with all that it started.
#[tool(idempotent)]
async fn job_kill(
    job_id: String,
    /// Why, for the user.
    reason: Option<String>,
    agent: LocalAgent,
    jobs: Inject<Jobs>,
) -> Result<String> {
    let _for_the_user = reason;
    let job = jobs.get(&agent, &job_id)?;
    job.stop().await;
    Ok(news(&job))
}

/// Lists your background jobs.
#[tool(read_only)]
async fn job_list(agent: LocalAgent, jobs: Inject<Jobs>) -> String {
    let lines = String::from_iter(
        jobs.list(&agent)
            .iter()
            .map(|job| format!("{} ({}) {}\n", job.id(), job.label(), status(job))),
    );
    if lines.is_empty() { "There are no jobs.".into() } else { lines }
}
