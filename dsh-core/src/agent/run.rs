use std::fmt;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use cordis::BoxFuture;
use dsh_session::event::{CancelCause, EndReason, Queue};
use dsh_session::{ErrorCode, Failure, Follower, LogEvent, MessageId, Update};
use futures_util::{Stream, StreamExt};

use super::outcome::Tracker;
use super::{Agent, Cancel, Outcome, Prompt, PromptValue, RunEvent};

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
/// outcome with that [reason](Outcome::reason).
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
}

enum Stage {
    Unsent(Prompt),
    /// With the sequence number of the prompt's `inbox/added`.
    Following(Follower, u64),
    /// The turn has ended, and the log is being made durable.
    Storing(Outcome, parking_lot::Mutex<BoxFuture<'static, Result<(), Failure>>>),
    /// With whether the stream has yielded it.
    Finished(Outcome, bool),
}

impl Run {
    pub(super) fn new(agent: Agent, mut prompt: Prompt) -> Self {
        prompt.message.id = agent.0.live.new_message_id();
        Self {
            agent,
            tracker: Tracker::new(prompt.message.id.clone()),
            stage: Stage::Unsent(prompt),
            id_known: false.into(),
        }
    }

    pub(super) fn attach(agent: Agent, id: MessageId) -> Self {
        let session = &agent.0.live.session;
        let added = session.log().records().rev().find_map(|record| match &record.event {
            LogEvent::InboxAdded(added) if added.message.id == id => Some(record.seq),
            _ => None,
        });
        let unknown = format!("the session `{}` has no prompt `{id}`", session.id());
        let tracker = Tracker::new(id);
        let stage = match added {
            Some(seq) => Stage::Following(session.follow(seq), seq),
            None => failed(&tracker, Failure::new(ErrorCode::InvalidRequest, unknown)),
        };
        // After a restart nothing is running that would give a waiting prompt its outcome.
        agent.wake();
        Self { agent, tracker, stage, id_known: true.into() }
    }

    /// The prompt's id, for [`Agent::attach`].
    pub fn id(&self) -> &MessageId {
        self.id_known.store(true, Relaxed);
        self.tracker.prompt()
    }

    /// Adds a [`PromptValue`] to the prompt. Once that is sent it is too late, and the run is
    /// cancelled and fails rather than go on without the value.
    pub fn with<T: PromptValue>(mut self, value: T) -> Self {
        if let Stage::Unsent(prompt) = &mut self.stage {
            *prompt = std::mem::replace(prompt, Prompt::new("")).with(value);
        } else {
            self.cancel();
            let message = "`with` came after the prompt was sent; call it right after `run`";
            self.stage = failed(&self.tracker, Failure::new(ErrorCode::InvalidRequest, message));
        }
        self
    }

    /// Sends the prompt now, and returns the run once the prompt is durable.
    ///
    /// # Errors
    /// Those of [`Agent::follow_up`].
    pub async fn start(mut self) -> Result<Self, Failure> {
        self.send(true);
        match &self.stage {
            Stage::Following(_, seq) => self.agent.0.live.session.flush_to(seq + 1).await?,
            Stage::Finished(Outcome { reason: EndReason::Error { failure }, .. }, _) => {
                return Err(failure.clone());
            }
            _ => {}
        }
        Ok(self)
    }

    /// Withdraws the prompt if it is waiting, or cancels its turn. Other prompts are not affected.
    /// Await the run to learn how it ended.
    pub fn cancel(&mut self) {
        self.send(false);
        // This fails only once the agent is disposed, which has ended the run.
        self.agent.0.live.cancel(Cancel::by(CancelCause::User), Some(self.tracker.prompt())).ok();
    }

    /// The next event, or `None` after [`RunEvent::Finished`]. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<RunEvent> {
        StreamExt::next(self).await
    }

    fn send(&mut self, wakes: bool) {
        let Stage::Unsent(prompt) = &mut self.stage else { return };
        let (live, prompt) = (&self.agent.0.live, std::mem::replace(prompt, Prompt::new("")));
        self.stage = match live.add(prompt, Queue::NextTurn, wakes) {
            Ok(seq) => Stage::Following(live.session.follow(seq), seq),
            Err(failure) => return self.stage = failed(&self.tracker, failure),
        };
        // A turn that starts now stores the prompt before its first request. One that must wait
        // is stored meanwhile.
        if wakes && !self.agent.wake() {
            let session = live.session.clone();
            live.scope.spawn(async move { session.flush().await }).label("store a prompt");
        }
    }

    /// The next event, or `None` once the outcome is settled.
    fn poll_event(&mut self, cx: &mut Context<'_>, verbose: bool) -> Poll<Option<RunEvent>> {
        loop {
            match &mut self.stage {
                Stage::Unsent(_) => self.send(true),
                Stage::Following(follower, seq) => {
                    if let Some(event) = self.tracker.queued.take() {
                        return Poll::Ready(Some(event));
                    }
                    if !verbose {
                        follower.skip_deltas();
                    }
                    let Some(update) = ready!(follower.poll_next_unpin(cx)) else {
                        self.stage =
                            Stage::Finished(self.tracker.outcome(EndReason::Waiting), false);
                        continue;
                    };
                    let len =
                        if let Update::Record(record) = &update { record.seq } else { *seq } + 1;
                    match self.tracker.advance(update, verbose) {
                        Some(RunEvent::Finished(outcome)) => {
                            let session = self.agent.0.live.session.clone();
                            let store = Box::pin(async move { Ok(session.flush_to(len).await?) });
                            self.stage = Stage::Storing(outcome, parking_lot::Mutex::new(store));
                        }
                        Some(event) => return Poll::Ready(Some(event)),
                        None => {}
                    }
                }
                Stage::Storing(outcome, store) => {
                    let stored = ready!(store.get_mut().as_mut().poll(cx));
                    let mut outcome = outcome.clone();
                    if let Err(failure) = stored {
                        outcome.reason = EndReason::Error { failure };
                    }
                    self.stage = Stage::Finished(outcome, false);
                }
                Stage::Finished(..) => return Poll::Ready(None),
            }
        }
    }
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
            self.send(true);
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
