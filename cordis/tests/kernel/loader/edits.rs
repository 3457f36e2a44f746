//! Random edits under random schedules.

use std::collections::BTreeMap;

use cordis::loader::dump;
use cordis::testing::Simulator;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config as Cases, RngSeed};

use super::*;

/// Rows are drawn for the same few ids, so that one config is an edit of the last.
fn config() -> impl Strategy<Value = Value> {
    let numbers = vec![
        json!(0),
        json!(1),
        json!(2),
        json!(6),
        json!(7),
        json!({ "__jsExpr": "3" }),
        json!(13),
    ];
    let isolate =
        || select(vec![json!(null), json!(null), json!({ "db": true }), json!({ "db": "x" })]);
    let off = || prop::bool::weighted(0.15);
    let name = select(vec!["db", "user", "user", "made", "claim"]);
    let row = (name, select(numbers), isolate(), off(), off(), 0..3_usize);
    (prop::collection::vec(row, 0..5), [(isolate(), off(), off()), (isolate(), off(), off())])
        .prop_map(|(rows, groups)| {
            let mut lists = [(); 3].map(|()| Vec::new());
            let inject = |wanted: bool| wanted.then_some(["db"]);
            for (id, (name, number, isolate, disabled, needs, list)) in rows.into_iter().enumerate()
            {
                lists[list].push(json!({
                "id": format!("r{id}"), "name": name, "config": { "number": number },
                "isolate": isolate, "disabled": disabled, "inject": inject(needs && name != "db"),
            }));
            }
            for (at, (isolate, disabled, needs)) in groups.into_iter().enumerate().rev() {
                let group = json!({
                    "id": format!("g{at}"), "group": true, "config": lists[at + 1],
                    "isolate": isolate, "disabled": disabled, "inject": inject(needs),
                });
                lists[at].push(group);
            }
            json!(lists[0])
        })
}

/// The state of each fiber, and the plugins that run with what they have got.
fn picture(app: &App, running: &mut BTreeMap<String, i32>) -> (Vec<String>, BTreeMap<String, i32>) {
    for line in app.log.take() {
        *running.entry(line[1..].into()).or_default() += if line.starts_with('+') { 1 } else { -1 };
    }
    running.retain(|_, count| *count != 0);
    let fibers = app.root.fiber().inspect().fibers;
    let states = fibers
        .iter()
        .map(|it| format!("{} {} {:?}", it.depth, it.diagnosis.plugin, it.diagnosis.state));
    (sorted(states.collect()), running.clone())
}

proptest! {
    #![proptest_config(Cases { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Cases::default() })]

    #[test]
    fn any_edits_end_as_a_fresh_start_on_the_last_good_config(configs in prop::collection::vec(config(), 1..7), seed: u64) {
        let simulator = Simulator::new(seed);
        let (app, mut running, mut good) = (App::on(simulator.runtime()), BTreeMap::new(), "[]".to_owned());
        for config in configs.iter().map(Value::to_string) {
            match simulator.block_on(app.try_load(&config)).unwrap() {
                Ok(()) => good = config,
                Err(error) => prop_assert!(error.rollback.is_empty(), "{error}"),
            }
            let fresh = App::on(simulator.runtime());
            prop_assert!(simulator.block_on(fresh.try_load(&good)).unwrap().is_ok());
            prop_assert_eq!(picture(&app, &mut running), picture(&fresh, &mut BTreeMap::new()));
        }
        let rows = app.loader.rows();
        prop_assert_eq!(simulator.block_on(app.load(&dump(&rows))).unwrap(), NOTHING);
        prop_assert_eq!(app.loader.rows(), rows);
    }

    #[test]
    fn two_layers_are_their_concatenation(first in config(), second in config(), at in 0..5) {
        let a = format!("- {}\n", json!({ "insert": first }));
        let b = format!("- {}\n- {{ id: r{at}, disabled: true }}", json!({ "id": "g0", "config": second[0]["config"].as_array() }));
        let compose = |source| Catalogue::new().compose(&source).ok();
        prop_assert_eq!(compose(Source::empty().patch("a", &*a).patch("b", &*b)), compose(Source::empty().patch("both", a + &b)));
    }
}
