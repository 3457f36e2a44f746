use std::io::ErrorKind::NotFound;

use cordis::Result;
use futures_util::future::join;
use futures_util::{AsyncReadExt, AsyncWriteExt};

use super::{World, kind_of, same};
use crate::sandbox::Confinement;
use crate::world::{Command, Output, Process, Signal, Streams};

/// Starts a daemon that writes to `beat`: orphaned, with no environment, and in its own session where it can.
const DAEMON: &str =
    "(env -i $(command -v setsid) /bin/sh -c 'while :; do echo >> beat; /bin/sleep 0.02; done' &)
until [ -s beat ]; do sleep 0.01; done";

async fn read_until(output: &mut Output, text: &str) -> Result<String> {
    let (mut seen, mut byte) = (Vec::new(), [0]);
    while !seen.ends_with(text.as_bytes()) {
        if output.read(&mut byte).await? == 0 {
            return Err(
                format!("the output {:?} has no {text:?}", String::from_utf8_lossy(&seen)).into()
            );
        }
        seen.extend(byte);
    }
    Ok(String::from_utf8_lossy(&seen).into())
}

pub(super) async fn words_reach_a_program_as_they_are(it: &World<'_>) -> Result<()> {
    let odd = " it's \"$(x)\" `y` \\n %s * \u{1f980}\n";
    let script = r#"printf '[%s]' "$@" "$ODD" "$PWD""#;
    let command =
        Command::new("sh").args(["-c", script, "sh", odd, ""]).env("ODD", odd).cwd(&it.folder);
    same(it.finish(command).await?.stdout, format!("[{odd}][][{odd}][{}]", it.folder.display()))
}

pub(super) async fn streams_carry_any_bytes(it: &World<'_>) -> Result<()> {
    let Process { mut stdin, mut stdout, tree, .. } =
        it.processes.spawn(Command::new("cat")).await?;
    let (sent, mut received) = (Vec::from_iter((0..=255).cycle().take(1_000_000)), Vec::new());
    let send = async { stdin.write_all(&sent).await.map(|()| drop(stdin)) };
    let (wrote, read) = join(send, stdout.read_to_end(&mut received)).await;
    same((wrote.and(read)?, received == sent, tree.wait().await?), (sent.len(), true, 0))?;

    let mixed = it.script("echo 1; echo 2 >&2; echo 3; exit 255");
    for (streams, stdout, stderr) in
        [(Streams::Separate, "1\n3\n", "2\n"), (Streams::Merged, "1\n2\n3\n", "")]
    {
        let finished = it.finish(mixed.clone().streams(streams)).await?;
        same((finished.code, &*finished.stdout, &*finished.stderr), (255, stdout, stderr))?;
    }
    same(it.finish(it.script("kill -9 $$")).await?.code, 128 + 9)
}

pub(super) async fn what_is_missing_is_not_found(it: &World<'_>) -> Result<()> {
    same(kind_of(it.processes.spawn(Command::new("no-such-program")).await), Some(NotFound))?;
    same(kind_of(it.processes.spawn(Command::new("true").cwd(it.at("gone"))).await), Some(NotFound))
}

async fn is_still(it: &World<'_>) -> Result<()> {
    same(it.run("rm beat; sleep 0.2; ls").await?.contains("beat"), false)
}

pub(super) async fn a_tree_ends_with_its_process(it: &World<'_>) -> Result<()> {
    tree_ends(it, None).await
}

pub(super) async fn tree_ends(it: &World<'_>, confinement: Option<Confinement>) -> Result<()> {
    let start = |then: &str| {
        it.processes.spawn(it.script(&format!("{DAEMON}\n{then}")).confined(confinement.clone()))
    };
    same(start("exit 3").await?.finish(b"").await?.code, 3)?;
    is_still(it).await?;

    let mut process = start("echo up; sleep 600").await?;
    read_until(&mut process.stdout, "up").await?;
    let ended = process.tree.wait();
    drop(process);
    ended.await?;
    is_still(it).await
}

pub(super) async fn stop_asks_and_then_kills(it: &World<'_>) -> Result<()> {
    let tidy = "(trap 'trap \"\" TERM; sleep 0.2; echo done > tidied; exit' TERM; echo up; while :; do sleep 0.05; done); :";
    for script in [tidy, "trap '' TERM; echo up; sleep 600"] {
        let mut process = it.processes.spawn(it.script(script)).await?;
        read_until(&mut process.stdout, "up").await?;
        let finished = process.finish_or_stop(b"", async {}).await?;
        same((finished.stopped, finished.code > 128), (true, true))?;
    }
    same(it.text("tidied").await?, "done\n")
}

pub(super) async fn a_terminal_is_real(it: &World<'_>) -> Result<()> {
    terminal_works(it, None).await
}

pub(super) async fn terminal_works(it: &World<'_>, confinement: Option<Confinement>) -> Result<()> {
    let shell = it
        .shell
        .session()
        .streams(Streams::Terminal { rows: 30, columns: 100 })
        .confined(confinement);
    let Process { mut stdin, mut stdout, tree, .. } =
        it.processes.spawn(shell.cwd(&it.folder)).await?;
    let mut exchange = async |typed: &str, shown: &str| {
        stdin.write_all(typed.as_bytes()).await?;
        read_until(&mut stdout, shown).await
    };
    exchange("PS1=ready$((1+1)); test -t 0 && stty size < /dev/tty\n", "30 100").await?;
    for by_key in [true, false] {
        exchange("sh -c 'echo asleep$((1+1)); exec sleep 600'\n", "asleep2").await?;
        if !by_key {
            tree.signal(Signal::Interrupt).await?;
        }
        exchange(if by_key { "\x03" } else { "" }, "ready2").await?;
        exchange("echo code $?\n", "code 130").await?;
    }
    exchange(&format!("{}; echo up$((1+1))\n", DAEMON.replace('\n', "; ")), "up2").await?;
    join(Process::drain(stdout, |_| {}), tree.wait_or_stop(async {})).await.1?;
    is_still(it).await
}
