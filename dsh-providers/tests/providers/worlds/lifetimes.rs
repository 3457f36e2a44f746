//! What a world leaves behind, and what it passes on.

use std::path::{Path, PathBuf};
use std::time::Duration;

use dsh_core::world::{Command, Fs, Process, Processes};
use futures_util::AsyncReadExt;

use super::*;

/// A process that ignores requests to end, its number, and the world's temp folder.
async fn stubborn(ctx: &Context) -> Result<(Process, String, PathBuf)> {
    let script = "trap '' TERM HUP; setsid sh -c 'printf %-10s $$; exec sleep 600' & wait";
    let processes = ctx.get::<dyn Processes>().ok_or("no processes")?;
    let (mut process, mut pid) =
        (processes.spawn(Command::new("sh").args(["-c", script])).await?, [0; 10]);
    process.stdout.read_exact(&mut pid).await?;
    let fs = ctx.get::<dyn Fs>().ok_or("no files")?;
    fs.create_folder(&fs.places().temp.join("left")).await?;
    Ok((process, str::from_utf8(&pid)?.trim().into(), fs.places().temp.clone()))
}

pub fn is_running(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
}

pub async fn eventually(test: impl Fn() -> bool) {
    let poll = async {
        while !test() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    assert!(
        tokio::time::timeout(Duration::from_secs(60), poll).await.is_ok(),
        "it never came to pass"
    );
}

pub async fn assert_unload_leaves_nothing(harness: Harness) -> Result<()> {
    let (process, pid, temp) = stubborn(harness.context()).await?;
    assert!(is_running(&pid));
    harness.shutdown().await?;
    assert_eq!((is_running(&pid), temp.exists()), (false, false));
    assert!(!matches!(process.tree.wait().await, Ok(0)));
    Ok(())
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn an_unload_leaves_no_process_and_no_temp_file() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (local, remote) =
        (start(local_world(folder.path())).await?, start(stand_in(folder.path())).await?);
    tokio::try_join!(assert_unload_leaves_nothing(local), assert_unload_leaves_nothing(remote))
        .map(drop)
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn neither_does_a_harness_that_is_killed() -> Result<()> {
    if let Some(report) = std::env::var_os("DSH_TEST_REPORT") {
        let harness = start(local_world("/")).await?;
        let (_process, pid, temp) = stubborn(harness.context()).await?;
        std::fs::write(report, format!("{pid} {}\n", temp.display()))?;
        std::future::pending::<()>().await;
    }
    let report = tempfile::NamedTempFile::new()?;
    let mut child = tokio::process::Command::new(std::env::current_exe()?);
    child.arg("neither_does_a_harness_that_is_killed").env("DSH_TEST_REPORT", report.path());
    let mut child = child.stdout(std::process::Stdio::null()).kill_on_drop(true).spawn()?;
    let read = || std::fs::read_to_string(&report).unwrap_or_default();
    eventually(|| read().ends_with('\n')).await;
    let report = read();
    let (pid, temp) = report.trim().split_once(' ').ok_or("no report")?;
    assert!(is_running(pid));
    child.kill().await?;
    eventually(|| !is_running(pid) && !Path::new(temp).exists()).await;
    Ok(())
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_command_gets_only_the_variables_that_are_passed() -> Result<()> {
    let (folder, show) =
        (tempfile::tempdir()?, "echo \"${PATH:+path} $CARGO_PKG_NAME $API_TOKEN\"");
    let shown = async |harness: Harness| Ok::<_, Error>(run(&harness, show).await?.stdout);
    assert_eq!(shown(start(local_world(folder.path())).await?).await?, "path  \n");
    assert_eq!(shown(start(stand_in(folder.path())).await?).await?, "path  \n");
    let local = local_world(folder.path()).pass_env(["CARGO_PKG_NAME"]);
    assert_eq!(shown(start(local).await?).await?, "path dsh-providers \n");
    assert_eq!(
        shown(start(stand_in(folder.path()).pass_env(["API_TOKEN"])).await?).await?,
        "path  secret\n"
    );
    Ok(())
}
