//! The suite for code runtimes.

use std::time::Duration;

use dsh_session::{ErrorCode, Failure};

use crate::code::{CodeRuntime, Instance, Message, Script, ScriptLimits};

const PRELUDE: &str = "Object.assign(globalThis, { ask: (it: unknown) => host.call('ask', it) });";

fn reply(id: u32, json: &str) -> Message {
    Message::Reply { id, result: Ok(json.into()) }
}

async fn begin(runtime: &dyn CodeRuntime, source: &str) -> (Box<dyn Instance>, Vec<Message>) {
    let limits =
        ScriptLimits { compute: Duration::from_secs(1), memory: 16 << 20, output: 1000, calls: 10 };
    let script = Script { prelude: PRELUDE, seed: 7, limits, ..Script::body(source) };
    let mut instance = runtime
        .start(script)
        .await
        .unwrap_or_else(|error| panic!("{source} doesn't start: {error}"));
    let sent = instance
        .send(Message::Call { id: 5, name: "main".into(), argument: "null".into() }, 1000)
        .await;
    (instance, sent)
}

fn failure_in(sent: &[Message]) -> &Failure {
    match sent.last() {
        Some(Message::Reply { result: Err(failure), .. } | Message::Stopped(failure)) => failure,
        other => panic!("a failure is due, and not {other:?}"),
    }
}

/// Checks that a [`CodeRuntime`] keeps its contract.
///
/// # Panics
/// At the first rule that is broken, which it names.
pub async fn check_code_runtime(runtime: &dyn CodeRuntime) {
    let run = async |source| begin(runtime, source).await.1;
    let typed = "enum E { A = 2 }\ninterface I { n: number }\nconsole.log('n is', { n: E.A } as I);\nreturn [E.A];";
    assert_eq!(
        run(typed).await,
        [Message::Print("n is {\"n\":2}".into()), reply(5, "[2]")],
        "it runs TypeScript"
    );

    let outside = "return ['host', 'require', 'process', 'fetch', 'std', 'os', 'Deno'].filter((it) => it in globalThis)";
    assert_eq!(run(outside).await, [reply(5, "[]")], "a script has only what it is handed");
    assert_eq!(
        run("return import('fs').then(() => 1, () => 0)").await,
        [reply(5, "0")],
        "a script has no imports"
    );
    run("(globalThis as any).left = 1").await;
    assert_eq!(
        run("return 'left' in globalThis").await,
        [reply(5, "false")],
        "scripts share nothing"
    );

    let (mut script, sent) = begin(runtime, "const [a, b] = [ask(1), ask(2)];\nreturn [await b, Date.now(), await a.catch((it) => it.code)]").await;
    let [Message::Call { id: a, name, argument }, Message::Call { id: b, .. }] = &sent[..] else {
        panic!("calls overlap, but it sent {sent:?}")
    };
    assert_eq!([name, argument], ["ask", "1"], "a call has its name and argument");
    assert_eq!(
        script.send(reply(*b, "\"\\u0000é\""), 2000).await,
        [],
        "it waits for what it awaits"
    );
    let denied = Message::Reply { id: *a, result: Err(Failure::new(ErrorCode::Denied, "no")) };
    assert_eq!(
        script.send(denied, 3000).await,
        [reply(5, "[\"\\u0000é\",2000,\"DENIED\"]")],
        "replies settle calls"
    );

    let (mut script, sent) =
        begin(runtime, "await new Promise((it) => setTimeout(it, 50));\nreturn +new Date()").await;
    let [Message::Timer { id, delay }] = sent[..] else {
        panic!("timers are the host's, but it sent {sent:?}")
    };
    assert_eq!(
        (delay.as_millis(), script.send(reply(id, ""), 4000).await),
        (50, vec![reply(5, "4000")]),
        "so is the clock"
    );
    let random =
        "const all = [Math.random(), Math.random()];\nif (all[0] == all[1]) throw 0;\nreturn all";
    assert!(
        matches!(&run(random).await[..], [it @ Message::Reply { result: Ok(_), .. }] if run(random).await == [it.clone()]),
        "the seed decides"
    );

    let thrown = run("type T = {\n  a: 1\n};\n\nthrow new RangeError('far');").await;
    let message = &failure_in(&thrown).message;
    assert!(
        message.contains("RangeError: far") && message.contains("line 5"),
        "an error has the source's line: {message}"
    );
    let broken = runtime.start(Script::body("1;\nlet = = 2;")).await.err();
    assert!(broken.is_some_and(|it| it.message.contains("line 2")), "so does a syntax error");

    for (limit, source) in [
        ("compute", "for (;;) try { for (;;); } catch {}"),
        ("compute", "for (;;) await null;"),
        ("memory", "const all = [];\nfor (;;) all.push(new Uint8Array(1e5));"),
        ("output", "for (;;) try { console.log('more'); } catch {}"),
        ("output", "return 'x'.repeat(2000)"),
        ("calls", "for (;;) try { ask(0); } catch {}"),
    ] {
        let sent = run(source).await;
        assert_eq!(
            failure_in(&sent).limit.as_deref(),
            Some(limit),
            "{source} is stopped: {}",
            failure_in(&sent)
        );
    }
    let deep = run("const again = (): number => again() + 1;\nagain();").await;
    assert!(failure_in(&deep).message.contains("stack"), "the stack has a limit");
}
