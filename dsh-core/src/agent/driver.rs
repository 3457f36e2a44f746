//! The task that runs an agent's turns. An idle agent has none.

use std::collections::HashSet;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;

use cordis::Registered;
use dsh_session::event::{
    EndReason, InboxClaimed, Park, Queue, Removal, RequestFailed, TurnPark, TurnRestart, TurnStart,
};
use dsh_session::store::StoreError;
use dsh_session::{ErrorCode, Failure, LogError, LogEvent, MessageId, Queued, Transaction};
use futures_util::FutureExt;
use futures_util::future::{Either, select};
use tracing::{Instrument, Span};

use super::commands::stop_turn;
use super::live::{Control, Live, next_step_input};
use super::{Agent, AgentFailed, LocalAgent, Status, StatusChanged};
use crate::budget::account::Account;
use crate::tool::batch::{self, Mode};
use crate::trace;
use crate::turn::{Halt, Loop, Turn, TurnState, plugin_failure, remove_claimed};

impl Live {
    /// A turn is due, or one is open and not parked.
    fn has_work(&self, log: &Transaction<'_>, control: &mut Control) -> bool {
        let due = log.open_turn().map_or(log.inbox().wakes(), |turn| turn.parked.is_none());
        let barred = self.closing.is_cancelled() || self.services.draining.is_cancelled();
        control.held_back = due && control.maintainers > 0;
        due && !barred && !control.held_back && log.is_writer()
    }
}

impl Agent {
    /// Starts the driver if there is work and none runs. Returns whether it did.
    pub(super) fn wake(&self) -> bool {
        let live = &self.0.live;
        let start = live.session.transact(|log| {
            let mut control = live.control.lock();
            let start = !control.has_driver && live.has_work(log, &mut control);
            if start {
                (control.has_driver, control.status) = (true, Status::Running);
            }
            start
        });
        if start {
            let driver = Driver {
                agent: self.to_local(),
                retried: HashSet::new(),
                diverged: false,
                done: false,
            };
            live.scope.spawn(driver.run()).label("turns");
        }
        start
    }
}

struct Driver {
    agent: LocalAgent,
    /// Prompts that a turn of this driver has claimed. One that returns is not tried again before
    /// those behind it, which it would otherwise hold up for ever.
    retried: HashSet<MessageId>,
    /// The last run of the loop left the logged path.
    diverged: bool,
    done: bool,
}

/// How a turn is taken up.
enum Start {
    Fresh,
    Replay,
    Restart(TurnRestart),
    /// It is only to be ended.
    Close,
}

impl Driver {
    async fn run(mut self) {
        while !self.done {
            self.announce(Status::Running);
            if let Err(failure) = self.work().await {
                // Only a session that was closed or taken over under the agent gets here.
                self.report(failure);
                return;
            }
            self.announce(Status::Idle);
            // Input may have come since the last look, or from a listener of that announcement.
            let live = self.agent.live();
            self.done = live.session.transact(|log| {
                let mut control = live.control.lock();
                let more = live.has_work(log, &mut control);
                control.has_driver = more;
                control.pause &= control.has_driver;
                !control.has_driver
            });
        }
    }

    fn announce(&self, status: Status) {
        self.agent.live().control.lock().status = status;
        self.agent.context().emit(&StatusChanged { agent: self.agent.clone(), status });
    }

    fn report(&self, failure: Failure) {
        self.agent.context().emit(&AgentFailed { agent: self.agent.clone(), failure });
    }

    async fn work(&mut self) -> Result<(), Failure> {
        let agent = self.agent.clone();
        let session = agent.session();
        self.retried.clear();
        loop {
            let pass = agent.live().closing.until_cancelled(agent.services().gate.pass()).await;
            let body = agent.services().loops.find(agent.context());
            drop(pass);
            let Some((mut turn, state, start)) =
                session.transact(|log| self.begin(log, body.as_deref()))?
            else {
                return Ok(());
            };
            let span = trace::turn(&agent, self.caller_of(&turn).as_deref());
            let running = run_loop(body, start, &mut turn, &state);
            let ran = within_budget(&state, pin!(running)).instrument(span.clone()).await;
            if turn.stopped_short() {
                state.signal(Halt::Diverged);
            }
            let reason = match ran {
                Ok(()) => turn.reason(),
                Err(Failure { limit: Some(limit), .. }) => EndReason::Limit { limit: limit.into() },
                Err(failure) => EndReason::Error { failure },
            };
            let ended = session.transact(|log| self.conclude(log, &state, reason))?;
            trace::turn_ended(&span, ended.as_ref());
            drop(span);
            let stored = async { session.flush().await.and(session.release().await) }.await;
            match (ended, stored) {
                _ if session.is_fenced() => {
                    return Err(StoreError::Fenced(agent.id().clone()).into());
                }
                (Some(EndReason::Error { failure }), _) => self.report(failure),
                (_, Err(error)) => self.report(error.into()),
                _ => {}
            }
        }
    }

    fn caller_of(&self, turn: &Turn) -> Option<Arc<Span>> {
        let (prompt, control) = (turn.prompt()?, self.agent.live().control.lock());
        control
            .callers
            .iter()
            .rev()
            .find_map(|(id, span)| span.upgrade().filter(|_| *id == prompt.id))
    }

    /// Takes up the open turn, or opens one if one is due.
    fn begin(
        &mut self,
        log: &mut Transaction<'_>,
        body: Option<&Loop>,
    ) -> Result<Option<(Turn, Arc<TurnState>, Start)>, LogError> {
        let live = self.agent.live();
        let mut control = live.control.lock();
        if !live.has_work(log, &mut control) {
            return Ok(None);
        }
        let diverged = std::mem::take(&mut self.diverged);
        let running = body.map(Loop::identity).unwrap_or_default();
        let (prompt, start) = match log.open_turn() {
            None => (self.open_turn(log, running)?, Start::Fresh),
            Some(open) if open.stop.is_some() => (open.prompt.clone(), Start::Close),
            Some(open) if diverged || open.running != running => {
                (open.prompt.clone(), Start::Restart(running))
            }
            Some(open) => (open.prompt.clone(), Start::Replay),
        };
        // Only the prompt's own values count, so that other input can't lend it an identity.
        let values = prompt.as_ref().map(|prompt| prompt.values.clone()).unwrap_or_default();
        // A prompt that is not claimed by its turn's end would get another.
        let stop = log.open_turn().and_then(|open| open.stop.as_ref());
        if stop.is_none_or(|reason| *reason == EndReason::Interrupted) {
            self.retried.retain(|id| log.inbox().get(id).is_some());
            self.retried.extend(prompt.iter().map(|prompt| prompt.message.id.clone()));
            claim_first_input(log, prompt.as_ref(), &values)?;
        }
        if let Some(request) = log.open_turn().and_then(|open| open.streaming) {
            let failure = Failure::new(ErrorCode::Interrupted, "the process stopped in mid-reply");
            let failed = RequestFailed { request, failure, usage: Default::default() };
            log.append(LogEvent::RequestError(failed.into()))?;
        }
        let state = Arc::new(TurnState::new(self.agent.clone(), live.closing.child(), values));
        control.turn = Some(state.clone());
        let (number, prompt) = (log.position().turn, prompt.map(|prompt| prompt.message));
        Ok(Some((Turn::new(state.clone(), number, prompt, body.cloned()), state, start)))
    }

    /// Returns its prompt: one next-turn message, or else the first steering.
    fn open_turn(
        &self,
        log: &mut Transaction<'_>,
        TurnRestart { loop_name, loop_version }: TurnRestart,
    ) -> Result<Option<Queued>, LogError> {
        let inbox = log.inbox();
        let next = inbox.waiting(Queue::NextTurn).find(|it| !self.retried.contains(&it.message.id));
        let queued = next.or_else(|| inbox.waiting(Queue::NextStep).find(|it| it.wakes)).cloned();
        let (turn, prompt) =
            (log.position().turn + 1, queued.as_ref().map(|it| it.message.id.clone()));
        log.append(LogEvent::TurnStart(TurnStart { turn, loop_name, loop_version, prompt }))?;
        Ok(queued)
    }

    /// Parks the turn, leaves it open or ends it, now that its loop is gone. Returns the reason with which
    /// it ended.
    fn conclude(
        &mut self,
        log: &mut Transaction<'_>,
        state: &TurnState,
        reason: EndReason,
    ) -> Result<Option<EndReason>, LogError> {
        let mut control = self.agent.live().control.lock();
        control.turn = None;
        let stop = log.open_turn().and_then(|turn| turn.stop.clone());
        let Some(halt) = state.halt_reason().filter(|_| stop.is_none()) else {
            let reason = stop.unwrap_or(reason);
            if reason == EndReason::Completed {
                // A loop that opened no step has dealt with its prompt in some way of its own.
                remove_claimed(log, Removal::Handled, |id| self.retried.contains(id))?;
            } else if matches!(reason, EndReason::Error { .. } | EndReason::Limit { .. })
                && log.in_step()
            {
                // A log that is cut after the step's end must still show that the turn has failed.
                stop_turn(log, reason.clone())?;
            }
            return log.end_turn(reason.clone()).map(|()| Some(reason));
        };
        // Side requests that the loop spawned must not outlive it.
        state.token.cancel();
        self.diverged = halt == Halt::Diverged;
        let unanswered = |id: &_| log.asks().any(|ask| ask.id == *id);
        let why = match halt {
            // After an answer that came while other calls were finishing, it goes straight on.
            Halt::Ask if !state.blocked_on.lock().iter().all(unanswered) => return Ok(None),
            Halt::Ask | Halt::Pause if std::mem::take(&mut control.pause) => Park::Pause,
            Halt::Ask => Park::Ask,
            _ => return Ok(None),
        };
        log.append(LogEvent::TurnPark(TurnPark { why })).map(|_| None)
    }
}

/// Claims all next-step input and then the prompt, unless the turn has claimed something already.
fn claim_first_input(
    log: &mut Transaction<'_>,
    prompt: Option<&Queued>,
    values: &dsh_session::event::PromptValues,
) -> Result<(), LogError> {
    if log.position().step > 0 || log.open_turn().is_some_and(|turn| !turn.claimed.is_empty()) {
        return Ok(());
    }
    let waiting = prompt.and_then(|prompt| log.inbox().get(&prompt.message.id));
    let next = waiting.filter(|it| it.queue == Queue::NextTurn).map(|it| &it.message.id);
    let ids = next_step_input(log, values).chain(next).cloned().collect();
    claim(log, ids)
}

pub(super) fn claim(log: &mut Transaction<'_>, ids: Vec<MessageId>) -> Result<(), LogError> {
    if !ids.is_empty() {
        log.append(LogEvent::InboxClaimed(InboxClaimed { ids }))?;
    }
    Ok(())
}

impl Drop for Driver {
    fn drop(&mut self) {
        let agent = self.agent.clone();
        let live = agent.live();
        if !self.done {
            // The task was cut off, by its executor or its scope. That counts as a disposal.
            live.begin_closing();
            let running = live.control.lock().turn.clone();
            if let Some(state) = running {
                live.session
                    .transact(|log| self.conclude(log, &state, EndReason::Interrupted))
                    .ok();
            }
            let mut control = live.control.lock();
            (control.has_driver, control.status) = (false, Status::Idle);
            drop(control);
            drop(agent.dispose());
        }
        live.driver_ended.notify(usize::MAX);
    }
}

/// Runs a turn on its budgets' clock, and stops it when their time is up.
async fn within_budget(
    state: &TurnState,
    mut running: Pin<&mut impl Future<Output = Result<(), Failure>>>,
) -> Result<(), Failure> {
    let agent = &state.agent;
    // Whatever fails here fails the turn's next step too, where its loop can be told.
    let Ok(Some(account)) = Account::of(agent) else { return running.await };
    Box::pin(async {
        account.start_clock();
        let ran = match select(pin!(account.time_up()), &mut running).await {
            Either::Right((ran, _)) => ran,
            Either::Left((limit, running)) => {
                if agent.session().transact(|log| stop_turn(log, EndReason::Limit { limit })).unwrap_or(false) {
                    state.token.cancel();
                }
                running.await
            }
        };
        account.stop_clock();
        let settled = agent.context().runtime().timeout(agent.limits().grace, account.settle()).await;
        if let Some(Err(failure)) = settled {
            tracing::warn!(target: "dsh", session = %agent.id(), "spending is still owed: {failure}");
        }
        ran
    })
    .await
}

/// Runs the loop until it returns, halts, or is cancelled and has no tools left to wait for.
async fn run_loop(
    body: Option<Registered<Loop>>,
    start: Start,
    turn: &mut Turn,
    state: &Arc<TurnState>,
) -> Result<(), Failure> {
    // One grace for the bodies, and one for the policies that review their output.
    let (runtime, patience) =
        (state.agent.context().runtime(), state.agent.limits().grace.saturating_mul(2));
    if matches!(start, Start::Close) {
        let closing = state.halted.until_cancelled(batch::run(state, Mode::Close));
        let closed = runtime.timeout(patience, state.token.until_cancelled(closing)).await;
        return closed.flatten().flatten().transpose().map(drop);
    }
    // An update waits for leases, and a step may wait for the update. So under a loader a loop holds none, and can
    // outlast its plugin until its next step.
    let unleased = state.agent.services().gate.is_used();
    let leased =
        |body: Registered<Loop>| Some((if unleased { None } else { Some(body.lease()?) }, body));
    let Some((lease, body)) = body.and_then(leased) else {
        let message =
            "no loop is registered; mount the `default_loop` plugin, or use `.run_loop(…)`";
        return Err(Failure::new(ErrorCode::Plugin, message));
    };
    let work = pin!(async {
        match start {
            Start::Replay => turn.replay(),
            Start::Restart(running) => Box::pin(turn.restart(running)).await?,
            Start::Fresh | Start::Close => {}
        }
        (body.body)(turn).await
    });
    let running = match &lease {
        Some(lease) => lease.run(work).left_future(),
        None => catching(work).map(Ok).right_future(),
    };
    let running = pin!(running);
    let mut running =
        pin!(state.halted.until_cancelled(running).map(|it| it.unwrap_or(Ok(Ok(())))));
    let mut ended = state.token.until_cancelled(&mut running).await;
    if ended.is_none() && state.in_tools.load(SeqCst) {
        let tools_done = poll_fn(|cx| match running.as_mut().poll(cx) {
            Poll::Pending if state.in_tools.load(SeqCst) => Poll::Pending,
            Poll::Pending => Poll::Ready(None),
            Poll::Ready(ended) => Poll::Ready(Some(ended)),
        });
        ended = runtime.timeout(patience, tools_done).await.flatten();
    }
    match ended {
        Some(Ok(returned)) => returned.map_err(plugin_failure),
        Some(Err(interrupted)) => {
            Err(Failure::new(ErrorCode::Plugin, format!("the loop {interrupted}")))
        }
        None => Err(crate::turn::cancelled()),
    }
}

fn catching(
    mut work: impl Future<Output = cordis::Result<()>> + Unpin,
) -> impl Future<Output = cordis::Result<()>> {
    poll_fn(move |cx| cordis::Error::catch(|| Ok(work.poll_unpin(cx)))?)
}
