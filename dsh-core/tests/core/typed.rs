//! Answers as values of a type.

use dsh_core::prelude::*;
use dsh_core::session::{ErrorCode, ToolChoice};
use dsh_core::testing::{ScriptedModel, assert_logged, call, check_crashes, say};
use serde::{Deserialize, Serialize};

use crate::support::*;

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
struct City {
    /// In English.
    name: String,
    people: u32,
}

const OSLO: &str = r#"{"name": "Oslo", "people": 7}"#;

fn oslo() -> City {
    City { name: "Oslo".into(), people: 7 }
}

#[derive(Serialize, Deserialize)]
struct Who(String);

impl PromptValue for Who {
    const NAME: &'static str = "who";
}

#[tokio::test]
async fn tools_run_first_and_only_that_turn_has_the_schema() -> Result<()> {
    let rig = Rig::scripted([call("noop", "{}"), say(OSLO), say("Prose.")]).await?;
    assert_eq!(rig.agent.run("A city?").typed::<City>().await?, oslo());
    rig.agent.run("Thanks.").await?;
    let requests = rig.model.requests();
    let schemas =
        Vec::from_iter(requests.iter().map(|it| it.header().settings.output_schema.is_some()));
    assert_eq!(schemas, [true, true, false]);
    assert!(last_text(&requests[0]).contains(r#""description":"In English.""#));
    assert_logged(&rig.harness, &rig.model).await;
    Ok(())
}

#[tokio::test]
async fn json_is_found_as_models_write_it_and_two_values_are_not_guessed_between() -> Result<()> {
    let read = async |answer: String| -> Result<_> {
        Ok(Rig::scripted([say(answer)]).await?.agent.run("?").typed::<City>().repairs(0).await)
    };
    for answer in [
        format!("\n{OSLO} "),
        format!("See [1]:\r\n```JSON\r\n{OSLO}\r\n```\r\nOk {{}}"),
        format!("Here: {OSLO}."),
    ] {
        assert_eq!(read(answer).await?, Ok(oslo()));
    }
    for answer in [
        format!("{OSLO} or {OSLO}"),
        "} {".into(),
        r#"{"name": "Oslo", "people": 7, "people": 8}"#.into(),
        r#"{"name": "Oslo", "people": 7, "error": "a guess"}"#.into(),
        "[".repeat(100_000),
        OSLO[..20].into(),
    ] {
        assert_eq!(read(answer).await?.unwrap_err().code, ErrorCode::InvalidOutput);
    }
    Ok(())
}

#[tokio::test]
async fn what_is_no_object_is_asked_for_in_one() -> Result<()> {
    let rig =
        Rig::scripted([say(r#"{"value": [1, 2]}"#), say("[3]"), say(r#"{"value": null}"#)]).await?;
    assert_eq!(rig.agent.run("?").typed::<Vec<u8>>().await?, [1, 2]);
    assert_eq!(rig.agent.run("?").typed::<Vec<u8>>().await?, [3]);
    assert_eq!(rig.agent.run("?").typed::<Option<City>>().await?, None);
    let schema =
        rig.model.requests()[0].header().settings.output_schema.clone().ok_or("no schema")?;
    assert_eq!(
        (&schema["type"], &schema["properties"]["value"]["type"]),
        (&json!("object"), &json!("array"))
    );
    Ok(())
}

#[tokio::test]
async fn repairs_name_the_fault_keep_the_values_and_are_bounded() -> Result<()> {
    let answers = [r#"{"name": "Oslo", "people": -1}"#, r#"{"name": "", "people": 7}"#, OSLO];
    let named =
        |city: &City| if city.name.is_empty() { Err("give its name".into()) } else { Ok(()) };
    let rig = Rig::scripted(answers.map(|it| say(it).usage(10, 1))).await?;
    let who = Notes::default();
    let noted = who.clone();
    rig.ctx().on(move |event: dsh_core::turn::PreStep, next: Next<_>| async move {
        noted.add(event.value::<Who>()?.ok_or("no one")?.0);
        next.run(event).await
    });
    let run = rig.agent.run("A city?").with(Who("ann".into())).typed::<City>().check(named);
    let (city, outcome) = run.with_outcome().await?;
    assert_eq!((city, outcome.steps, outcome.usage.input_tokens), (oslo(), 3, Some(30)));
    assert_eq!(who.take(), ["ann"; 3]);
    let lines = transcript(&rig.agent).await?.concat();
    assert!(lines.contains("people: invalid value") && lines.contains("give its name"));
    assert_eq!(rig.model.requests()[2].header().settings.tool_choice, Some(ToolChoice::None));

    let rig = Rig::new(ScriptedModel::from_fn(|_| say("No."))).await?;
    assert_fails(rig.agent.run("?").typed::<City>().repairs(3).await, "not one JSON value");
    assert_eq!(rig.model.requests().len(), 4);
    Ok(())
}

#[tokio::test]
async fn a_repair_runs_no_tool_whatever_the_model_does() -> Result<()> {
    let (notes, model) =
        (Notes::default(), ScriptedModel::new([say("No."), call("send", "{}"), say(OSLO)]));
    let agent = start(&model).await?.agent(MODEL).tool(notes.tool("send")).create().await?;
    assert_eq!((agent.run("?").typed::<City>().await?, notes.take().len()), (oslo(), 0));
    Ok(())
}

#[tokio::test]
async fn a_turn_that_did_not_complete_gives_no_value_and_one_that_parked_gives_it_later()
-> Result<()> {
    let rig = Rig::scripted([say("12").cut_off()]).await?;
    assert_fails(rig.agent.run("?").typed::<u32>().await, "cut off");

    let model = ScriptedModel::new([call("pay", "{}"), say(OSLO)]);
    let agent = start(&model)
        .await?
        .agent(MODEL)
        .tool(named_tool("pay"))
        .plugin(ask_before_paying)
        .create()
        .await?;
    assert_eq!(agent.run("?").typed::<City>().await.unwrap_err().code, ErrorCode::Waiting);
    let ask = agent.asks().await?.remove(0);
    assert_eq!(agent.answer(ask.id, Answer::approve("ann")).typed::<City>().await?, oslo());
    assert!(model.requests()[1].header().settings.output_schema.is_some());
    Ok(())
}

#[tokio::test]
async fn a_side_request_is_mended_and_survives_a_crash_anywhere() {
    async fn asks_aside(turn: &mut Turn) -> Result<()> {
        let city: City = turn.side("city").message("A city?").typed().await?;
        assert_eq!(city, oslo());
        turn.step().await?.ok_or("no step")?.request().await?;
        Ok(())
    }
    let model = || {
        ScriptedModel::from_fn(|it| {
            say(if last_text(it).contains("corrected") { OSLO } else { "Hm." })
        })
    };
    check_crashes(["Go."], async |harness| {
        Ok(harness.plugin(model()).start().await?.agent(MODEL).run_loop(asks_aside))
    })
    .await;
}

#[tokio::test]
async fn prose_with_brackets_is_no_list() -> Result<()> {
    for answer in [
        "I can't; see [1].",
        "To do:\n- [ ] ask for access",
        r#"{"value": [1], "error": "partial"}"#,
    ] {
        let rig = Rig::scripted([say(answer)]).await?;
        assert_fails(rig.agent.run("?").typed::<Vec<u8>>().repairs(0).await, "can't be used");
    }
    Ok(())
}

#[tokio::test]
async fn a_repair_comes_before_waiting_prompts_and_is_found_again() -> Result<()> {
    let rig = Rig::scripted([say("One."), say("1"), say("2")]).await?;
    let first = rig.agent.run("First?");
    let id = first.id().clone();
    let both = tokio::join!(
        first.typed::<u8>().into_future(),
        rig.agent.run("Second?").typed::<u8>().into_future()
    );
    assert_eq!((both, rig.agent.attach(id).typed::<u8>().await), ((Ok(1), Ok(2)), Ok(1)));
    Ok(())
}
