//! Every world passes the same suites. Those that need the OS's sandbox or another program are ignored.

mod e2b;
mod lifetimes;
mod ssh;

use std::path::Path;

use dsh_core::prelude::*;
use dsh_core::testing::{check_confinement, check_fs, check_world};
use dsh_core::world::{Finished, Processes, Shell};
use dsh_providers::{CommandWorld, MemoryFs, command_world, local_world};

pub async fn start<M>(world: impl IntoPlugin<M>) -> Result<Harness> {
    Ok(Harness::builder().plugin(world).start().await?)
}

pub async fn run(harness: &Harness, script: &str) -> Result<Finished> {
    let ctx = harness.context();
    let command = ctx.get::<dyn Shell>().ok_or("no shell")?.script(script);
    Ok(ctx.get::<dyn Processes>().ok_or("no processes")?.spawn(command).await?.finish(b"").await?)
}

/// Like `docker exec -i`, it has a secret of its own, and unlike that it greets.
pub fn stand_in(workspace: &Path) -> CommandWorld {
    command_world(["sh", "-c", "printf 'Welcome!'; API_TOKEN=secret exec \"$@\"", "sh"], workspace)
}

#[tokio::test]
async fn files_in_memory_conform() {
    check_fs(&MemoryFs::new()).await;
}

#[tokio::test]
async fn this_machine_conforms() -> Result<()> {
    let folder = tempfile::tempdir()?;
    check_world(start(local_world(folder.path())).await?.context()).await;
    Ok(())
}

#[tokio::test]
#[ignore = "needs Linux with user namespaces, and bubblewrap"]
async fn both_local_sandboxes_conform() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for world in [local_world(folder.path()), local_world(folder.path()).bubblewrap()] {
        check_confinement(start(world).await?.context()).await;
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs Linux with user namespaces, bubblewrap and `script`"]
async fn a_machine_behind_a_command_conforms() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let harness = start(stand_in(folder.path())).await?;
    check_world(harness.context()).await;
    check_confinement(harness.context()).await;
    Ok(())
}

#[tokio::test]
#[ignore = "needs BusyBox and `script`"]
async fn a_machine_with_only_busybox_conforms_and_says_that_it_has_no_sandbox() -> Result<()> {
    let (folder, programs) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let install = "busybox --install -s . && ln -sf \"$(command -v script)\" .";
    assert_eq!(run(&start(local_world(programs.path())).await?, install).await?.code, 0);
    let path = format!("PATH={}", programs.path().display());
    let harness = start(command_world(["env", "-i", &path], folder.path())).await?;
    check_world(harness.context()).await;
    let processes = harness.context().get::<dyn Processes>().ok_or("no processes")?;
    assert!(processes.can_confine().await.unwrap_err().contains("bwrap: there is no such program"));
    Ok(harness.shutdown().await?)
}

#[tokio::test]
async fn a_world_that_cannot_start_says_why() {
    let missing = start(local_world("/no/such/folder")).await.unwrap_err().to_string();
    assert!(missing.contains("the workspace /no/such/folder is not a folder"), "{missing}");
    let refusing = command_world(["sh", "-c", "echo 'No such container' >&2; exit 1"], "/");
    assert!(start(refusing).await.unwrap_err().to_string().contains("No such container"));
    let absent = start(command_world(["no-such-docker"], "/")).await.unwrap_err().to_string();
    assert!(absent.contains("\"no-such-docker\" can't be run"), "{absent}");
}

#[tokio::test]
#[ignore = "needs Linux with user namespaces, and bubblewrap"]
async fn a_connection_that_fails_once_does_not_cost_the_sandbox() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let down = folder.path().join("down");
    let flaky = ["sh", "-c", "[ ! -e \"$0\" ] || exit 255; exec \"$@\"", &down.to_string_lossy()];
    let harness = start(command_world(flaky, folder.path())).await?;
    let processes = harness.context().get::<dyn Processes>().ok_or("no processes")?;
    std::fs::write(&down, "")?;
    assert_eq!(processes.can_confine().await, Ok(()));
    assert!(run(&harness, "true").await.is_err());
    std::fs::remove_file(&down)?;
    check_confinement(harness.context()).await;
    Ok(())
}
