//! Which calls overlap, and what keeps the model's order.

use dsh_core::prelude::*;
use dsh_core::tool::{Finished, PostExecute};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::time::sleep;

use super::support::*;

fn starts(trace: &Trace) -> Vec<u64> {
    trace.entries().iter().filter(|(what, _)| what.starts_with("start")).map(|e| e.1).collect()
}

#[tokio::test(start_paused = true)]
async fn an_exclusive_call_waits_for_earlier_ones_and_holds_back_later_ones() {
    let trace = Trace::new();
    let calls = naps([("par", 30), ("par", 10), ("one", 10), ("par", 10), ("par", 5)]);
    let rig = Rig::new(calls, |a| a.tools([trace.tool("par").parallel(), trace.tool("one")])).await;
    assert_eq!(rig.run().await, ["0", "1", "2", "3", "4"].map(ok));
    assert_eq!(starts(&trace), [0, 0, 30, 40, 40]);
}

#[tokio::test(start_paused = true)]
async fn ten_calls_run_at_once_and_any_that_ends_frees_a_place() {
    let trace = Trace::new();
    let calls = naps((0..12).map(|index| ("t", if index == 4 { 10 } else { 100 })));
    run_tool(trace.tool("t").read_only(), calls).await;
    assert_eq!(starts(&trace), [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 10, 100]);
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_parallel_test_fails_or_panics_runs_alone() {
    let trace = Trace::new();
    let tool = trace.tool("t").parallel_if(|arguments| {
        assert_ne!(arguments["tag"], "4");
        arguments["tag"] != "2"
    });
    let answers = run_tool(tool, naps([("t", 10); 6])).await;
    assert_eq!(answers, ["0", "1", "2", "3", "4", "5"].map(ok));
    assert_eq!(starts(&trace), [0, 0, 10, 20, 30, 40]);
}

/// Whether the call is parallel, and how long its policy, its body and its review take.
type Plan = (bool, [u64; 3]);

async fn check_batch(plans: Vec<Plan>, pool: usize) {
    let trace = Trace::new();
    let calls = plans.iter().map(|(parallel, ms)| (if *parallel { "par" } else { "one" }, ms[1]));
    let rig = Rig::new(naps(calls), |agent| {
        let agent = agent.tools([trace.tool("par").parallel(), trace.tool("one")]);
        agent.limits(move |limits| limits.parallel_calls = pool)
    });
    let (rig, own, delays) = (rig.await, trace.clone(), plans.clone());
    let stage = async move |name: &'static str, slot: usize, index: usize| {
        own.note(format!("{name} {index}"));
        if delays[index].1[slot] > 0 {
            sleep(ms(delays[index].1[slot])).await;
        }
        own.note(format!("{name} {index}"));
    };
    let (pre, post, own) = (stage.clone(), stage, trace.clone());
    rig.context().on(|call: PreExecute| async move {
        pre("pre", 0, tag(&call).parse().unwrap()).await;
        Ok(Verdict::Allow)
    });
    rig.context().on(|call: PostExecute, next: Next<PostExecute>| async move {
        post("post", 2, tag(&call).parse().unwrap()).await;
        next.run(call).await
    });
    rig.context().on(move |call: &Finished| own.note(format!("result {}", tag(call))));

    let order = || 0..plans.len();
    assert_eq!(rig.run().await, order().map(|i| ok(&i.to_string())).collect::<Vec<_>>());
    let entries: Vec<_> = trace.entries().into_iter().map(|(what, _)| what).collect();
    // A stage that notes both its ends shows by that it never overlaps itself.
    for (stage, notes) in [("pre", 2), ("start", 1), ("post", 2), ("result", 1)] {
        let seen: Vec<_> = entries.iter().filter(|e| e.starts_with(stage)).cloned().collect();
        let expected = order().flat_map(|index| vec![format!("{stage} {index}"); notes]);
        assert_eq!(seen, expected.collect::<Vec<_>>());
    }
    let at = |stage, index| entries.iter().position(|e| *e == format!("{stage} {index}")).unwrap();
    for index in order() {
        let running = (0..index).filter(|earlier| at("end", *earlier) > at("start", index));
        assert!(running.count() < pool);
        if index > 0 && !(plans[index].0 && plans[index - 1].0) {
            assert!(at("result", index - 1) < at("pre", index));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn only_the_bodies_of_neighbouring_parallel_calls_overlap(
        plans in prop::collection::vec((prop::bool::weighted(0.8), [0..2_u64, 0..20_u64, 0..3_u64]), 1..16),
        pool in 1..6_usize,
    ) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(check_batch(plans, pool));
    }
}
