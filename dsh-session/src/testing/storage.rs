use cordis::Result;
use futures_util::future::try_join_all;

use super::{World, same};
use crate::store::{Domain, Storage};

fn domain(name: &str, owner: Option<&str>) -> Domain {
    Domain { name: name.into(), owner: owner.map(Into::into) }
}

async fn swap(
    storage: &dyn Storage,
    domain: &Domain,
    key: &str,
    [old, new]: [Option<&str>; 2],
) -> Result<bool> {
    Ok(storage.swap(domain.clone(), key.into(), old.map(Into::into), new.map(Into::into)).await?)
}

/// Checks that a [`Storage`] keeps its promises. `one` and `other` reach the same empty storage, as two
/// processes would.
///
/// # Panics
/// At the first promise that is broken, which it names.
pub async fn check_storage(one: &dyn Storage, other: &dyn Storage) {
    let broken = |promise, error| panic!("the storage breaks the promise that {promise}: {error}");
    let checks = [
        ("a swap needs the present value", swaps(one, other).await),
        ("keys, domains and owners are told apart", names(one, other).await),
        ("of many swaps at once, one succeeds", races(one, other).await),
    ];
    for (promise, outcome) in checks {
        outcome.unwrap_or_else(|error| broken(promise, error));
    }
}

async fn swaps(one: &dyn Storage, other: &dyn Storage) -> Result<()> {
    let (notes, text) = (domain("notes", None), Some("\"a\\u0000\"\r\n '; -- \u{1f980}\n"));
    let steps = [
        ([None, None], true, None),
        ([text, None], false, None),
        ([None, text], true, text),
        ([None, Some("b")], false, text),
        ([None, None], false, text),
        ([Some("b"), None], false, text),
        ([text, Some("")], true, Some("")),
        ([Some(""), None], true, None),
    ];
    for (change, succeeds, then) in steps {
        same((change, swap(one, &notes, "key", change).await?), (change, succeeds))?;
        same(other.get(notes.clone(), "key".into()).await?.as_deref(), then)?;
    }
    same(other.keys(notes).await?.len(), 0)
}

async fn names(one: &dyn Storage, other: &dyn Storage) -> Result<()> {
    let long = "k".repeat(1024);
    let mut keys = ["", "a", "A", "a ", "../a", "\u{1f980}", &long, &long[1..]];
    keys.sort_unstable();
    let owners = [None, Some(""), Some("shared"), Some("Ann"), Some("ann")];
    for domain in owners.into_iter().flat_map(|owner| ["d", "D"].map(|name| domain(name, owner))) {
        for key in keys {
            same((&domain, swap(one, &domain, key, [None, Some(key)]).await?), (&domain, true))?;
        }
        let mut listed = other.keys(domain).await?;
        listed.sort_unstable();
        same(listed, keys)?;
    }
    Ok(())
}

async fn races(one: &dyn Storage, other: &dyn Storage) -> Result<()> {
    let counters = domain("counters", None);
    for change in [[None, Some("1")], [Some("1"), Some("2")], [Some("2"), None]] {
        let racers = [one, other].repeat(8).into_iter().map(|it| swap(it, &counters, "n", change));
        same(try_join_all(racers).await?.into_iter().filter(|won| *won).count(), 1)?;
    }
    Ok(())
}

pub(super) async fn values_are_kept(a: &World, b: &World) -> Result<()> {
    check_storage(&*a.sessions.storage(a.ctx()), &*b.sessions.storage(b.ctx())).await;
    Ok(())
}

pub(super) async fn erasure_takes_an_owners_values(
    a: &World,
    b: &World,
    holds: &impl AsyncFn(&str) -> Result<bool>,
) -> Result<()> {
    let storage = a.sessions.storage(a.ctx());
    let values = [(Some("zelda"), "of zelda"), (Some("Zelda"), "of another"), (None, "of no one")];
    for (owner, value) in values {
        swap(&*storage, &domain("diary", owner), "day", [None, Some(value)]).await?;
    }
    same(b.sessions.erase(b.ctx(), &"zelda".into()).await?, 0)?;
    for (owner, value) in values {
        let found = storage.get(domain("diary", owner), "day".into()).await?;
        same(found.as_deref(), (owner != Some("zelda")).then_some(value))?;
    }
    same(holds("of zelda").await?, false)
}
