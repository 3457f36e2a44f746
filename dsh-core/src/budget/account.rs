//! Checking an agent's budgets and its ancestors', and counting against them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use dsh_session::{ErrorCode, Failure, Log, Message, ModelName, Request, Usage};

use super::purse::{books, charge, charge_parent, metered, pass_time_up, pay};
use super::{Budget, Gather, Per, Spend};
use crate::LocalAgent;
use crate::compaction::estimate_tokens;
use crate::model::Price;

/// How often a running turn looks at time that others may be spending too.
const LOOK_AGAIN: Duration = Duration::from_secs(5);

/// Whether anything that `agent` spends counts against a budget.
pub(crate) fn is_bound(agent: &LocalAgent) -> bool {
    agent.header().charged_as.is_some() || agent.context().has_listeners::<Gather>()
}

/// One budget, as it binds one agent.
struct Bond {
    budget: Arc<Budget>,
    /// The position in the line of the agent that it is for.
    holder: usize,
    /// Its account in the ledger, if it is shared.
    account: Option<String>,
}

impl Bond {
    fn limit(&self, what: &str) -> String {
        format!("{what} per {:?}", self.budget.per)
    }
}

/// The totals of shared accounts.
type Totals = BTreeMap<String, Spend>;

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
                    Per::Turn if !agent.session().read(Log::in_turn) => continue,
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

    fn now(&self) -> Duration {
        self.agent().context().runtime().elapsed()
    }

    pub(crate) fn start_clock(&self) {
        books(self.agent()).clock = Some(self.now());
    }

    pub(crate) fn stop_clock(&self) {
        self.charge_time().ok();
        books(self.agent()).clock = None;
    }

    /// Returns when the time of a budget is up, with the name of that limit.
    pub(crate) async fn time_up(&self) -> String {
        let (runtime, mut totals) = (self.agent().context().runtime(), Totals::new());
        let timed = || self.bonds.iter().filter_map(|bond| Some((bond, bond.budget.time?)));
        let shared = timed().any(|(bond, _)| bond.account.is_some() || bond.holder > 0);
        // A turn with no time for its first step is ended by that step, which hands its prompt back.
        let mut fresh = self.agent().session().read(|log| log.position().step == 0);
        loop {
            let first_to_end = |totals: &Totals| {
                let left = timed()
                    .map(|(bond, cap)| (cap.saturating_sub(self.spent(bond, totals).time), bond));
                left.min_by_key(|(left, _)| *left)
            };
            let Some((left, _)) = first_to_end(&totals) else {
                return std::future::pending().await;
            };
            if shared {
                self.charge_time().ok();
                // A ledger that is slow or down must not put off the caps that don't need it.
                totals = runtime
                    .timeout(left, self.settle())
                    .await
                    .and_then(Result::ok)
                    .unwrap_or(totals);
            }
            match first_to_end(&totals) {
                Some((Duration::ZERO, bond)) if !fresh => return bond.limit("time"),
                Some((left, _)) if !left.is_zero() && (!shared || left < LOOK_AGAIN) => {
                    runtime.sleep(left).await
                }
                _ => runtime.sleep(LOOK_AGAIN).await,
            }
            fresh = false;
        }
    }

    /// Fails with [`ErrorCode::Limit`] unless another step may open.
    pub(crate) async fn allow_step(&self) -> Result<(), Failure> {
        self.charge_time()?;
        self.allow(true).await
    }

    pub(crate) fn count_step(&self) {
        self.owe(Spend::STEP, |_| true);
    }

    pub(crate) fn require_price(&self, model: &ModelName) -> Result<(), Failure> {
        self.bonds.iter().find(|bond| bond.budget.cost.is_some()).map_or(Ok(()), |bond| {
            let message = format!(
                "there is a cap on {}, and the price of `{model}` is not known; \
                 give its provider a `ModelInfo` with one, or cap tokens instead",
                bond.limit("cost")
            );
            Err(Failure::new(ErrorCode::UnknownPrice, message))
        })
    }

    /// Fails with [`ErrorCode::Limit`] unless another request may be sent.
    pub(crate) async fn allow_request(&self) -> Result<(), Failure> {
        self.allow(false).await
    }

    async fn allow(&self, new_step: bool) -> Result<(), Failure> {
        let totals = self.settle().await?;
        let reached = |bond: &Bond| {
            Some(bond.limit(bond.budget.reached(&self.spent(bond, &totals), new_step)?))
        };
        self.bonds.iter().find_map(reached).map_or(Ok(()), |limit| Err(Failure::limit(limit)))
    }

    fn spent(&self, bond: &Bond, totals: &Totals) -> Spend {
        if let Some(account) = &bond.account {
            return totals.get(account).copied().unwrap_or_default();
        }
        let now = self.now();
        metered(&self.line[bond.holder], |books| {
            let mut spent = if matches!(bond.budget.per, Per::Turn) {
                books.meter.turn
            } else {
                books.meter.session
            };
            spent +=
                Spend { time: now.saturating_sub(books.clock.unwrap_or(now)), ..Spend::NOTHING };
            spent
        })
    }

    /// Counts an attempt whose `reported` usage is in the log. If the model was at work, `written` has the
    /// bytes that came. What the provider didn't count is then estimated, so that neither silence nor a
    /// cancel makes it free.
    pub(crate) fn count_attempt(
        &self,
        request: &Request,
        reported: Usage,
        written: Option<usize>,
        price: Option<Price>,
    ) {
        let mut whole = reported;
        if let Some(bytes) = written {
            let counted = |tokens: Option<u64>| tokens.filter(|tokens| *tokens > 0);
            whole.input_tokens =
                counted(whole.input_tokens).or_else(|| Some(estimate_input(request)));
            whole.output_tokens = counted(whole.output_tokens).or(Some(bytes.div_ceil(4) as u64));
        }
        if whole != reported {
            whole.cost = reported.cost.max(price.and_then(|price| price.of(&whole)));
            charge(self.agent(), Spend::from(whole).beyond(reported.into()), None).ok();
        }
        self.owe(whole.into(), |_| true);
    }

    fn accounts(&self, of: impl Fn(&Bond) -> bool) -> BTreeSet<&String> {
        self.bonds.iter().filter(|bond| of(bond)).filter_map(|bond| bond.account.as_ref()).collect()
    }

    fn owe(&self, spend: Spend, to: impl Fn(&String) -> bool) {
        for account in self.accounts(|_| true).into_iter().filter(|account| to(account)) {
            *books(self.agent()).owed.entry(account.clone()).or_default() += spend;
        }
    }

    fn charge_time(&self) -> Result<(), Failure> {
        let now = self.now();
        let since = books(self.agent()).clock.as_mut().map(|it| std::mem::replace(it, now));
        let spend = Spend { time: now.saturating_sub(since.unwrap_or(now)), ..Spend::NOTHING };
        // An ancestor that is running pays for the same time, into its own accounts and those above it.
        let running = self.line.iter().skip(1).position(|it| books(it).clock.is_some());
        let paid = self.accounts(|bond| running.is_some_and(|at| bond.holder > at));
        self.owe(spend, |account| !paid.contains(account));
        // A log is spared an event at each step unless time matters to it.
        let timed = |bond: &Bond| bond.account.is_none() && bond.budget.time.is_some();
        if spend != Spend::NOTHING && self.bonds.iter().any(timed) {
            charge(self.agent(), spend, None)?;
            pass_time_up(self.agent(), spend.time);
        }
        Ok(())
    }

    /// Passes on what the agent has spent. What can't be charged now stays owed.
    pub(crate) async fn settle(&self) -> Result<Totals, Failure> {
        for pair in self.line.windows(2) {
            charge_parent(&pair[0], &pair[1]).await?;
        }
        let mut accounts = BTreeSet::from_iter(books(self.agent()).owed.keys().cloned());
        accounts.extend(self.accounts(|_| true).into_iter().cloned());
        let mut totals = Totals::new();
        for account in accounts {
            let total = pay(self.agent(), &account).await?;
            totals.insert(account, total);
        }
        Ok(totals)
    }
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
