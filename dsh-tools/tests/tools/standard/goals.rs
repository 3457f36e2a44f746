use dsh_core::budget::Budget;
use dsh_core::testing::call;
use dsh_tools::goal_tools;
use dsh_tools::goals::{self, Phase};

use super::*;

#[derive(serde::Serialize, serde::Deserialize)]
struct Customer(u32);

impl PromptValue for Customer {
    const NAME: &'static str = "customer";
}

/// Who asks.
#[tool(read_only)]
async fn whose(customer: With<Customer>) -> u32 {
    customer.0.0
}

fn create(rounds: u32) -> String {
    line("create_goal", json!({ "objective": "Brew tea.", "max_goal_rounds": rounds }))
}

fn update(revision: u32, action: &str) -> Value {
    json!({ "goal_id": "goal-1", "revision": revision, "action": action, "blocked_reason": "No water." })
}

/// A model that answers each round with `reply`.
fn working(reply: impl Fn() -> ScriptedReply + Send + Sync + 'static) -> HarnessBuilder {
    let model = ScriptedModel::from_fn(move |request| {
        let mut input = request.history().iter().rev().take_while(|it| it.role != Role::Assistant);
        if input.any(|it| it.is_context_from("goal")) { reply() } else { parrot(request) }
    });
    Harness::builder().plugin(model).plugin(dsh_core::plugins::commands).plugin(goal_tools)
}

async fn ended(user: &User) -> (Phase, u32) {
    user.agent.idle().await.unwrap();
    goals::of(&user.local()).map(|goal| (goal.phase, goal.rounds)).unwrap()
}

#[tokio::test]
async fn rounds_go_on_until_the_goal_is_met_blocked_or_out_of_budget() -> Result<()> {
    let cases = [
        (working(|| call("update_goal", update(1, "complete"))), (Phase::Complete, 1)),
        (working(|| call("update_goal", update(1, "blocked"))), (Phase::Blocked, 3)),
        (working(|| call("update_goal", update(1, "pause"))), (Phase::OutOfBudget, 5)),
        (working(|| call("update_goal", update(7, "complete"))), (Phase::OutOfBudget, 5)),
        (working(|| call("create_goal", json!({ "objective": "More." }))), (Phase::OutOfBudget, 5)),
        (
            working(|| say("Not yet.")).plugin(Budget::per_session().steps(4)),
            (Phase::OutOfBudget, 2),
        ),
        (working(|| dsh_core::testing::fail(ErrorCode::Quota, "no money")), (Phase::Paused, 1)),
    ];
    for (builder, expected) in cases {
        let user = User::of(builder).await?;
        user.agent.run(create(5)).await?;
        assert_eq!(ended(&user).await, expected);
    }
    Ok(())
}

#[tokio::test]
async fn rounds_run_for_the_person_who_set_the_goal() -> Result<()> {
    let user = User::of(working(|| call("whose", "{}")).tool(whose)).await?;
    user.agent.run(create(1)).with(Customer(7)).await?;
    user.agent.idle().await?;
    assert_eq!(user.agent.history().await?.last().unwrap().text(), "7");
    Ok(())
}

#[tokio::test]
async fn a_cancel_pauses_it_and_only_a_person_has_it_go_on() -> Result<()> {
    let user = User::of(working(|| ScriptedReply::default().hang())).await?;
    user.command("/goal Brew tea.").await?;
    eventually(|| goals::of(&user.local()).unwrap().rounds == 1).await;
    user.agent.cancel().await?;
    assert_eq!(ended(&user).await, (Phase::Paused, 1));

    let user = user.resumed().await?.fork().await?;
    user.compact();
    assert_has(
        &user.news("runtime-context", "Hi").await,
        "goal-1, at revision 1, is paused: Brew tea.",
    );
    assert_eq!(ended(&user).await, (Phase::Paused, 1));
    assert_has(&user.command("/goal Resume").await?, "is active");
    eventually(|| goals::of(&user.local()).unwrap().rounds == 2).await;
    Ok(())
}

#[tokio::test]
async fn a_round_that_waits_is_dropped_if_its_goal_has_been_paused() -> Result<()> {
    let user = User::of(working(|| say("Not yet."))).await?;
    let held = user.local().maintain()?;
    user.command("/goal Brew tea.").await?;
    user.command("/goal pause").await?;
    drop(held);
    assert_eq!(ended(&user).await, (Phase::Paused, 0));
    assert!(user.agent.history().await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn it_replays_and_survives_crashes() -> Result<()> {
    let prompts = [
        create(2),
        line("update_goal", update(1, "resume")),
        line("update_goal", update(2, "complete")),
    ];
    replays_and_survives(&prompts, |it| it.plugin(goal_tools)).await
}

#[test]
fn it_unloads_without_a_trace() {
    unloads([goal_tools.into_plugin()], harness(), &[create(2)]);
}
