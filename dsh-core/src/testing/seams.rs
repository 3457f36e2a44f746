//! The suites for the small seams.

use std::time::Duration;

use futures_util::future::try_join_all;

use crate::budget::{Ledger, Spend};
use crate::credentials::Credentials;

/// Checks that a [`Ledger`], which must be empty, keeps its contract.
///
/// # Panics
/// At the first rule that is broken, which it names.
pub async fn check_ledger(ledger: &dyn Ledger) {
    let add = async |account: &str, spend| {
        ledger.add(account, spend).await.unwrap_or_else(|error| panic!("the ledger fails: {error}"))
    };
    let one = Spend {
        steps: 1,
        tokens: 1 << 33,
        time: Duration::from_nanos(1_500),
        cost: 0.000_000_007.into(),
    };
    assert_eq!(
        add("owner:ann", Spend::default()).await,
        Spend::default(),
        "an unknown account is empty"
    );
    assert_eq!(add("owner:ann", one).await, one, "a total has all of a spend, exactly");
    for other in ["owner:Ann", "owner:ann ", "owner:", "owner:'; --/../\u{1f980}"] {
        assert_eq!(add(other, one).await, one, "{other:?} is an account of its own");
    }
    let totals = try_join_all((0..50).map(|_| ledger.add("owner:bob", one))).await;
    let mut steps = Vec::from_iter(totals.into_iter().flatten().map(|total| total.steps));
    steps.sort_unstable();
    assert_eq!(steps, Vec::from_iter(1..=50), "each of many changes at once counts, once");
}

/// Checks that [`Credentials`] keep their contract. `set` stores a name's value where they will find it.
///
/// # Panics
/// At the first rule that is broken, which it names.
pub async fn check_credentials(credentials: &dyn Credentials, set: impl AsyncFn(&str, &str)) {
    let get = async |name| match credentials.get(name).await {
        Ok(secret) => secret.map(|secret| secret.expose().to_owned()),
        Err(error) => panic!("the credentials fail: {error}"),
    };
    set("DSH_CHECK_API_KEY", "sk-first=/+$HOME#1").await;
    assert_eq!(
        get("DSH_CHECK_API_KEY").await.as_deref(),
        Some("sk-first=/+$HOME#1"),
        "a value is not changed"
    );
    assert_eq!(
        get("DSH_CHECK").await,
        None,
        "a name that is not set has no value, and is no error"
    );
    set("DSH_CHECK_API_KEY", "sk-second").await;
    assert_eq!(get("DSH_CHECK_API_KEY").await.as_deref(), Some("sk-second"), "a new value is seen");
}
