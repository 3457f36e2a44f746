use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use cordis::BoxFuture;
use dsh_session::event::{CancelCause, EndReason};
use dsh_session::{ErrorCode, Failure, Log, MessageId, Transaction, Update};
use futures_channel::oneshot;
use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use tracing::Span;

use super::live::disposed;
use super::outcome::Tracker;
use super::sending::{Command, Following, current_turn};
use super::{Agent, Cancel, Outcome, Prompt, PromptValue, RunEvent};
use crate::output::Judge;

/// One prompt's own handle: await it for the [`Outcome`], stream it for [`RunEvent`]s, or cancel it.
///
/// The prompt is sent when the run is first polled or [started](Self::start). From then on, or once
/// you have taken its [id](Self::id), dropping it only detaches: the turn goes on, and
/// [`Agent::attach`] follows it again. Before that, dropping it sends nothing, so an early return in
/// `run(…).with(caller()?)` can't send a prompt without its values.
///
/// A run that is read slowly, or not at all, holds nothing up and misses nothing.
///
/// Awaiting it gives an error if the turn failed. Any other end, such as a cancel or a limit, is an
/// outcome with that [reason](Outcome::reason). So is a turn that parks, once any process can open it.
///
/// ```
/// # use dsh_core::{prelude::*, testing::{ScriptedModel, say}};
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// # let harness = Harness::builder().plugin(ScriptedModel::new([say("Once upon a time")])).start().await?;
/// # let agent = harness.agent("scripted/model").create().await?;
/// let mut run = agent.run("Tell me a story.");
/// while let Some(event) = run.next().await {
///     if let RunEvent::Text { text } = event {
///         print!("{text}");
///     }
/// }
/// assert_eq!(run.await?.text(), "Once upon a time");
/// # Ok(()) }
/// ```
#[must_use = "a prompt is not sent until its run is awaited, streamed or started"]
pub struct Run {
    agent: Agent,
    tracker: Tracker,
    stage: Stage,
    /// The caller has the means to attach, and so counts on the prompt being sent.
    id_known: AtomicBool,
    /// The span in which it was made, which is the parent of its turn's.
    _caller: Option<Arc<Span>>,
}

/// Futures are in a mutex only so that a run is `Sync`.
type Pending<T> = Mutex<BoxFuture<'static, Result<T, Failure>>>;

enum Stage {
    Unsent(Command),
    /// The session is parked, and is taking its writer back.
    Sending(Pending<Following>),
    Following(Following),
    /// The turn has ended or parked, and the log is being made durable.
    Storing(Outcome, Pending<()>),
    /// With whether the stream has yielded it.
    Finished(Outcome, bool),
}

impl Run {
    pub(super) fn new(agent: Agent, id: MessageId, command: Command) -> Self {
        let caller = Some(Span::current()).filter(|span| !span.is_none()).map(Arc::new);
        if let Some(caller) = &caller {
            let callers = &mut agent.0.live.control.lock().callers;
            callers.retain(|(_, span)| span.strong_count() > 0);
            callers.push((id.clone(), Arc::downgrade(caller)));
        }
        let (tracker, stage) = (Tracker::new(id), Stage::Unsent(command));
        Self { agent, tracker, stage, id_known: false.into(), _caller: caller }
    }

    /// Has `judge` decide on repairs of this run's answer, for as long as it exists.
    pub(super) fn appoint(&self, judge: &Arc<Judge>) {
        let judges = &mut self.agent.0.live.control.lock().judges;
        judges.retain(|(_, judge)| judge.strong_count() > 0);
        judges.push((self.tracker.prompt().clone(), Arc::downgrade(judge)));
    }

    pub(super) fn is_unsent_prompt(&self) -> bool {
        matches!(self.stage, Stage::Unsent(Command::Prompt(_)))
    }

    pub(super) fn of_turn(agent: Agent, command: Command) -> Self {
        let turn = current_turn(&agent.0.live.session.log());
        Self::new(agent, turn.map(|(_, it)| it.prompt().clone()).unwrap_or_default(), command)
    }

    pub(super) fn sent(mut self) -> Self {
        self.send();
        self
    }

    /// The prompt's id, for [`Agent::attach`].
    pub fn id(&self) -> &MessageId {
        self.id_known.store(true, Relaxed);
        self.tracker.prompt()
    }

    /// Adds a [`PromptValue`] to the prompt. Once that is sent it is too late, and the run is
    /// cancelled and fails rather than go on without the value.
    pub fn with<T: PromptValue>(mut self, value: T) -> Self {
        if let Stage::Unsent(Command::Prompt(prompt)) = &mut self.stage {
            *prompt = std::mem::replace(prompt, Prompt::new("")).with(value);
        } else {
            self.cancel();
            let message = "`with` came after the prompt was sent; call it right after `run`";
            self.stage = failed(&self.tracker, Failure::new(ErrorCode::InvalidRequest, message));
        }
        self
    }

    /// Sends the prompt or the answer now, and returns the run once that is durable.
    ///
    /// # Errors
    /// Those of [`Agent::follow_up`] or [`Agent::answer`].
    pub async fn start(mut self) -> Result<Self, Failure> {
        std::future::poll_fn(|cx| self.poll_sent(cx)).await;
        match &self.stage {
            Stage::Following(it) => self.agent.0.live.session.flush_to(it.sent).await?,
            Stage::Finished(Outcome { reason: EndReason::Error { failure }, .. }, _) => {
                return Err(failure.clone());
            }
            _ => {}
        }
        Ok(self)
    }

    /// Withdraws the prompt if it is waiting, or cancels its turn, parked or not. Other prompts are not
    /// affected. Await the run to learn how it ended.
    pub fn cancel(&mut self) {
        let (agent, id) = (self.agent.clone(), self.tracker.prompt().clone());
        let (session, by_user) = (agent.0.live.session.clone(), Cancel::by(CancelCause::User));
        match (self.take_stage(), session.try_hold()) {
            (Stage::Unsent(Command::Prompt(prompt)), _) => {
                self.stage = Stage::Unsent(Command::Withdrawn(prompt));
                self.send();
            }
            (stage @ Stage::Following(_), Some(hold)) => {
                self.stage = stage;
                // This fails only once the agent is disposed, which has ended the run.
                agent.cancel_input(&hold, by_user, Some(&id)).ok();
            }
            (Stage::Finished(outcome, yielded), _) if outcome.reason != EndReason::Waiting => {
                self.stage = Stage::Finished(outcome, yielded);
            }
            (stage, _) => {
                let cancelled = async move {
                    if let Stage::Sending(sending) = stage {
                        sending.into_inner().await?;
                    }
                    let hold = session.hold().await?;
                    let quiet = session.read(Log::len);
                    agent.cancel_input(&hold, by_user, Some(&id))?;
                    agent.carry_out(&hold, &id, Command::Attach).map(|it| Following { quiet, ..it })
                };
                self.tracker = Tracker::new(self.tracker.prompt().clone());
                self.stage = Stage::Sending(self.in_background(cancelled));
            }
        }
    }

    /// The next event, or `None` after [`RunEvent::Finished`]. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<RunEvent> {
        StreamExt::next(self).await
    }

    fn take_stage(&mut self) -> Stage {
        std::mem::replace(&mut self.stage, Stage::Unsent(Command::Attach))
    }

    /// Has `work` go on whether or not the run is polled.
    fn in_background(
        &self,
        work: impl Future<Output = Result<Following, Failure>> + Send + 'static,
    ) -> Pending<Following> {
        let (sender, receiver) = oneshot::channel();
        let task = async move { drop(sender.send(work.await)) };
        self.agent.0.live.scope.spawn(task).label("take up a parked session");
        Mutex::new(Box::pin(async { receiver.await.unwrap_or_else(|_| Err(disposed())) }))
    }

    fn send(&mut self) {
        let command = match self.take_stage() {
            Stage::Unsent(command) => command,
            other => return self.stage = other,
        };
        let (agent, id) = (self.agent.clone(), self.tracker.prompt().clone());
        match agent.0.live.session.try_hold() {
            Some(hold) => self.follow(agent.carry_out(&hold, &id, command)),
            None => {
                let sending = async move {
                    let hold = agent.0.live.session.hold().await?;
                    agent.carry_out(&hold, &id, command)
                };
                self.stage = Stage::Sending(self.in_background(sending));
            }
        }
    }

    fn follow(&mut self, sent: Result<Following, Failure>) {
        self.stage = match sent {
            Ok(mut following) => {
                if let Some(tracker) = following.tracker.take() {
                    self.tracker = *tracker;
                }
                Stage::Following(following)
            }
            Err(failure) => self.store(self.tracker.outcome(EndReason::Error { failure }), 0),
        };
    }

    /// The outcome is reported once `len` records are durable, and a parked session has no writer.
    fn store(&self, outcome: Outcome, len: u64) -> Stage {
        let session = self.agent.0.live.session.clone();
        let store =
            async move { Ok(session.flush_to(len).await.and(session.release_when_free().await)?) };
        Stage::Storing(outcome, Mutex::new(Box::pin(store)))
    }

    fn poll_sent(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Stage::Unsent(_) = self.stage {
            self.send();
        }
        if let Stage::Sending(sending) = &mut self.stage {
            let sent = ready!(sending.get_mut().as_mut().poll(cx));
            self.follow(sent);
        }
        if let Stage::Storing(outcome, store) = &mut self.stage {
            let stored = ready!(store.get_mut().as_mut().poll(cx));
            let mut outcome = outcome.clone();
            if let Err(failure) = stored {
                outcome.reason = EndReason::Error { failure };
            }
            self.stage = Stage::Finished(outcome, false);
        }
        Poll::Ready(())
    }

    /// The next event, or `None` once the outcome is settled.
    fn poll_event(&mut self, cx: &mut Context<'_>, verbose: bool) -> Poll<Option<RunEvent>> {
        loop {
            ready!(self.poll_sent(cx));
            let Stage::Following(Following { follower, seen, quiet, .. }) = &mut self.stage else {
                return Poll::Ready(None);
            };
            if let Some(event) = self.tracker.queued.take() {
                return Poll::Ready(Some(event));
            }
            if !verbose {
                follower.skip_deltas();
            }
            let (shown, session) = (verbose && *seen >= *quiet, &self.agent.0.live.session);
            let outcome = match follower.poll_next_unpin(cx) {
                Poll::Ready(Some(Update::Delta(..))) if !shown => continue,
                Poll::Ready(Some(update)) => {
                    *seen += u64::from(matches!(update, Update::Record(_)));
                    match self.tracker.advance(update, shown) {
                        Some(RunEvent::Finished(outcome)) => outcome,
                        Some(event) => return Poll::Ready(Some(event)),
                        None => continue,
                    }
                }
                Poll::Pending if !session.transact(|log| is_left(log) && log.len() == *seen) => {
                    return Poll::Pending;
                }
                // The turn is parked, or the agent has closed.
                Poll::Pending | Poll::Ready(None) => Outcome {
                    asks: session.read(|log| log.asks().cloned().collect()),
                    ..self.tracker.outcome(EndReason::Waiting)
                },
            };
            let len = *seen;
            self.stage = self.store(outcome, len);
        }
    }
}

/// Whether nothing more will happen in this process until someone acts.
fn is_left(log: &Transaction<'_>) -> bool {
    log.is_parked() || !log.is_writer()
}

fn failed(tracker: &Tracker, failure: Failure) -> Stage {
    Stage::Finished(tracker.outcome(EndReason::Error { failure }), false)
}

impl Stream for Run {
    type Item = RunEvent;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<RunEvent>> {
        let run = self.get_mut();
        Poll::Ready(ready!(run.poll_event(cx, true)).or_else(|| match &mut run.stage {
            Stage::Finished(outcome, yielded) if !*yielded => {
                *yielded = true;
                Some(RunEvent::Finished(outcome.clone()))
            }
            _ => None,
        }))
    }
}

impl Future for Run {
    type Output = Result<Outcome, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let run = self.get_mut();
        loop {
            ready!(run.poll_event(cx, false));
            if let Stage::Finished(outcome, _) = &run.stage {
                return Poll::Ready(match &outcome.reason {
                    EndReason::Error { failure } => Err(failure.clone()),
                    _ => Ok(outcome.clone()),
                });
            }
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if *self.id_known.get_mut() {
            self.send();
        }
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run")
            .field("agent", self.agent.id())
            .field("prompt", self.tracker.prompt())
            .finish()
    }
}
