//! The code runtime.

use dsh_core::code::{CodeRuntime, Message, Script};
use dsh_script::QuickJs;

use crate::support::*;

fn main_call() -> Message {
    Message::Call { id: 0, name: "main".into(), argument: "null".into() }
}

/// What it returns, or how it fails.
async fn run(source: &str) -> String {
    let (root, mut script) = (cordis::Root::tokio(), Script::body(source));
    (script.limits.compute, script.limits.memory) = (Duration::from_millis(500), 16 << 20);
    let sent = match QuickJs::new(&root).start(script).await {
        Ok(mut script) => script.send(main_call(), 86_400_000).await,
        Err(failure) => return failure.message,
    };
    let texts = sent.into_iter().map(|message| match message {
        Message::Reply { result: Ok(text), .. } | Message::Print(text) => text,
        Message::Reply { result: Err(failure), .. } | Message::Stopped(failure) => failure.message,
        other => format!("{other:?}"),
    });
    Vec::from_iter(texts).join("\n")
}

#[tokio::test]
async fn it_keeps_the_contract() {
    dsh_core::testing::check_code_runtime(&QuickJs::new(&cordis::Root::tokio())).await;
}

#[tokio::test]
async fn values_that_json_would_lose_are_shown() {
    let all = "return [new Map([['a', 1]]), new Map([[1, 2]]), new Set([1]), 2n, NaN, new Error('e'), (async () => 1)(), new Date()]";
    assert_eq!(
        run(all).await,
        r#"[{"a":1},[[1,2]],[1],"2","NaN","Error: e","[a promise, which was not awaited]","1970-01-02T00:00:00.000Z"]"#
    );
    let odd = "const it: any = {}; it.it = it; console.log(it, undefined, '😀'.slice(0, 1), Symbol('s')); return '😀'.slice(1)";
    assert_eq!(
        run(odd).await,
        "[an object that contains itself] undefined \u{fffd} Symbol(s)\n\"\u{fffd}\""
    );
}

#[tokio::test]
async fn errors_have_the_lines_of_the_source_however_it_was_saved() {
    let source = "interface Item {\n  name: string;\n}\n\n// é😀\nfunction first(all: Item[]) {\n  return all[0].name;\n}\nreturn first([]);";
    let expected = "TypeError: cannot read property 'name' of undefined\n  at line 7: return all[0].name;\n  at line 9: return first([]);";
    for saved in [
        source.into(),
        source.replace('\n', "\r\n"),
        source.replace('\n', "\r"),
        format!("\u{feff}{source}\n\n"),
    ] {
        assert_eq!(run(&saved).await, expected);
    }
    for (source, saying) in [
        ("1;\nimport fs from 'fs';", "no imports, but for the types of a plugin\n  at line 2"),
        ("let a;\nlet a;", "at line 2: let a;"),
        ("if (1) {\n", "SyntaxError"),
        ("1;\n} function other() {", "this `}` closes nothing\n  at line 2"),
        ("throw { why: 1 }", "It threw {\"why\":1}"),
        ("1;\nrequire('fs')", "require is not defined\n  at line 2"),
        (
            "1;\nPromise.reject(new Error('lost'));",
            "Not awaited or caught: Error: lost\n  at line 2",
        ),
        ("'\0'; return 1", "1"),
    ] {
        assert_has(run(source).await, &[saying]);
    }
}

#[tokio::test]
async fn deep_or_large_source_is_refused_and_harms_nothing() {
    assert_has(run(&"(".repeat(5000)).await, &["more than 1,000 deep"]);
    assert_has(run(&" ".repeat(600_000)).await, &["more than 512 KiB"]);
    assert_eq!(run(&format!("return {}1{}", "(".repeat(990), ")".repeat(990))).await, "1");
    for (start, end) in [
        ("!", ""),
        ("a=", ""),
        ("new ", ""),
        ("a=>", ""),
        ("1+", ""),
        ("if(1)", ""),
        ("(')',", ")"),
        ("[']',", "]"),
        ("`${'}'+", "}`"),
    ] {
        let said = run(&format!("let a; {}1{}", start.repeat(5000), end.repeat(5000))).await;
        assert!(
            said.is_empty() || said.contains("Error") || said.contains("stopped"),
            "{start}: {said:.300}"
        );
    }
}

#[tokio::test]
async fn loops_that_swallow_the_interrupt_end_too() {
    for source in [
        "for (;;) new Promise(() => { for (;;); });",
        "for (;;) (async () => { for (;;); })();",
        "for (;;) try { Promise.try(() => { for (;;); }); } catch {}",
        "const again = () => { Promise.resolve().then(again); Promise.resolve().then(again).catch(again); }; again();",
        "/(a+)+$/.test('a'.repeat(60) + '!')",
    ] {
        assert_has(run(source).await, &["The script was stopped"]);
    }
    // The executor waits for its blocking threads when this returns, so one that went on would hang the test.
}

#[tokio::test]
async fn each_way_to_eat_memory_is_stopped() {
    for source in [
        "let all: object = {}; for (;;) all = { all };",
        "(globalThis as any).all = []; for (;;) (globalThis as any).all.push({});",
        "let text = 'x'; for (;;) text = [text, text].join('');",
        "new ArrayBuffer(1e9)",
    ] {
        assert_has(run(source).await, &["needed more than 16 MiB"]);
    }
}

#[tokio::test]
async fn a_busy_script_leaves_the_executor_free_and_stops_when_it_is_dropped() -> Result<()> {
    let (root, mut script) = (cordis::Root::tokio(), Script::body("for (;;);"));
    script.limits.compute = Duration::MAX;
    let mut script = QuickJs::new(&root).start(script).await?;
    // This executor has one thread, and its timer rings.
    assert!(
        tokio::time::timeout(Duration::from_millis(20), script.send(main_call(), 0)).await.is_err()
    );
    assert!(matches!(script.send(main_call(), 0).await[..], [Message::Stopped(_)]));
    Ok(())
}
