//! A program can do only what its agent could.

use dsh_core::system_prompt::Assemble;
use dsh_core::tool::{Guard, PostExecute};

use crate::support::*;

const TRY_ALL: &str = "const codes = [];
for (const name of ['look', 'pay']) codes.push(await tools[name]({ note: name }).then(() => 'ran', (it) => it.code));
return codes.join()";

#[tokio::test]
async fn a_denial_throws() -> Result<()> {
    let policy = |ctx: Context| async move {
        ctx.on(|call: PreExecute| async move {
            Ok(if call.name() == "pay" { Verdict::deny("no") } else { Verdict::Allow })
        });
        ctx.on(|call: &Guard| {
            (call.name() == "look" && call.parent().is_some())
                .then(|| "not from a program".to_owned())
        });
        Ok(())
    };
    let user = User::new(|it| it.plugin(CodeMode::new()).plugin(policy)).await?;
    assert_eq!(user.runs(TRY_ALL).await, "DENIED,DENIED");
    let waiting = user
        .agent
        .run(program("return tools.launch({ note: 'a' }).catch((it) => it.message)"))
        .await?;
    assert_has(
        user.agent.answer(&waiting.asks[0].id, Answer::reject("ada", "too soon")).await?.text(),
        &["not approved: too soon"],
    );
    assert!(user.ran.all().is_empty());
    Ok(())
}

#[tokio::test]
async fn a_tool_that_is_off_the_list_or_hidden_is_out_of_reach() -> Result<()> {
    let hide = |ctx: Context| async move {
        ctx.on(|event: Assemble, next: Next<Assemble>| async move {
            let mut assembly = next.run(event).await?;
            assembly.tools.retain(|it| it.name != "pay");
            Ok(assembly)
        });
        Ok(())
    };
    let coding = |it: dsh_core::HarnessBuilder| it.plugin(CodeMode::new());
    for user in [
        User::with_agent(coding, |it| it.allow_tools(["run_code", "look"])).await?,
        User::with_agent(coding, |it| it.deny_tools(["pay"])).await?,
        User::with_agent(coding, |it| it.plugin(hide)).await?,
    ] {
        assert_eq!(user.runs(TRY_ALL).await, "ran,UNKNOWN_TOOL");
        assert_eq!(user.ran.all(), ["look"]);
        assert!(!user.header().0.contains("pay("));
    }
    let direct = User::with_agent(coding, |it| it.allow_tools(["look"])).await?;
    direct.says("Hi").await;
    assert_eq!(direct.header(), (String::new(), vec!["look".into()]));
    Ok(())
}

#[tokio::test]
async fn plan_mode_bars_changes_until_the_plan_is_approved() -> Result<()> {
    let user = User::new(|it| it.plugin(CodeMode::new()).plugin(dsh_tools::plan_mode)).await?;
    dsh_tools::plan::set(&user.agent, true).await?;
    assert_eq!(user.runs(TRY_ALL).await, "ran,DENIED");
    assert_eq!(
        user.runs(&format!("await tools.exit_plan_mode({{ plan: '# Pay' }});\n{TRY_ALL}")).await,
        "ran,ran"
    );
    assert_eq!(user.ran.all(), ["look", "look", "pay"]);
    Ok(())
}

#[tokio::test]
async fn what_a_policy_redacts_reaches_neither_the_program_nor_the_log() -> Result<()> {
    let redact = |ctx: Context| async move {
        ctx.on(|event: PostExecute, next: Next<PostExecute>| async move {
            let is_key = event.name() == "key";
            let output = next.run(event).await?;
            Ok(if is_key { ToolOutput::new("[withheld]") } else { output })
        });
        Ok(())
    };
    let key = Tool::new("key", "", |_: NoArgs| async { Ok(["hunter2"]) });
    let user = User::new(|it| it.plugin(CodeMode::new()).plugin(redact).tool(key)).await?;
    assert_eq!(user.runs("return tools.key()").await, "[withheld]");
    assert!(!format!("{:?}", user.events()).contains("hunter2"));
    Ok(())
}

#[tokio::test]
async fn the_sandbox_holds_for_a_program() -> Result<()> {
    let (inside, outside) =
        (tempfile::tempdir()?, tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?);
    let world = dsh_providers::local_world(inside.path());
    let user =
        User::new(|it| it.plugin(CodeMode::new()).plugin(world).plugin(dsh_tools::file_tools))
            .await?;
    let paths = json!(["a.txt", outside.path().join("a.txt")]);
    let code = format!(
        "return (await Promise.allSettled({paths}.map((file_path) => tools.write({{ file_path, content: 'x' }})))).map((it) => it.status)"
    );
    assert_eq!(user.runs(&code).await, r#"["fulfilled","rejected"]"#);
    assert_eq!([&inside, &outside].map(|it| it.path().join("a.txt").exists()), [true, false]);
    Ok(())
}
