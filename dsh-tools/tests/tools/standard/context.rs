use dsh_tools::{
    TimeContext, Titles, TmuxContext, question_tool, repeat_reminder, titles, todo_tool, todos,
};

use super::*;

fn todo(status: &str) -> String {
    line(
        "todo_write",
        json!({ "todos": [{ "content": "Brew", "status": "completed" }, { "content": "Pour", "status": status }] }),
    )
}

fn question() -> String {
    let first = json!({ "id": "drink", "question": "Which?", "options": [{ "label": "Tea" }, { "label": "Coffee" }] });
    line("ask_user_question", json!({ "questions": [first, { "id": "why", "question": "Why?" }] }))
}

fn repeats(count: usize) -> String {
    // Their keys are in another order.
    let calls = [r#"nothing {"a":1,"b":2}"#, r#"nothing {"b": 2, "a": 1}"#].into_iter().cycle();
    Vec::from_iter(calls.take(count)).join("\n")
}

#[tokio::test]
async fn todos_last_through_resume_fork_and_compaction() -> Result<()> {
    let user = User::of(harness().plugin(todo_tool)).await?;
    assert_eq!(user.agent.run(todo("in_progress")).await?.text(), "1 of 2 done.");
    user.fails(
        "todo_write",
        json!({ "todos": [{ "content": " ", "status": "pending" }] }),
        "1 to 2,000",
    )
    .await;
    let user = user.resumed().await?.fork().await?;
    assert_eq!(user.command("/todos").await?, "[x] Brew\n[>] Pour");
    assert_eq!(user.news("todos", "Hi").await, "");
    user.compact();
    assert_has(&user.news("todos", "Hi").await, "[>] Pour");
    assert_eq!(user.news("todos", todo("completed")).await, "");
    assert_eq!(todos::of(&user.local())[1].status, todos::Status::Completed);
    Ok(())
}

#[tokio::test]
async fn questions_are_asked_one_by_one_and_their_answers_echo_the_ids() -> Result<()> {
    let user = User::of(harness().plugin(question_tool)).await?;
    let first = user.agent.run(question()).await?.asks.remove(0);
    assert_eq!((&*first.text, &first.details["options"][1]["label"]), ("Which?", &json!("Coffee")));
    let user = user.resumed().await?;
    let second = user.agent.answer(&first.id, Answer::reply("ada", ["Tea"])).await?.asks.remove(0);
    let answers = user.agent.answer(&second.id, Answer::reply("ada", "It is late.")).await?.text();
    let expected = json!([{ "id": "drink", "selected": ["Tea"] }, { "id": "why", "selected": [], "custom": "It is late." }]);
    assert_eq!(serde_json::from_str::<Value>(&answers)?["answers"], expected);
    user.fails("ask_user_question", json!({ "questions": [] }), "1 to 10").await;
    Ok(())
}

#[tokio::test]
async fn a_title_is_the_first_words_or_a_model_s_or_a_person_s() -> Result<()> {
    let title = |user: &User| titles::of(&user.local().session().log()).unwrap();
    let user = User::of(harness().plugin(Titles::new())).await?;
    user.agent.run(format!("\n  Mend\tthe \x1b{}\nmore", "é".repeat(99))).await?;
    user.agent.run("And then").await?;
    assert_eq!(title(&user), format!("Mend the {}…", "é".repeat(50)));
    assert_eq!(user.command("/title Ours").await?, "Ours");
    assert_eq!(title(&user.resumed().await?), "Ours");

    let writer = ScriptedModel::new([say("\"Tea for two\"\n")]).provider("small");
    let user =
        User::of(harness().plugin(writer).plugin(Titles::new().by_model("small/model"))).await?;
    user.agent.run("Make tea").await?;
    assert_eq!(title(&user), "Tea for two");
    // The writer has no reply left.
    let other = user.neighbour().await?;
    assert!(other.agent.run("Make coffee").await?.is_completed());
    assert_eq!(title(&other), "Make coffee");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_time_is_told_in_its_zone_at_most_once_in_an_interval() -> Result<()> {
    let plugin = TimeContext::new().zone("Europe/Oslo").every(Duration::from_secs(600));
    let user = User::of(harness().runtime(Clock::running()).plugin(plugin)).await?;
    assert_eq!(
        user.news("time", "Hi").await,
        "It is Wednesday 2031-01-01 01:00:00 +01:00 (Europe/Oslo)."
    );
    tokio::time::sleep(Duration::from_secs(599)).await;
    let user = user.resumed().await?;
    assert_eq!(user.news("time", "Hi").await, "");
    tokio::time::sleep(Duration::from_secs(3101)).await;
    assert_has(&user.news("time", "Hi").await, "02:01:40 +01:00 (Europe/Oslo), 1h 1m 40s since");
    user.compact();
    assert_has(&user.news("time", "Hi").await, "It is");
    let refused =
        harness().plugin(TimeContext::new().zone("Europe/Olso")).start().await.unwrap_err();
    assert_has(&refused.to_string(), "Europe/Olso");
    Ok(())
}

#[tokio::test]
#[ignore = "needs tmux"]
async fn the_tmux_pane_is_told_when_it_changes() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let socket = folder.path().join("tmux").display().to_string();
    let tmux = |args: &[&str]| {
        assert!(
            std::process::Command::new("tmux")
                .args(["-f", "/dev/null", "-S", &socket])
                .args(args)
                .status()
                .unwrap()
                .success()
        )
    };
    tmux(&["new-session", "-d", "-s", "work", "-n", "first", "sleep 120"]);
    let setup = |builder: HarnessBuilder| {
        builder.plugin(local_world(folder.path())).plugin(TmuxContext::pane(&socket, "%0"))
    };
    let user = User::of(setup(harness())).await?;
    assert_has(&user.news("tmux", "Hi").await, "session work, window 0 (first), pane 0 (%0) of 1");
    assert_eq!(user.news("tmux", "Hi").await, "");
    tmux(&["rename-window", "second"]);
    assert_has(&user.news("tmux", "Hi").await, "(second)");
    replays_and_survives(&["Hi".into(), "Again".into()], setup).await?;
    tmux(&["kill-server"]);
    assert_eq!(user.news("tmux", "Hi").await, "");
    Ok(())
}

#[tokio::test]
async fn the_third_fifth_and_eighth_equal_call_get_a_reminder() -> Result<()> {
    let user = User::of(harness().plugin(repeat_reminder)).await?;
    for (count, saying) in [(2, ""), (3, "3 times"), (4, "3 times"), (5, "5 times"), (9, "8 times")]
    {
        let told = user.news("repeat", repeats(count)).await;
        assert!(told.contains(saying) && told.is_empty() == saying.is_empty(), "{count}: {told}");
    }
    assert_eq!(
        user.news("repeat", format!("{}\nother {{}}\n{}", repeats(2), repeats(2))).await,
        ""
    );
    Ok(())
}

fn plugins() -> [BoxPlugin; 5] {
    [
        todo_tool.into_plugin(),
        question_tool.into_plugin(),
        Titles::new().by_model(MODEL).into_plugin(),
        TimeContext::new().zone("UTC").into_plugin(),
        repeat_reminder.into_plugin(),
    ]
}

#[tokio::test]
async fn each_replays_and_survives_crashes() -> Result<()> {
    for (plugin, prompt) in plugins().into_iter().zip([
        todo("pending"),
        question(),
        "Hi".into(),
        repeats(1),
        repeats(3),
    ]) {
        let checked = replays_and_survives(&[prompt, "Thanks".into()], |builder| {
            builder.plugin(plugin.clone())
        })
        .await;
        checked.map_err(|error| format!("{}: {error}", plugin.name()))?;
    }
    Ok(())
}

#[test]
fn each_unloads_without_a_trace() {
    unloads(plugins(), harness(), &[todo("pending"), question(), repeats(3)]);
}
