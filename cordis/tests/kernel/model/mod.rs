//! Random sequences of operations, under random schedules, against a sequential model.
//!
//! Start with [`spec`], the model. [`case`] generates sequences, [`world`] and [`events`] carry them
//! out, [`record`] checks each moment, and [`audit`] checks the kernel whenever it has settled.
//!
//! `CORDIS_MODEL_CASES` sets the number of sequences. A failure prints the shortest one found.

mod audit;
mod case;
mod events;
mod plugin;
mod record;
mod run;
mod spec;
mod world;

use std::cell::RefCell;

use proptest::prop_assert;
use proptest::test_runner::{Config, RngAlgorithm, TestError, TestRng, TestRunner};

use record::Coverage;

const QUICK: u32 = 4000;

/// Each must come up, or the test would pass for want of trying.
const SITUATIONS: &[&str] = &[
    "bail to several",
    "bound under a label",
    "disposer's failure at the caller",
    "emit to several",
    "failed disposer",
    "failed listener",
    "failed setup",
    "failed, then pending",
    "listener in another scope",
    "listener removed before its turn",
    "once listener called",
    "optional absent in a cycle",
    "optional bound",
    "panic",
    "parallel to several",
    "pending: cycle",
    "pending: isolated",
    "pending: not provided",
    "pending: provider failed",
    "pending: through another",
    "registration refused",
    "reload",
    "request from a disposer",
    "request from a listener",
    "request from a setup",
    "request while unloading",
    "second provider",
    "serial to several",
    "stale during setup",
    "unload waits for a listener",
    "update refused",
    "wait on itself refused",
    "waterfall to several",
    "withdrawn while in use",
];

#[test]
fn the_kernel_agrees_with_the_model() {
    let cases = std::env::var("CORDIS_MODEL_CASES").map_or(QUICK, |it| it.parse().unwrap());
    let config =
        Config { cases, failure_persistence: None, max_shrink_iters: 2000, ..Config::default() };
    let seed = TestRng::from_seed(RngAlgorithm::XorShift, b"the cordis model");
    let coverage = RefCell::new(Coverage::new());
    let result = TestRunner::new_with_rng(config, seed).run(&case::cases(), |case| {
        let violations = run::run(&case, &mut coverage.borrow_mut(), false);
        prop_assert!(violations.is_empty(), "{}", violations[0]);
        Ok(())
    });

    let mut coverage = coverage.into_inner();
    if let Err(TestError::Fail(reason, case)) = &result {
        run::run(case, &mut coverage, true);
        panic!("{reason}\n{case:?}");
    }
    result.unwrap();
    println!("{cases} sequences reached {coverage:#?}");
    for situation in SITUATIONS.iter().filter(|_| cases >= QUICK) {
        let count = coverage.get(situation).copied().unwrap_or(0);
        assert!(count >= 5, "only {count} of `{situation}`");
    }
}
