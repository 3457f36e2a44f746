//! The plugins of this crate pass `check_plugin`.

use std::time::Duration;

use dsh_core::agent::Agents;
use dsh_core::cordis::testing::check_plugin;
use dsh_core::prelude::*;
use dsh_providers::Provider;

use crate::says;
use crate::server::Server;

#[test]
fn the_default_providers_leave_nothing_behind() {
    check_plugin(dsh_providers::models()).dependencies(Harness::builder()).cases(64).run();
}

#[test]
fn a_provider_that_has_served_requests_leaves_no_task_behind() {
    // The server has an executor of its own, so that its tasks aren't counted.
    let serving = tokio::runtime::Runtime::new().unwrap();
    let server = serving.block_on(Server::start((0..1000).map(|_| says("Hi."))));
    let prompt = |ctx: Context| async move {
        let Some(agents) = ctx.get::<Agents>() else { return Ok(()) };
        if let Ok(agent) = agents.agent("test/model").create().await {
            agent.run("Go.").await.ok();
        }
        Ok(())
    };
    let check =
        check_plugin(Provider::compatible("test", &server.url)).dependencies(Harness::builder());
    check.action("prompt", prompt).on_tokio().patience(Duration::from_secs(20)).cases(24).run();
    assert!(!server.received().is_empty());
}

#[test]
fn the_credentials_file_leaves_nothing_behind() {
    let file = tempfile::NamedTempFile::new().unwrap();
    check_plugin(dsh_providers::credentials_file(file.path())).cases(32).run();
}
