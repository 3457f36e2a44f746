//! What the model sees of code mode, and what programs can do.

use dsh_core::session::{Block, Image};
use futures_util::StreamExt;

use crate::support::*;

#[tokio::test]
async fn the_model_gets_one_tool_and_declarations_of_the_rest() -> Result<()> {
    let user = User::coding().await?;
    user.says("Hi").await;
    let (system, tools) = user.header();
    assert_eq!(tools, ["run_code"]);
    let pay = "  /** Does `pay`. */\n  pay(args: {\n    /** What to note. */\n    note: string;\n    /** How long to take. */\n    ms?: number;\n  }): Promise<any>;";
    assert_has(system, &["declare const tools: {", pay]);
    assert_has(user.calls("pay", json!({ "note": "a" })).await, &["There is no tool \"pay\""]);

    let both = User::new(|it| it.plugin(CodeMode::new().both())).await?;
    both.says("Hi").await;
    assert_eq!(both.header().1, ["launch", "look", "pay", "run_code"]);
    Ok(())
}

#[tokio::test]
async fn calls_are_logged_under_their_parent_and_only_the_output_reaches_the_model() -> Result<()> {
    let user = User::coding().await?;
    let code = "const { note } = await tools.look({ note: 'private' });\nconsole.log('length', note.length);\nawait tools.pay({ note: 'b' });\nreturn { ok: true };";
    let events = user.agent.run(program(code)).collect::<Vec<_>>().await;
    let Some(RunEvent::Finished(outcome)) = events.last() else { panic!("{events:?}") };
    assert_eq!(outcome.text(), "length 7\n{\"ok\":true}");
    let outer = events
        .iter()
        .find_map(|it| if let RunEvent::ToolCall(it) = it { Some(&it.id) } else { None })
        .unwrap();
    let inner = events.iter().filter_map(|event| match event {
        RunEvent::InnerCall(it) => {
            Some(format!("{} of {}: {}", it.dispatch.call.id, it.parent, it.dispatch.call.name))
        }
        RunEvent::InnerResult(it) => Some(Block::join_text(&it.outcome.content)),
        _ => None,
    });
    let expected = [
        &format!("{outer}.0 of {outer}: look"),
        r#"{"note":"private"}"#,
        &format!("{outer}.1 of {outer}: pay"),
        r#"{"note":"b"}"#,
    ];
    assert_eq!(Vec::from_iter(inner), expected);
    assert_eq!(
        user.agent.history().await?.iter().filter(|it| it.tool_result().is_some()).count(),
        1
    );
    for event in &events {
        assert_eq!(&serde_json::from_value::<RunEvent>(json!(event))?, event);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn parallel_calls_overlap_ten_at_a_time_and_others_run_alone() -> Result<()> {
    let user = User::coding().await?;
    for (calls, seconds) in
        [("Array(25).fill('look')", 3), ("['look', 'look', 'pay', 'pay', 'look']", 4)]
    {
        let start = tokio::time::Instant::now();
        user.runs(&format!(
            "await Promise.all({calls}.map((name) => tools[name]({{ note: name, ms: 1000 }})))"
        ))
        .await;
        assert_eq!(start.elapsed().as_secs(), seconds);
    }
    Ok(())
}

#[tokio::test]
async fn a_failure_has_the_line_the_output_so_far_and_what_was_done() -> Result<()> {
    let user = User::coding().await?;
    let said = user.runs("await tools.pay({ note: 'a' });\nconsole.log('paid');\n\nawait tools.pay({ nose: 'b' });").await;
    assert_has(
        said,
        &[
            "paid\n",
            "nose",
            "\n  at line 4: await tools.pay({ nose: 'b' });\nIts calls:\n- pay {\"note\":\"a\"} succeeded\n- pay {\"nose\":\"b\"} failed with \"INVALID_ARGS\"",
        ],
    );
    assert_has(
        user.runs("await tools.pya({})").await,
        &[r#"There is no tool "pya". The tools are: ["launch", "look", "pay""#],
    );
    assert_eq!(user.runs("return tools.pay('a').catch((it) => it.code)").await, "INVALID_ARGS");
    assert_eq!(
        user.runs("return tools.run_code({ code: '' }).catch((it) => it.code)").await,
        "UNKNOWN_TOOL"
    );
    assert_has(user.runs("await new Promise(() => {})").await, &["nothing will settle"]);
    assert_eq!(user.runs("").await, "[It printed and returned nothing.]");
    Ok(())
}

#[tokio::test]
async fn calls_that_are_not_awaited_still_run_and_timers_hold_nothing_up() -> Result<()> {
    let user = User::coding().await?;
    let code = "['a', 'b'].forEach(async (note) => { await tools.look({ note }); await tools.pay({ note }); });\ntools.pay({});\nsetTimeout(() => {}, 1e9);\nreturn 'ok';";
    assert_has(
        user.runs(code).await,
        &["Not awaited or caught: ", "timers had rung", "at line 2", "\nok"],
    );
    assert_eq!(user.ran.all(), ["a", "b", "a", "b"]);
    Ok(())
}

#[tokio::test]
async fn limits_and_cancel_stop_a_program() -> Result<()> {
    let mode = CodeMode::new().limits(|it| it.calls = 5).timeout(Duration::from_millis(300));
    let user = User::new(|it| it.plugin(mode)).await?;
    assert_has(
        user.runs("for (;;) await tools.look({ note: '' })").await,
        &["made more than 5 calls", "5 ran, and can be repeated"],
    );
    assert_has(
        user.runs("console.log('began'); await tools.look({ note: '' }); for (;;);").await,
        &["timed out after 300ms", "began"],
    );

    let user = User::coding().await?;
    let code = "tools.pay({ note: 'slow', ms: 1e9 }); tools.pay({ note: 'never' }); await new Promise((it) => setTimeout(it, 1)); for (;;);";
    let run = user.agent.run(program(code)).start().await?;
    eventually(|| user.events().iter().filter(|it| matches!(it, LogEvent::Memo(_))).count() == 2)
        .await;
    user.agent.cancel().await?;
    assert!(matches!(run.await?.reason, EndReason::Cancelled { .. }));
    assert_eq!(user.ran.all(), ["slow"]);
    assert_has(
        user.agent.history().await?.last().unwrap().tool_result().unwrap().text(),
        &["The script was cancelled."],
    );
    Ok(())
}

#[tokio::test]
async fn a_program_gets_outputs_whole_and_passes_on_context_and_marked_images() -> Result<()> {
    let long = Tool::new("long", "", |_: NoArgs| async { Ok("1".repeat(100_000)) });
    let rich = Tool::new("rich", "", |_: NoArgs| async {
        Ok(ToolOutput::new("A chart:")
            .and(Image::from_bytes("image/png", b"\x89PNG"))
            .add_context(Message::context("rich", "Mind the gap.")))
    });
    let user = User::new(|it| it.plugin(CodeMode::new()).tool(long).tool(rich)).await?;
    assert_eq!(
        user.runs("const text = await tools.long(); return [typeof text, text.length]").await,
        r#"["string",100000]"#
    );
    assert_eq!(user.runs("await tools.rich(); return tools.rich()").await, "A chart:\n[image 2]");
    let history = user.agent.history().await?;
    assert_eq!(
        history.iter().filter_map(|it| it.tool_result()).next_back().unwrap().content.len(),
        2
    );
    assert_eq!(history.iter().filter(|it| it.is_context_from("rich")).count(), 1);

    assert_has(user.runs("return tools.long()").await, &["call read_output"]);
    assert_eq!(user.header().1, ["run_code", "read_output"]);
    Ok(())
}

#[tokio::test]
async fn programs_as_models_write_them_do_what_was_meant() -> Result<()> {
    let user = User::coding().await?;
    for (code, expected) in [
        (
            "(async () => { await new Promise((it) => setTimeout(it, 5)); console.log('late') })()",
            "late",
        ),
        ("clearTimeout(setTimeout(() => {}, 1e9)); console.table([1])", "[1]"),
        ("```ts\nreturn 1\n```\n", "1"),
        ("return (await Promise.allSettled([Promise.reject(null)]))[0].status", "rejected"),
    ] {
        assert_eq!(user.runs(code).await, expected);
    }
    assert_has(
        user.runs("await Promise.all([{}, ...Array(5).fill({ note: '', ms: 50 })].map(tools.pay))")
            .await,
        &[" did not start"],
    );
    Ok(())
}

#[tokio::test]
async fn files_and_searches_reach_a_program_whole() -> Result<()> {
    let (folder, long) = (
        tempfile::tempdir()?,
        format!("unsafe {}\r\n{}", "é".repeat(5000), "old\r\n".repeat(5000)),
    );
    std::fs::create_dir(folder.path().join("src"))?;
    std::fs::write(folder.path().join("src/a.rs"), &long)?;
    let world = dsh_providers::local_world(folder.path());
    let user = User::new(|it| {
        it.plugin(CodeMode::new())
            .plugin(world)
            .plugin(dsh_tools::file_tools)
            .plugin(dsh_tools::search_tools)
    })
    .await?;
    let example = include_str!("../../../docs/ptc.md")
        .split("```ts")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    assert_eq!(user.runs(example).await, "1");
    assert_eq!(user.runs("const all = await tools.grep({ pattern: 'old' }); return [all.length, all[0].path, all[0].line]").await, r#"[5000,"src/a.rs",2]"#);
    user.runs("const file_path = 'src/a.rs'; await tools.write({ file_path, content: (await tools.read({ file_path })).replaceAll('old', 'new') })").await;
    assert!(std::fs::read_to_string(folder.path().join("src/a.rs"))? == long.replace("old", "new"));
    Ok(())
}
