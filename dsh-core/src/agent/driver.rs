//! The task that runs an agent's turns. An idle agent has none.

use std::collections::HashSet;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Poll;

use cordis::Registered;
use dsh_session::event::{CancelCause, EndReason, Queue, Removal, TurnStart};
use dsh_session::{ErrorCode, Failure, Log, LogError, LogEvent, MessageId, Transaction};

use super::live::{ActiveTurn, Live, next_step_input};
use super::{Agent, AgentFailed, LocalAgent, Status, StatusChanged};
use crate::tool::batch;
use crate::turn::{Loop, Turn, TurnState, plugin_failure, remove_claimed};

impl Live {
    /// A turn is due, or one that a dead process left open must be closed.
    fn has_work(&self, log: &Log) -> bool {
        !self.closing.is_cancelled() && (log.inbox().wakes() || log.in_turn())
    }
}

impl Agent {
    /// Starts the driver if there is work and none runs. Returns whether it did.
    pub(super) fn wake(&self) -> bool {
        let live = &self.0.live;
        let start = live.session.read(|log| {
            let mut control = live.control.lock();
            let start = !control.has_driver && live.has_work(log);
            if start {
                (control.has_driver, control.status) = (true, Status::Running);
            }
            start
        });
        if start {
            let driver = Driver { agent: self.to_local(), retried: HashSet::new(), done: false };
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
    done: bool,
}

impl Driver {
    async fn run(mut self) {
        while !self.done {
            self.announce(Status::Running);
            if let Err(failure) = self.work().await {
                // Only a session that was closed under the agent gets here.
                self.report(failure);
                return;
            }
            self.announce(Status::Idle);
            // Input may have come since the last look, or from a listener of that announcement.
            let live = self.agent.live();
            self.done = live.session.read(|log| {
                let mut control = live.control.lock();
                control.has_driver = live.has_work(log);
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
        self.retried.clear();
        if agent.session().read(Log::in_turn) {
            self.close_interrupted_turn().await?;
        }
        loop {
            let body = agent.services().loops.find(agent.context());
            let Some((mut turn, state)) =
                agent.session().transact(|log| self.begin(log, body.as_ref()))?
            else {
                return Ok(());
            };
            let reason = match run_loop(body, &mut turn, &state).await {
                Ok(()) => turn.reason(),
                Err(failure) => EndReason::Error { failure },
            };
            let reason = agent.session().transact(|log| self.end(log, reason))?;
            let stored = agent.session().flush().await;
            match (reason, stored) {
                (EndReason::Error { failure }, _) => self.report(failure),
                (_, Err(error)) => self.report(error.into()),
                _ => {}
            }
        }
    }

    async fn close_interrupted_turn(&self) -> Result<(), Failure> {
        let state = self.state(Arc::default());
        self.agent.live().closing.until_cancelled(batch::run(&state, None)).await.transpose()?;
        Ok(self.agent.session().transact(|log| log.end_turn(EndReason::Interrupted))?)
    }

    fn state(&self, values: Arc<dsh_session::event::PromptValues>) -> Arc<TurnState> {
        let (agent, token) = (self.agent.clone(), self.agent.live().closing.child());
        Arc::new(TurnState { agent, token, values, in_tools: AtomicBool::new(false) })
    }

    /// Opens a turn if one is due, and claims all next-step input and one next-turn message.
    fn begin(
        &mut self,
        log: &mut Transaction<'_>,
        body: Option<&Registered<Loop>>,
    ) -> Result<Option<(Turn, Arc<TurnState>)>, LogError> {
        let live = self.agent.live();
        if !live.has_work(log) {
            return Ok(None);
        }
        let inbox = log.inbox();
        let next = inbox
            .waiting(Queue::NextTurn)
            .find(|queued| !self.retried.contains(&queued.message.id));
        // Only the prompt's own values count, so that other input can't lend it an identity.
        let prompt =
            next.or_else(|| inbox.waiting(Queue::NextStep).find(|queued| queued.wakes)).cloned();
        let values = prompt.as_ref().map(|prompt| prompt.values.clone()).unwrap_or_default();
        let ids = next_step_input(log, &values).chain(next.map(|queued| &queued.message.id));
        let ids = ids.cloned().collect();
        self.retried.retain(|id| inbox.get(id).is_some());
        self.retried.extend(prompt.iter().map(|prompt| prompt.message.id.clone()));

        let number = log.position().turn + 1;
        let (loop_name, loop_version) =
            body.map(|body| (body.name.to_string(), body.version)).unwrap_or_default();
        log.append(LogEvent::TurnStart(TurnStart { turn: number, loop_name, loop_version }))?;
        let (prompt, state) = (prompt.map(|prompt| prompt.message), self.state(values));
        let (token, claimed, discarded) = (state.token.clone(), Vec::new(), Vec::new());
        let mut control = live.control.lock();
        control
            .turn
            .insert(ActiveTurn { token, cause: None, claimed, discarded })
            .claim(log, ids)?;
        Ok(Some((Turn::new(state.clone(), number, prompt), state)))
    }

    /// Closes whatever is open, and returns the reason that was logged.
    fn end(&self, log: &mut Transaction<'_>, mut reason: EndReason) -> Result<EndReason, LogError> {
        let Some(mut turn) = self.agent.live().control.lock().turn.take() else {
            return Ok(reason);
        };
        let disposed = self.agent.live().closing.is_cancelled().then_some(CancelCause::Disposed);
        if let Some(cause) = turn.cause.or(disposed) {
            reason = EndReason::Cancelled { cause };
            // A prompt whose run is told of a disposal must not run after all when it is reopened.
            let told = log.inbox().claimed().filter(|queued| queued.wakes && turn.cause.is_none());
            turn.discarded.extend(told.map(|queued| queued.message.id.clone()));
            remove_claimed(log, Removal::Cancelled(cause), |id| turn.discarded.contains(id))?;
        } else if reason == EndReason::Completed {
            // A loop that opened no step has dealt with its prompt in some way of its own.
            remove_claimed(log, Removal::Handled, |id| self.retried.contains(id))?;
        }
        log.end_turn(reason.clone()).map(|()| reason)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let live = self.agent.live();
        if !self.done {
            // The task was cut off, by its executor or its scope. Every start still gets its end.
            let reason = EndReason::Cancelled { cause: CancelCause::Disposed };
            live.session.transact(|log| self.end(log, reason)).ok();
            let mut control = live.control.lock();
            (control.has_driver, control.status) = (false, Status::Idle);
            drop(control);
            drop(self.agent.dispose());
        }
        live.driver_ended.notify(usize::MAX);
    }
}

/// Runs the loop until it returns, or is cancelled and has no tools left to wait for.
async fn run_loop(
    body: Option<Registered<Loop>>,
    turn: &mut Turn,
    state: &TurnState,
) -> Result<(), Failure> {
    let Some((lease, body)) = body.and_then(|body| Some((body.lease()?, body))) else {
        let message =
            "no loop is registered; mount the `default_loop` plugin, or use `.run_loop(…)`";
        return Err(Failure::new(ErrorCode::Plugin, message));
    };
    let mut running = pin!(lease.run(async { (body.body)(turn).await }));
    let mut ended = state.token.until_cancelled(&mut running).await;
    if ended.is_none() && state.in_tools.load(SeqCst) {
        let tools_done = poll_fn(|cx| match running.as_mut().poll(cx) {
            Poll::Pending if state.in_tools.load(SeqCst) => Poll::Pending,
            Poll::Pending => Poll::Ready(None),
            Poll::Ready(ended) => Poll::Ready(Some(ended)),
        });
        // One grace for the bodies, and one for the policies that review their output.
        let patience = state.agent.limits().grace.saturating_mul(2);
        ended = state.agent.context().runtime().timeout(patience, tools_done).await.flatten();
    }
    match ended {
        Some(Ok(returned)) => returned.map_err(plugin_failure),
        Some(Err(interrupted)) => {
            Err(Failure::new(ErrorCode::Plugin, format!("the loop {interrupted}")))
        }
        None => Err(crate::turn::cancelled()),
    }
}
