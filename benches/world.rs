//! What the tools cost, called as a model calls them, beside `rg` and `bwrap`, which must be in `PATH`. It prints one
//! JSON line for each figure. `DSH_BENCH_TREE` names a tree to search in the place of the generated one.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use dsh_core::prelude::*;
use dsh_core::serde_json::Value;
use dsh_core::testing::{ScriptedModel, call, say};

const FILES: usize = 50_000;

/// 5,050 folders, with files of 1 to 8 KB. One in a hundred has a rare word, and one in ten is Markdown.
fn generate(root: &Path) -> Result<()> {
    std::fs::create_dir(root.join(".git"))?;
    std::fs::write(root.join(".gitignore"), "*.log\n/target\n")?;
    for number in 0..FILES {
        let folder = root.join(format!("package{}/module{}", number % 50, number / 50 % 100));
        let mut text = String::from_iter((0..20 + number * 7 % 140).map(|line| {
            format!("    let value_{line} = compute({number}, \"some plain text\");\n")
        }));
        text += if number % 100 == 7 { "fn rare_needle() {}\n" } else { "" };
        std::fs::create_dir_all(&folder)?;
        std::fs::write(
            folder.join(format!("file{number}.{}", if number % 10 == 3 { "md" } else { "rs" })),
            text,
        )?;
    }
    Ok(())
}

async fn agent_in<M>(world: impl IntoPlugin<M>) -> Result<Agent> {
    let model = ScriptedModel::from_fn(|request| {
        let prompt = request.history().last().map(|last| last.text()).unwrap_or_default();
        prompt.split_once(' ').map_or(say("Done."), |(tool, arguments)| call(tool, arguments))
    });
    let harness = Harness::builder().plugin(model).plugin(world).plugin(dsh_tools::search_tools);
    let harness =
        harness.plugin(dsh_tools::shell_tool).plugin(dsh_tools::file_tools).start().await?;
    Ok(harness.agent("scripted/model").create().await?)
}

/// The milliseconds of a whole turn with this call.
async fn time_call(agent: &Agent, tool: &str, arguments: &Value) -> Result<f64> {
    let (start, mut run) = (Instant::now(), agent.run(format!("{tool} {arguments}")));
    while let Some(event) = run.next().await {
        match event {
            RunEvent::ToolResult { result, .. }
                if result.is_error || result.text().contains("[exit code") =>
            {
                return Err(result.text().into());
            }
            RunEvent::Asked { ask } => return Err(ask.text.into()),
            _ => {}
        }
    }
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

fn time_peer(folder: &Path, words: &str) -> Result<f64> {
    let (words, start) = (Vec::from_iter(words.split(' ')), Instant::now());
    let output = Command::new(words[0])
        .args(&words[1..])
        .current_dir(folder)
        .stdin(Stdio::null())
        .output()?;
    if !output.stderr.is_empty() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// The medians of interleaved rounds.
async fn compare(
    name: &str,
    (agent, folder): (&Agent, &Path),
    (tool, arguments): (&str, Value),
    peer: &str,
) -> Result<()> {
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..if tool == "bash" { 101 } else { 15 } {
        ours.push(time_call(agent, tool, &arguments).await?);
        theirs.push(time_peer(folder, peer)?);
    }
    let (ours, theirs) = (median(ours), median(theirs));
    println!(
        r#"{{"workload":"{name}","ms":{ours:.1},"peer_ms":{theirs:.1},"ratio":{:.2}}}"#,
        ours / theirs
    );
    Ok(())
}

fn peak_mebibytes() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
    Ok(peak.ok_or("the peak is not known")?.parse::<f64>()? / 1024.0)
}

#[tokio::main]
async fn main() -> Result<()> {
    let (small, generated) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let agent = agent_in(dsh_providers::local_world(small.path())).await?;
    let bwrap = "bwrap --unshare-all --ro-bind / / --dev /dev --proc /proc --bind . /mnt true";
    let run_true = || ("bash", json!({ "command": "true" }));
    compare("true", (&agent, small.path()), run_true(), bwrap).await?;
    for bytes in [10_000_000, 1_000_000_000] {
        let ms = time_call(&agent, "bash", &json!({ "command": format!("yes | head -c {bytes}") }))
            .await?;
        println!(
            r#"{{"workload":"print {bytes} bytes","ms":{ms:.0},"peak_mib":{:.1}}}"#,
            peak_mebibytes()?
        );
    }

    let tree = match std::env::var_os("DSH_BENCH_TREE") {
        Some(tree) => tree.into(),
        None => generate(generated.path()).map(|()| generated.path().to_owned())?,
    };
    let agent = agent_in(dsh_providers::local_world(&tree)).await?;
    for pattern in ["rare_needle", r"(?i)\w+_needle\(", "value_15\\b"] {
        let name = format!("grep {}", pattern.replace('\\', "\\\\"));
        compare(
            &name,
            (&agent, &tree),
            ("grep", json!({ "pattern": pattern })),
            &format!("rg --hidden -n {pattern}"),
        )
        .await?;
    }
    for (glob, order) in [("*.md", ""), ("*", ""), ("*", " --sortr modified")] {
        let peer = format!("rg --hidden --files -g {glob}{order}");
        compare(
            &format!("glob {glob}{order}"),
            (&agent, &tree),
            ("glob", json!({ "pattern": glob })),
            &peer,
        )
        .await?;
    }
    compare("true in the tree", (&agent, &tree), run_true(), bwrap).await?;
    let remote = agent_in(dsh_providers::command_world(["env"], &tree)).await?;
    let ms = time_call(&remote, "grep", &json!({ "pattern": "rare_needle" })).await?;
    println!(r#"{{"workload":"grep rare_needle, behind a command","ms":{ms:.0}}}"#);
    Ok(())
}
