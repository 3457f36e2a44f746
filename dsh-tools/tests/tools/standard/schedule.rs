use dsh_tools::schedule_tools;

use super::*;

async fn after(seconds: u64, user: &User) -> usize {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
    user.told("schedule").len()
}

#[tokio::test(start_paused = true)]
async fn reminders_come_on_time_keep_their_phase_and_make_up_for_missed_runs_once() -> Result<()> {
    let user = User::of(harness().runtime(Clock::running()).plugin(schedule_tools)).await?;
    let create = async |arguments| user.ok("schedule_create", arguments).await;
    assert_eq!(
        create(json!({ "prompt": "Pour.", "after_seconds": 100 })).await,
        "schedule-1 is set."
    );
    create(json!({ "prompt": "Sip.", "every_seconds": 1000 })).await;
    create(json!({ "prompt": "Rinse.", "at": "2031-01-01T01:05[Europe/Oslo]" })).await;
    create(json!({ "prompt": "Never.", "at": "2031-01-01T00:06:00Z" })).await;
    user.ok("schedule_delete", json!({ "id": "schedule-4" })).await;
    assert_eq!(
        [
            after(99, &user).await,
            after(2, &user).await,
            after(200, &user).await,
            after(700, &user).await
        ],
        [0, 1, 2, 3]
    );
    assert_has(&user.told("schedule")[1], "Rinse.");

    user.agent.dispose().await?;
    tokio::time::sleep(Duration::from_secs(5500)).await;
    let user = user.resumed().await?;
    assert_eq!(after(2, &user).await, 4);
    assert_eq!(
        user.ok("schedule_list", json!({})).await,
        "schedule-2 at 2031-01-01T01:56:40Z, and every 1000 s: Sip.\n"
    );
    assert_eq!([after(490, &user).await, after(10, &user).await], [4, 5]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_reminder_keeps_no_agent_open_and_follows_its_plugin_through_a_reload() -> Result<()> {
    let user = User::of(harness().runtime(Clock::running())).await?;
    let plugin = user.harness.context().plugin(schedule_tools);
    plugin.ready().await?;
    user.ok("schedule_create", json!({ "prompt": "Sip.", "every_seconds": 300 })).await;
    plugin.dispose().await?;
    assert_eq!(after(400, &user).await, 0);
    user.harness.context().plugin(schedule_tools).ready().await?;
    assert_eq!(after(2, &user).await, 1);
    drop(user.agent);
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(user.harness.agents().list().is_empty());
    Ok(())
}

#[tokio::test]
async fn a_bad_time_is_explained() -> Result<()> {
    let user = User::of(harness().plugin(schedule_tools)).await?;
    for (mut arguments, saying) in [
        (json!({}), "exactly one"),
        (json!({ "after_seconds": 1, "every_seconds": 300 }), "exactly one"),
        (json!({ "every_seconds": 299 }), "300 seconds"),
        (json!({ "at": "2091-01-01T09:00" }), "an offset or a zone"),
        (json!({ "at": "1960-01-01T09:00Z" }), "That is past"),
    ] {
        arguments["prompt"] = "Sip.".into();
        user.fails("schedule_create", arguments, saying).await;
    }
    user.fails("schedule_delete", json!({ "id": "schedule-1" }), "no reminder").await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_crash_at_any_point_of_a_delivery_leaves_one() -> Result<()> {
    let start = || harness().runtime(Clock::running()).plugin(schedule_tools);
    let first = User::of(start()).await?;
    first.ok("schedule_create", json!({ "prompt": "Pour.", "after_seconds": 5 })).await;
    let set = first.agent.log().await?.len();
    assert_eq!(after(10, &first).await, 1);
    let whole = first.agent.export().await?;
    for len in set..=whole.len() {
        let harness = start().start().await?;
        harness.import_session(&whole.prefix(len).unwrap(), None).await?;
        let user = User { agent: harness.agent(MODEL).open(first.agent.id()).await?, harness };
        user.agent.proceed().await?;
        assert_eq!(after(10, &user).await, 1, "after {len} events");
    }
    Ok(())
}

fn prompts() -> [String; 3] {
    let create = line("schedule_create", json!({ "prompt": "Sip.", "every_seconds": 300 }));
    [
        create,
        line("schedule_list", json!({})),
        line("schedule_delete", json!({ "id": "schedule-1" })),
    ]
}

#[tokio::test]
async fn it_replays_and_survives_crashes() -> Result<()> {
    replays_and_survives(&prompts(), |it| it.plugin(schedule_tools)).await
}

#[test]
fn it_unloads_without_a_trace() {
    unloads([schedule_tools.into_plugin()], harness(), &prompts());
}
