//! Plugins in TypeScript.

use dsh_core::cordis::testing::check_plugins;
use dsh_script::{ScriptService, services};

use crate::support::*;

#[cordis::service(name = "notes")]
struct Notes(Ran);

#[derive(serde::Deserialize, JsonSchema)]
struct Note {
    text: String,
}

fn notes() -> ScriptService<Notes> {
    ScriptService::<Notes>::new().method(
        "add",
        "Adds a note.",
        |notes, Note { text }, plugin| async move {
            notes.0.push(format!("{plugin}: {text}"));
            Ok(())
        },
    )
}

fn plugin(body: &str) -> ScriptPlugin {
    let start = "export default function (ctx) { const note = (text) => ctx.services.notes.add({ text }), tool = (name, run, more) => ctx.tool({ name, description: '', ...more }, run);";
    ScriptPlugin::new("test", format!("{start}\n{body}\n}}"))
        .grant(notes())
        .limits(|it| (it.compute, it.memory) = (Duration::from_secs(1), 8 << 20))
}

async fn user_of(plugin: ScriptPlugin) -> Result<(User, cordis::Fiber)> {
    let user = User::new(|it| it.on_report(drop)).await?;
    user.harness.context().provide(Arc::new(Notes(user.ran.clone())))?;
    let fiber = user.harness.context().plugin(plugin);
    fiber.settled().await?;
    Ok((user, fiber))
}

const WHOLE: &str = "
    const parameters = { type: 'object', properties: { n: { type: 'integer' } }, required: ['n'] };
    let sum = 0;
    tool('add', ({ n }, call) => ({ sum: (sum += n), by: call.name }), { parameters });
    ctx.section({ name: 'style', text: 'Be brief.' });
    ctx.command({ name: 'sum', description: 'Shows the sum.' }, (rest) => `${rest} ${sum}`);
    ctx.on('tools/pre-execute', (call) => call.name == 'pay' ? { deny: 'no money' } : undefined);
    ctx.on('tools/post-execute', ({ call, text }) => call.name == 'look' ? { text: text.toUpperCase() } : undefined);
    ctx.on('agent/pre-step', ({ turn, step }) => turn + step == 2 ? { context: 'Welcome.' } : undefined);
    ctx.on('tools/result', ({ call, failed }) => note(`${call.name} ${failed}`));
    ctx.interval(10, () => note('tick'));
    ctx.defer(() => note('second'));
    ctx.defer(() => note('first'));";

#[tokio::test]
async fn all_that_it_registers_works_and_goes_with_it() -> Result<()> {
    let (user, fiber) = user_of(plugin(WHOLE)).await?;
    assert_eq!(user.calls("add", json!({ "n": 2 })).await, r#"{"sum":2,"by":"add"}"#);
    assert_has(user.calls("add", json!({ "n": "x" })).await, &["at `/n`"]);
    assert_has(
        user.calls("pay", json!({ "note": "a" })).await,
        &["denied, and did not run: no money"],
    );
    assert_eq!(user.calls("look", json!({ "note": "a" })).await, r#"{"NOTE":"A"}"#);
    assert_eq!(
        (user.command("/sum is").await?, user.header().0),
        ("is 2".into(), "Be brief.".into())
    );
    assert_eq!(
        user.agent.history().await?.iter().filter(|it| it.is_context_from("script/test")).count(),
        1
    );
    for note in ["test: pay true", "test: look false", "test: tick"] {
        user.ran.until(note).await;
    }

    fiber.dispose().await?;
    assert_eq!(user.ran.all()[user.ran.all().len() - 2..], ["test: first", "test: second"]);
    assert_eq!(user.calls("pay", json!({ "note": "a" })).await, r#"{"note":"a"}"#);
    assert_eq!(user.header(), (String::new(), ["launch", "look", "pay"].map(String::from).into()));
    assert!(user.command("/sum").await.is_err());
    Ok(())
}

#[tokio::test]
async fn it_hears_of_agents_and_can_keep_one_going() -> Result<()> {
    let body = "ctx.on('agent/created', (it) => note(`created ${it.owner}`));
        ctx.on('agent/status', (it) => note(`running ${it.running}`));
        ctx.on('agent/disposed', () => note('disposed'));
        ctx.on('agent/turn-stopping', ({ step }) => step == 1 ? { steer: 'Check it.' } : undefined);
        ctx.command({ name: 'nudge', description: '' }, (text, agent) => ctx.services.agents.followUp({ agent: agent.id, text }));";
    let (user, _fiber) = user_of(plugin(body).grant(services::agents())).await?;
    let agent = user.harness.agent(MODEL).owner("ada").create().await?;
    assert_eq!(agent.run("Hi").await?.steps, 2);
    agent.dispose().await?;
    user.ran.until("disposed").await;
    assert_eq!(user.ran.all()[..2], ["test: created ada", "test: running true"]);
    user.command("/nudge Wake up.").await?;
    user.agent.idle().await?;
    assert_eq!(user.agent.history().await?.iter().next().unwrap().text(), "Wake up.");
    Ok(())
}

#[tokio::test]
async fn it_has_only_the_services_that_it_is_granted() -> Result<()> {
    let body = "tool('count', async (_, { agent: { owner } }) => {
            const { storage } = ctx.services, value = await storage.get({ key: 'n', owner }) + 1;
            await storage.set({ key: 'n', value, owner });
            return [value, await storage.keys({ owner })];
        });
        tool('fetch', () => ctx.services['web-fetch'].fetch({ url: 'x' }));";
    let (user, fiber) = user_of(plugin(body).grant(services::storage())).await?;
    user.calls("count", json!({})).await;
    fiber.restart().await?;
    assert_eq!(user.calls("count", json!({})).await, r#"[2,["n"]]"#);
    assert_eq!(
        approving(&user.harness.agent(MODEL).owner("bob").create().await?, "count {}").await,
        r#"[1,["n"]]"#
    );
    assert_has(user.calls("fetch", json!({})).await, &["`web-fetch` is not granted", "at line 7"]);
    Ok(())
}

#[tokio::test]
async fn its_tools_call_others_through_the_pipeline() -> Result<()> {
    let body = "tool('both', async (_, { tools }) => [await tools.pay({ note: 'a' }), await tools.launch({ note: 'b' })], { uses: ['pay', 'launch'] });
        tool('undeclared', (_, { tools }) => tools.pay({ note: 'c' }));
        tool('other', (_, { tools }) => tools.pay({ note: 'c' }), { uses: ['look'] });
        let kept;
        tool('keep', (_, { tools }) => kept ? kept.pay({ note: 'c' }) : void (kept = tools), { uses: ['pay'] });";
    let (user, _fiber) = user_of(plugin(body)).await?;
    assert_eq!(user.calls("both", json!({})).await, r#"[{"note":"a"},{"note":"b"}]"#);
    assert_has(user.calls("undeclared", json!({})).await, &["must name `pay` in its `uses`"]);
    assert_has(user.calls("other", json!({})).await, &["There is no tool \"pay\""]);
    assert_has(user.says("keep {}\nkeep {}").await, &["Done.", "has ended"]);
    assert_eq!(user.ran.all(), ["a", "b"]);
    crate::recovery::survives(&["both {}".into()], |it| it.plugin(plugin(body))).await.map(drop)
}

#[tokio::test]
async fn a_runaway_is_stopped_and_the_plugin_starts_afresh() -> Result<()> {
    let body = "let count = 0;
        tool('count', () => ++count);
        tool('spin', async () => { await note('spinning'); for (;;); });
        ctx.on('tools/pre-execute', (call) => { if (call.name == 'pay') throw new Error('unsure'); if (call.name == 'look') return { denied: 'x' }; });";
    let (user, _fiber) = user_of(plugin(body)).await?;
    assert_has(
        user.says("count {}\ncount {}\nspin {}\ncount {}").await,
        &["1\n2\nThe script was stopped: it computed for more than 1s.\n1"],
    );
    assert_has(user.calls("pay", json!({ "note": "a" })).await, &["denied", "Error: unsure"]);
    assert_has(
        user.calls("look", json!({ "note": "a" })).await,
        &["denied", "unknown field `denied`"],
    );

    let (user, _fiber) = user_of(plugin(body).limits(|it| it.compute = Duration::MAX)).await?;
    let _run = user.agent.run("spin {}").start().await?;
    user.ran.until("spinning").await;
    tokio::time::sleep(Duration::from_millis(20)).await;
    user.agent.cancel().await?;
    user.agent.idle().await?;
    // A call that was queued behind it fails with it.
    assert!(user.says("count {}\ncount {}").await.ends_with(['1', '2']));
    Ok(())
}

#[tokio::test]
async fn a_mistake_in_its_setup_is_named() {
    for (body, saying) in [
        ("\nthrow new Error('no');", "Error: no\n  at line 3"),
        ("for (;;);", "computed for more than"),
        ("tool('a', () => 1, { readonly: true })", "unknown field `readonly`"),
        ("ctx.tool({ name: 'a' }, () => 1)", "tools[0]: missing field `description`"),
        ("tool('a b', () => 1)", "name it with 1 to 64"),
        ("tool('pay', () => 1)", "pay"),
        ("tool('a')", "needs a function"),
        ("ctx.on('tools/pre_execute', () => {})", "only to tools/pre-execute"),
        ("ctx.command({ name: '/a', description: '' }, () => {})", "no slash"),
        ("for (let n = 0; n < 2000; n++) ctx.timeout(1, () => {})", "1,000 things"),
    ] {
        assert_has(user_of(plugin(body)).await.err().unwrap().to_string(), &[saying]);
    }
    assert_has(
        user_of(ScriptPlugin::new("x", "export const a = 1")).await.err().unwrap().to_string(),
        &["must `export default`"],
    );
}

#[test]
fn the_plugins_unload_without_a_trace() {
    let whole = plugin(&WHOLE.replace("ctx.interval(10,", "ctx.interval(60_000,"));
    let all = [
        whole.into_plugin(),
        CodeMode::new().both().into_plugin(),
        CreatorTools::new().into_plugin(),
        dsh_script::workflow_tool.into_plugin(),
        dsh_script::quickjs.into_plugin(),
    ];
    let with = Ran::default().on(harness()).provide(Arc::new(Notes(Ran::default())));
    let mut check = check_plugins(all).dependencies(with).cases(12);
    let mount = [
        crate::creator::define("ctx.tool({ name: 'mine', description: '' }, () => 1)"),
        crate::creator::run("v1"),
    ]
    .join("\n");
    for prompt in [program("return tools.add({ n: 1 })"), mount] {
        check = check.action(format!("{prompt:.20}"), move |ctx: Context| async move {
            if let Some(agents) = ctx.get::<dsh_core::agent::Agents>()
                && let Ok(agent) = agents.agent(MODEL).create().await
            {
                // A turn may fail while a plugin is down.
                for ask in agent.run(prompt).await.into_iter().flat_map(|it| it.asks) {
                    agent.answer(&ask.id, Answer::approve("ada")).await.ok();
                }
                agent.dispose().await.ok();
            }
            Ok(())
        });
    }
    check.run();
}

#[test]
fn the_shipped_declarations_are_current() {
    let (path, text) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/dsh.d.ts"), dsh_script::declarations(&[]));
    if std::env::var_os("DSH_WRITE_DOCS").is_some() {
        std::fs::write(path, &text).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).is_ok_and(|it| it == text),
        "dsh.d.ts is stale; run this test with DSH_WRITE_DOCS=1"
    );
}

#[tokio::test]
async fn a_tool_that_runs_again_has_its_services_and_its_clock_from_the_log() -> Result<()> {
    let body = "tool('once', async (_, { tools, services }) => {
            await services.notes.add({ text: 'once' });
            await new Promise((it) => setTimeout(it, 3));
            return tools.launch({ note: String(Date.now()) });
        }, { uses: ['launch'] });
        tool('twice', () => note('twice'), { uses: ['launch'] });
        ctx.on('tools/pre-execute', (call) => call.name == 'pay' && { deny: 'no' });";
    let (user, _fiber) = user_of(plugin(body)).await?;
    assert_has(user.says("once {}\ntwice {}").await, &["{\"note\":\"1", "Use `call.services`"]);
    assert_eq!((user.ran.all().len(), &*user.ran.all()[0]), (2, "test: once"));
    Ok(())
}

#[tokio::test]
async fn a_timer_outlasts_the_runaway_of_another_call() -> Result<()> {
    let body = "let isFresh = true;
        tool('spin', async () => { isFresh = false; await new Promise((it) => setTimeout(it, 30)); for (;;); });
        ctx.interval(10, async () => { await new Promise((it) => setTimeout(it, 100)); if (isFresh) await note('tick'); });";
    let (user, _fiber) = user_of(plugin(body)).await?;
    assert_has(user.says("spin {}").await, &["computed for more than"]);
    let before = user.ran.all().len();
    eventually(|| user.ran.all().len() > before).await;
    Ok(())
}
