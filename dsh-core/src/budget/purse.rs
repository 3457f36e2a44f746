//! One agent's books, and passing what it spends on to its parent and the ledger.

use std::collections::BTreeMap;
use std::time::Duration;

use dsh_session::{ErrorCode, Failure, LogEvent};
use futures_util::FutureExt;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::meter::Meter;
use super::{Charge, Ledger, Spend};
use crate::LocalAgent;

const LEDGER_TIMEOUT: Duration = Duration::from_secs(30);

/// It is empty until a budget applies.
#[derive(Debug, Default)]
pub(crate) struct Purse(Mutex<Option<Box<Books>>>);

#[derive(Debug, Default)]
pub(super) struct Books {
    pub(super) meter: Meter,
    /// While a turn runs, the time up to which it has been charged.
    pub(super) clock: Option<Duration>,
    /// Time that its parent has yet to hear of.
    pub(super) time_owed: Duration,
    /// What the ledger has yet to hear, by account.
    pub(super) owed: BTreeMap<String, Spend>,
}

pub(super) fn books(agent: &LocalAgent) -> MappedMutexGuard<'_, Books> {
    MutexGuard::map(agent.purse().0.lock(), |books| &mut **books.get_or_insert_default())
}

pub(super) fn metered<R>(agent: &LocalAgent, read: impl FnOnce(&Books) -> R) -> R {
    agent.session().read(|log| {
        let mut books = books(agent);
        books.meter.catch_up(log);
        read(&books)
    })
}

pub(super) fn charge(
    agent: &LocalAgent,
    spend: Spend,
    child: Option<String>,
) -> Result<(), Failure> {
    let event = LogEvent::custom(&Charge { spend, child });
    agent.session().append(event.map_err(|error| Failure::new(ErrorCode::Plugin, error))?)?;
    Ok(())
}

pub(super) async fn charge_parent(child: &LocalAgent, parent: &LocalAgent) -> Result<(), Failure> {
    let name = child.header().charged_as.clone().unwrap_or_default();
    let total = Spend { time: Duration::ZERO, ..metered(child, |books| books.meter.session) };
    let known = metered(parent, |books| books.meter.children.get(&name).copied());
    let more = total != known.unwrap_or_default();
    if !more && books(child).time_owed.is_zero() {
        return Ok(());
    }
    let hold = parent.session().hold().await?;
    if more {
        charge(parent, total, Some(name))?;
    }
    let time = std::mem::take(&mut books(child).time_owed);
    if !time.is_zero() {
        charge(parent, Spend { time, ..Spend::NOTHING }, None)?;
        pass_time_up(parent, time);
    }
    drop(hold);
    parent.session().flush().await?;
    Ok(parent.session().release().await?)
}

/// A parent that is running has the same time on its own clock.
pub(super) fn pass_time_up(agent: &LocalAgent, time: Duration) {
    if agent.paying_parent().is_ok_and(|it| it.is_some_and(|parent| books(&parent).clock.is_none()))
    {
        books(agent).time_owed += time;
    }
}

/// Pays what `agent` owes to `account`, and returns its total.
pub(super) async fn pay(agent: &LocalAgent, account: &str) -> Result<Spend, Failure> {
    let failed = |why: &dyn std::fmt::Display| {
        Failure::new(ErrorCode::Plugin, format!("a shared budget can't be checked: {why}"))
    };
    let ctx = agent.context();
    let ledger = ctx.get::<dyn Ledger>().ok_or_else(|| failed(&"no `Ledger` is provided"))?;
    let spend = books(agent).owed.remove(account).unwrap_or_default();
    let (payer, account) = (agent.clone(), account.to_owned());
    let mut payment = Box::pin(async move {
        let paid = ledger.add(&account, spend).await;
        paid.inspect_err(|_| *books(&payer).owed.entry(account).or_default() += spend)
    });
    let paid = match (&mut payment).now_or_never() {
        Some(paid) => paid,
        // If a cancel dropped the payment, no one would know whether it was made.
        None => {
            let (sender, paid) = futures_channel::oneshot::channel();
            ctx.spawn(async move { drop(sender.send(payment.await)) }).label("charge the ledger");
            let paid = ctx.runtime().timeout(LEDGER_TIMEOUT, paid).await.and_then(Result::ok);
            paid.ok_or_else(|| failed(&"the ledger did not answer"))?
        }
    };
    paid.map_err(|error| failed(&error))
}
