//! Parameters that the harness supplies.

use std::sync::Arc;

use dsh_core::cordis::CancelToken;
use dsh_core::prelude::*;
use dsh_core::session::{ErrorCode, LogEvent};
use dsh_core::testing::call;
use serde::{Deserialize, Serialize};

use super::support::*;

#[cordis::service(name = "place")]
struct Place(&'static str);

#[derive(Serialize, Deserialize)]
struct Customer(String);

impl PromptValue for Customer {
    const NAME: &'static str = "customer";
}

/// Needs a service.
#[tool]
async fn place(place: Inject<Place>) -> &'static str {
    place.0.0
}

/// Needs the host's value.
#[tool]
async fn number(State(number): State<u8>) -> u8 {
    *number
}

/// Needs the prompt's value.
#[tool]
async fn length(With(customer): With<Customer>) -> usize {
    customer.0.len()
}

/// Needs nothing.
#[tool]
async fn has(
    service: Option<Inject<Place>>,
    state: Option<State<u8>>,
    value: Option<With<Customer>>,
) -> [bool; 3] {
    [service.is_some(), state.is_some(), value.is_some()]
}

fn global_tools() -> dsh_core::HarnessBuilder {
    Harness::builder().tool(place).tool(number).tool(length).tool(has)
}

async fn calling_all(harness: dsh_core::HarnessBuilder) -> Rig {
    let calls = call("place", "").call("number", "").call("length", "").call("has", "");
    Rig::on(harness, calls, |harness| harness.agent("scripted/model")).await
}

#[tokio::test]
async fn what_is_present_is_supplied_and_hidden_from_the_model() {
    let rig = calling_all(global_tools().provide(Arc::new(Place("here"))).state(7_u8)).await;
    rig.agent.run("go").with(Customer("secret".into())).await.unwrap();
    assert_eq!(rig.answers().await, ["here", "7", "6", "[true,true,true]"].map(ok));
    let sent = json!(rig.model.requests()[1]);
    assert!(!sent.to_string().contains("secret"));
    for tool in sent["header"]["tools"].as_array().unwrap() {
        assert_eq!(tool["parameters"]["properties"], json!({}));
    }
}

#[tokio::test]
async fn what_is_missing_fails_the_call_unless_it_is_optional() {
    let unset = |why| {
        error(ErrorCode::ToolFailed, &format!("This tool is not set up, so it did not run: {why}."))
    };
    let expected = [
        unset("no plugin provides `place`"),
        unset("it needs `.state(…)` of `u8`"),
        unset("the prompt needs `.with(…)` of `customer`"),
        ok("[false,false,false]"),
    ];
    assert_eq!(calling_all(global_tools()).await.run().await, expected);
}

#[tokio::test]
async fn a_global_tool_gets_the_calling_agents_service_and_state() {
    let harness = global_tools().provide(Arc::new(Place("global"))).state(1_u8);
    let rig = Rig::on(harness, call("place", "").call("number", ""), |harness| {
        harness.agent("scripted/model").provide(Arc::new(Place("own"))).state(2_u8)
    });
    assert_eq!(rig.await.run().await, [ok("own"), ok("2")]);
}

#[tokio::test]
async fn the_model_cannot_fill_a_supplied_parameter() {
    let answers = run_tool(has(), call("has", json!({ "value": "admin" }))).await;
    assert_eq!(answers, [invalid("there is no argument `value`, only []")]);
}

#[tokio::test]
async fn a_closure_gets_its_call_its_agent_and_its_cancellation() {
    let body = |_: NoArgs, call: Call, agent: LocalAgent, token: CancelToken| async move {
        Ok(format!(
            "{} {} {} {}",
            call.name(),
            call.idempotency_key(),
            agent.id(),
            token.is_cancelled()
        ))
    };
    let calls = call("who", "").call("who", "");
    let rig = Rig::new(calls, |agent| agent.id("ada").tool(Tool::new("who", "", body))).await;
    let (answers, history) = (rig.run().await, rig.agent.history().await.unwrap());
    let created = rig.agent.header().created_at;
    let expected = history.get(1).unwrap().tool_calls();
    let expected = expected.map(|call| ok(&format!("who ada/{created}/{} ada false", call.id)));
    assert_eq!(answers, expected.collect::<Vec<_>>());
    assert_ne!(answers[0], answers[1]);
}

#[tokio::test(start_paused = true)]
async fn progress_reaches_the_run_thinned_and_never_the_model() {
    /// Reports.
    #[tool]
    async fn chatty(call: Call) {
        (0..500).for_each(|count| call.progress(format!("report {count}")));
        tokio::time::sleep(ms(250)).await;
        call.progress("report later");
    }
    let rig = Rig::new(call("chatty", ""), |agent| agent.tool(chatty)).await;
    rig.context().on(|finished: &dsh_core::tool::Finished| finished.progress("report too late"));
    let (mut run, mut reports) = (rig.agent.run("go"), Vec::new());
    while let Some(event) = run.next().await {
        if let RunEvent::ToolProgress(progress) = event {
            reports.push(progress.text);
        }
    }
    let expected = (0..100).map(|count| format!("report {count}")).chain(["report later".into()]);
    assert_eq!(reports, expected.collect::<Vec<_>>());
    assert!(!json!(rig.model.requests()[1]).to_string().contains("report "));
    let log = rig.agent.log().await.unwrap();
    assert_eq!(log.records().filter(|r| matches!(r.event, LogEvent::ToolProgress(_))).count(), 101);
}

#[tokio::test(start_paused = true)]
async fn a_provider_waits_for_the_call_that_took_its_service_until_the_deadline() {
    /// Lingers.
    #[tool]
    async fn linger(seconds: u64, place: Inject<Place>) -> &'static str {
        tokio::time::sleep(ms(seconds * 1000)).await;
        place.0.0
    }
    let gone = "The tool was unloaded. It may have done part of its work, so check before you try it again.";
    for (seconds, waited, answer) in [(3, 3, ok("Oslo")), (60, 10, error(ErrorCode::Aborted, gone))]
    {
        let rig =
            Rig::new(call("linger", json!({ "seconds": seconds })), |agent| agent.tool(linger))
                .await;
        let provided = rig.harness.context().provide(Arc::new(Place("Oslo"))).unwrap();
        let withdraw = async {
            let started = tokio::time::Instant::now();
            tokio::time::sleep(ms(1)).await;
            provided.dispose().await.unwrap();
            started.elapsed().as_secs()
        };
        assert_eq!(tokio::join!(rig.run(), withdraw), (vec![answer], waited));
    }
}
