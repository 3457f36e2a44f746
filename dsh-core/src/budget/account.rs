//! Checking an agent's budgets and its ancestors', and charging them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use dsh_session::{ErrorCode, Failure, LogEvent, Message, ModelName, Request, Usage};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::meter::Meter;
use super::{Budget, Charge, Gather, Ledger, Per, Spend};
use crate::LocalAgent;
use crate::compaction::estimate_tokens;
use crate::model::Price;

/// An agent's part of the accounts. It is empty until a budget applies.
#[derive(Debug, Default)]
pub(crate) struct Purse(Mutex<Option<Box<Books>>>);

#[derive(Debug, Default)]
struct Books {
    meter: Meter,
    /// While a turn runs, the time up to which it has been charged.
    clock: Option<Duration>,
    /// What the ledger has yet to hear, by account.
    owed: BTreeMap<String, Spend>,
}

impl Purse {
    fn books(&self) -> MappedMutexGuard<'_, Books> {
        MutexGuard::map(self.0.lock(), |books| &mut **books.get_or_insert_default())
    }
}

/// Whether anything that `agent` spends counts against a budget.
pub(crate) fn is_bound(agent: &LocalAgent) -> bool {
    agent.header().charges_parent || agent.context().has_listeners::<Gather>()
}

/// One budget, as it binds one agent.
struct Bond {
    budget: Arc<Budget>,
    /// The position in the line of the agent that it is for.
    holder: usize,
    /// Its account in the ledger, if it is shared.
    account: Option<String>,
}

/// All the budgets that bind an agent at one moment.
pub(crate) struct Account {
    /// The agent, and then each ancestor that it counts against.
    line: Vec<LocalAgent>,
    bonds: Vec<Bond>,
}

impl Account {
    /// `None` if no budget binds `agent`.
    pub(crate) fn of(agent: &LocalAgent) -> Result<Option<Self>, Failure> {
        if !is_bound(agent) {
            return Ok(None);
        }
        let (mut line, mut bonds, mut next) = (Vec::new(), Vec::new(), Some(agent.clone()));
        while let Some(agent) = next {
            let gather = Gather::default();
            agent.context().emit(&gather);
            for budget in gather.0.into_inner() {
                let account = match &budget.per {
                    Per::Key(name, key) => {
                        let Some(key) = key(&agent) else { continue };
                        Some(format!("{name}:{key}"))
                    }
                    Per::Turn | Per::Session => None,
                };
                bonds.push(Bond { budget, holder: line.len(), account });
            }
            next = agent.paying_parent()?;
            line.push(agent);
        }
        Ok(Some(Self { line, bonds }))
    }

    fn agent(&self) -> &LocalAgent {
        &self.line[0]
    }

    /// Starts the clock of a turn. Returns how long it may run, and the name of that limit.
    pub(crate) async fn start_turn(&self) -> Result<Option<(Duration, String)>, Failure> {
        self.agent().purse().books().clock = Some(self.agent().context().runtime().elapsed());
        let left = self.settle().await?.into_iter().filter_map(|(bond, spent)| {
            Some((bond.budget.time?.saturating_sub(spent.time), bond.limit("time")))
        });
        Ok(left.min())
    }

    pub(crate) fn stop_clock(&self) {
        self.agent().purse().books().clock = None;
    }

    /// Fails with [`ErrorCode::Limit`] unless another step may open.
    pub(crate) async fn allow_step(&self) -> Result<(), Failure> {
        self.allow(true).await
    }

    pub(crate) fn count_step(&self) {
        self.owe(Spend::STEP);
    }

    /// Fails with [`ErrorCode::Limit`] unless another request may be sent.
    pub(crate) async fn allow_request(
        &self,
        model: &ModelName,
        priced: bool,
    ) -> Result<(), Failure> {
        if let Some(bond) = self.bonds.iter().find(|bond| !priced && bond.budget.cost.is_some()) {
            let message = format!(
                "there is a cap on {}, and the price of `{model}` is not known; \
                 give its provider a `ModelInfo` with one, or cap tokens instead",
                bond.limit("cost")
            );
            return Err(Failure::new(ErrorCode::UnknownPrice, message));
        }
        self.allow(false).await
    }

    async fn allow(&self, new_step: bool) -> Result<(), Failure> {
        let mut spent = self.settle().await?.into_iter();
        let reached = spent
            .find_map(|(bond, spent)| Some(bond.limit(bond.budget.reached(&spent, new_step)?)));
        reached.map_or(Ok(()), |limit| Err(Failure::limit(limit)))
    }

    /// Counts an attempt whose `reported` usage is in the log. If the model wrote `bytes` and the provider
    /// didn't count them, they are estimated, so that neither silence nor a cancel makes them free.
    pub(crate) fn count_attempt(
        &self,
        request: &Request,
        reported: Usage,
        bytes: usize,
        price: Option<Price>,
    ) {
        let mut whole = reported;
        if bytes > 0 {
            let counted = |tokens: Option<u64>| tokens.filter(|tokens| *tokens > 0);
            whole.input_tokens =
                counted(whole.input_tokens).or_else(|| Some(estimate_input(request)));
            whole.output_tokens = counted(whole.output_tokens).or(Some(bytes.div_ceil(4) as u64));
        }
        if whole != reported {
            whole.cost = reported.cost.max(price.and_then(|price| price.of(&whole)));
            charge(self.agent(), Spend::from(whole).beyond(reported.into()), None).ok();
        }
        self.owe(whole.into());
    }

    fn owe(&self, spend: Spend) {
        let mut accounts: Vec<_> = self.bonds.iter().filter_map(|it| it.account.as_ref()).collect();
        accounts.sort();
        accounts.dedup();
        let owed = &mut self.agent().purse().books().owed;
        accounts.into_iter().for_each(|account| *owed.entry(account.clone()).or_default() += spend);
    }

    /// Passes on what the agent has spent. Returns each bond with what counts against it.
    async fn settle(&self) -> Result<Vec<(&Bond, Spend)>, Failure> {
        self.charge_time()?;
        for pair in self.line.windows(2) {
            charge_parent(&pair[0], &pair[1]).await?;
        }
        let shared = self.pay_ledger().await?;
        let spent = self.bonds.iter().map(|bond| {
            let holder = &self.line[bond.holder];
            let spent = match (&bond.account, &bond.budget.per) {
                (Some(account), _) => shared.get(account).copied().unwrap_or_default(),
                (None, Per::Turn) => with_running_time(holder, |meter| meter.turn),
                (None, _) => with_running_time(holder, |meter| meter.session),
            };
            (bond, spent)
        });
        Ok(spent.collect())
    }

    /// Charges the ledger and the parents. What can't be charged now stays owed.
    pub(crate) async fn pass_on(&self) {
        self.settle().await.ok();
    }

    fn charge_time(&self) -> Result<(), Failure> {
        let now = self.agent().context().runtime().elapsed();
        let since =
            self.agent().purse().books().clock.as_mut().map(|it| std::mem::replace(it, now));
        let spend = Spend { time: now.saturating_sub(since.unwrap_or(now)), ..Spend::NOTHING };
        self.owe(spend);
        // A log is spared an event at each step unless time matters to it.
        let timed = |bond: &Bond| bond.account.is_none() && bond.budget.time.is_some();
        if spend != Spend::NOTHING && self.bonds.iter().any(timed) {
            charge(self.agent(), spend, None)?;
        }
        Ok(())
    }

    async fn pay_ledger(&self) -> Result<BTreeMap<String, Spend>, Failure> {
        let (purse, mut totals) = (self.agent().purse(), BTreeMap::new());
        let failed = |why: &dyn std::fmt::Display| {
            Failure::new(ErrorCode::Plugin, format!("a shared budget can't be checked: {why}"))
        };
        // Each account that binds it is among these, since time was just added to all of them.
        let accounts: Vec<_> = purse.books().owed.keys().cloned().collect();
        for account in accounts {
            let ledger = self.agent().context().get::<dyn Ledger>();
            let ledger = ledger.ok_or_else(|| failed(&"no `Ledger` is provided"))?;
            let spend = purse.books().owed.remove(&account).unwrap_or_default();
            let mut debt = Debt { purse, account: &account, spend };
            let total = ledger.add(&account, spend).await.map_err(|error| failed(&error))?;
            debt.spend = Spend::NOTHING;
            drop(debt);
            totals.insert(account, total);
        }
        Ok(totals)
    }
}

/// A payment under way. If it fails or is dropped, it is owed again.
struct Debt<'a> {
    purse: &'a Purse,
    account: &'a str,
    spend: Spend,
}

impl Drop for Debt<'_> {
    fn drop(&mut self) {
        if self.spend != Spend::NOTHING {
            *self.purse.books().owed.entry(self.account.to_owned()).or_default() += self.spend;
        }
    }
}

impl Bond {
    fn limit(&self, what: &str) -> String {
        format!("{what} per {:?}", self.budget.per)
    }
}

fn metered<R>(agent: &LocalAgent, read: impl FnOnce(&Books) -> R) -> R {
    agent.session().read(|log| {
        let mut books = agent.purse().books();
        books.meter.catch_up(log);
        read(&books)
    })
}

fn with_running_time(agent: &LocalAgent, read: fn(&Meter) -> Spend) -> Spend {
    let now = agent.context().runtime().elapsed();
    let (mut spent, since) = metered(agent, |books| (read(&books.meter), books.clock));
    spent.time = spent.time.saturating_add(now.saturating_sub(since.unwrap_or(now)));
    spent
}

fn charge(agent: &LocalAgent, spend: Spend, child: Option<&LocalAgent>) -> Result<(), Failure> {
    let event = LogEvent::custom(&Charge { spend, child: child.map(|child| child.id().clone()) });
    agent.session().append(event.map_err(|error| Failure::new(ErrorCode::Plugin, error))?)?;
    Ok(())
}

async fn charge_parent(child: &LocalAgent, parent: &LocalAgent) -> Result<(), Failure> {
    // The time that a child takes is time that its parent's own clock shows.
    let spend = Spend { time: Duration::ZERO, ..metered(child, |books| books.meter.session) };
    let known = metered(parent, |books| books.meter.children.get(child.id()).copied());
    if spend != known.unwrap_or_default() {
        let hold = parent.session().hold().await?;
        charge(parent, spend, Some(child))?;
        drop(hold);
        parent.session().flush().await?;
        parent.session().release().await?;
    }
    Ok(())
}

fn estimate_input(request: &Request) -> u64 {
    #[derive(Clone, Default)]
    struct Estimate(u64);

    let push =
        |Estimate(sum): &mut Estimate, message: &Arc<Message>| *sum += estimate_tokens(message);
    let mut estimate = request.history().fold("", push);
    request.extra().iter().for_each(|message| push(&mut estimate, message));
    estimate.0 + serde_json::to_vec(request.header()).map_or(0, |header| header.len() as u64 / 4)
}
