//! Output that is too long for the history.

use dsh_core::prelude::*;
use dsh_core::session::{ErrorCode, Image, Log, LogEvent};
use dsh_core::testing::{Replay, ScriptedModel, assert_logged, assert_replays, call, say};
use dsh_core::tool::PostExecute;

use super::support::*;
use crate::support::{MODEL, assert_fails, count, start, tool_names};

fn long_text() -> String {
    (0..20_000).map(|line| format!("line {line} é🌍\n")).collect()
}

fn long() -> Tool {
    Tool::new("long", "", |_: NoArgs| async { Ok(long_text()) })
}

/// Calls `long`, and then does as each result's last line says.
fn diligent() -> ScriptedModel {
    ScriptedModel::from_fn(|request| {
        let Some(result) = request.history().last().and_then(|last| last.tool_result()) else {
            return call("long", "");
        };
        match result.text().rsplit_once("call read_output with ") {
            Some((_, arguments)) => call("read_output", arguments.trim_end_matches(".]")),
            None => say("read it all"),
        }
    })
}

#[tokio::test]
async fn a_model_that_follows_the_notices_reads_every_byte_once() -> Result<()> {
    let model = diligent();
    let harness = Harness::builder().plugin(model.clone()).tool(long()).start().await?;
    let agent = harness.agent(MODEL).allow_tools(["long"]).create().await?;
    assert_eq!(agent.run("go").await?.text(), "read it all");

    let answers = answers(&agent.log().await?);
    assert!(answers.iter().all(|(error, text)| error.is_none() && text.len() <= 50_000));
    let pages = answers.iter().filter_map(|(_, text)| Some(text.split_once("\n[")?.0));
    assert_eq!(pages.collect::<String>(), long_text());
    assert!(answers[0].1.contains("line 19999"));
    let requests = model.requests();
    assert_eq!(tool_names(&requests[0]), ["long"]);
    assert_eq!(tool_names(&requests[1]), ["long", "read_output"]);
    assert_logged(&harness, &model).await;
    Ok(())
}

#[tokio::test]
async fn spilled_output_leaves_memory_and_goes_with_a_fork_an_export_and_a_replay() -> Result<()> {
    let (folder, harness) = (tempfile::tempdir()?, start(&diligent()).await?);
    let (file, new) = (folder.path().join("a.jsonl"), || harness.agent(MODEL).tool(long()));
    let agent = new().open("a").await?;
    agent.run("go").await?;
    let log = agent.log().await?;
    let attachment = log.records().find(|it| it.event.kind() == "attachment").ok_or("none")?;
    assert!(matches!(&attachment.event, LogEvent::Attachment(it) if it.content.is_none()));
    assert_fails(log.write_jsonl(&file), "get the log with `export`");

    let fork = new().fork_at("a", attachment.seq + 1).open("fork").await?;
    agent.dispose().await?;
    harness.delete_session("a").await?;
    assert_eq!(fork.proceed().await?.text(), "read it all");
    assert_eq!(answers(&fork.log().await?), answers(&log));

    harness.export_session("fork").await?.write_jsonl(&file)?;
    let other = start(&diligent()).await?;
    other.import_session(&Log::read_jsonl(&file)?, None).await?;
    assert_eq!(
        other.export_session("fork").await?.get(attachment.seq),
        fork.export().await?.get(attachment.seq)
    );
    assert_replays(Replay::new(&file).logged_tools(), &new().create().await?).await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn output_spills_once_and_only_as_the_policies_leave_it() -> Result<()> {
    for redacts in [false, true] {
        let tools = [Trace::new().tool("slow").parallel(), long().parallel()];
        let rig = Rig::new(naps([("slow", 10)]).call("long", ""), |it| it.tools(tools)).await;
        if redacts {
            rig.context().on(|event: PostExecute, _: Next<PostExecute>| async move {
                Ok(ToolOutput::new(event.output.text().replace("line", "****")))
            });
        }
        rig.run().await;
        let log = rig.agent.export().await?;
        let stored = json!(log.records().collect::<Vec<_>>()).to_string();
        assert_eq!((count(&log, "attachment"), stored.contains("line 9000")), (1, !redacts));
    }
    Ok(())
}

#[tokio::test]
async fn the_reader_refuses_other_calls_and_takes_any_offset() -> Result<()> {
    let read = |arguments| call("read_output", arguments);
    let script = [
        call("long", ""),
        read(json!({ "call": "other" })),
        read(json!({ "call": "dsh000000", "offset": 8, "limit": 0 })),
        read(json!({ "call": "dsh000000", "offset": u64::MAX, "limit": u64::MAX })),
        say("done"),
    ];
    let harness = start(&ScriptedModel::new(script)).await?;
    let agent = harness.agent(MODEL).tool(long()).create().await?;
    agent.run("go").await?;
    let answers = answers(&agent.log().await?);
    assert_eq!(answers[1], error(ErrorCode::InvalidArgs, "No output was kept for that call."));
    assert!(answers[2].1.starts_with("é\n["), "{}", answers[2].1);
    let end = format!("\n[That is the end of the {} bytes that were kept.]", long_text().len());
    assert_eq!(answers[3], ok(&end));
    Ok(())
}

#[tokio::test]
async fn a_long_output_keeps_its_ends_and_images_and_the_model_never_sees_meta() {
    let image = || Image::from_bytes("image/png", b"png");
    let long = move |_: NoArgs| async move {
        Ok(ToolOutput::new("é".repeat(50)).and(image()).and("🌍".repeat(25)).meta(json!("hidden")))
    };
    let tool = Tool::new("long", "", long).max_output(113);
    let rig = Rig::new(call("long", ""), |agent| agent.tool(tool)).await;
    rig.run().await;
    let request = &rig.model.requests()[1];
    let content = &request.history().last().unwrap().tool_result().unwrap().content;
    let way = r#"[To read on, call read_output with {"call":"dsh000000","offset":14}.]"#;
    assert_eq!(
        *content,
        [format!("ééééééé\n[182 bytes left out]\n🌍\n{way}").into(), image().into()]
    );
    assert!(!json!(request).to_string().contains("hidden"));
}

#[tokio::test]
async fn a_bounded_output_fits_its_limit_wherever_the_cut_falls() {
    let whole: &str = "aé€🌍".repeat(14).leak();
    for limit in 93..=whole.len() {
        let answers = run_tool(constant("t", whole).max_output(limit), call("t", "")).await;
        let text = &answers[0].1;
        assert!(text.len() <= limit, "{limit}: {text}");
        assert_eq!(text == whole, limit == whole.len());
    }
}
