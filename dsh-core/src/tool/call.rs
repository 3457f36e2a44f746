use std::any::type_name;
use std::fmt;
use std::future::pending;
use std::ops::Deref;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use cordis::{CancelToken, Inject, Lease, Result, Service};
use dsh_session::event::{Answer, Ask, AskKind, MemoKind, Place, PromptValues, ToolProgress};
use dsh_session::{CallId, ErrorCode, Failure, LogEvent, OpenCall, ToolCall};
use futures_util::future::{Either, poll_immediate, select, select_all};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Tool;
use super::definition::Containment;
use crate::agent::read_value;
use crate::output::Wanted;
use crate::turn::memos::{self, Memos, Operation, Recalled};
use crate::turn::{TurnState, cancelled};
use crate::{LocalAgent, PromptValue};

/// Progress reports past this many are thinned to one in each interval.
const FREE_REPORTS: u32 = 100;
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

/// One call of a tool, as the tool and the policies see it.
#[derive(Clone)]
pub struct Call(Arc<Shared>);

struct Shared {
    call: ToolCall,
    arguments: Arc<Value>,
    turn: Arc<TurnState>,
    parent: Option<Call>,
    token: CancelToken,
    read_only: bool,
    contained: Option<Arc<Containment>>,
    /// How many reports were logged, and when the last was.
    reports: Mutex<(u32, Duration)>,
    /// Those of the services that its parameters took.
    leases: Mutex<Vec<Lease>>,
    /// Set if its tool may be entered again.
    reentry: Option<Box<Reentry>>,
}

#[derive(Default)]
struct Reentry {
    memos: Memos,
    /// Only counts the questions of each key.
    questions: Memos,
    /// Each memo that runs has a share of it.
    at_work: async_lock::RwLock<()>,
    parked: CancelToken,
}

impl Call {
    pub(super) fn new(
        turn: &Arc<TurnState>,
        parent: Option<&Self>,
        open: OpenCall,
        arguments: Arc<Value>,
        tool: Option<&Tool>,
    ) -> Self {
        let reentry = tool.filter(|tool| tool.repeatable).map(|_| Box::<Reentry>::default());
        for record in open.memos {
            if let (LogEvent::Memo(memo), Some(reentry)) = (&record.event, &reentry) {
                reentry.memos.insert(Operation::of(memo), Some(record.clone()));
            }
        }
        Self(Arc::new(Shared {
            call: open.call,
            arguments,
            turn: turn.clone(),
            parent: parent.cloned(),
            token: parent.map_or(&turn.token, Self::cancellation).child(),
            read_only: tool.is_some_and(|tool| tool.read_only),
            contained: tool.and_then(|tool| tool.contained.clone()),
            reports: Mutex::default(),
            leases: Mutex::default(),
            reentry,
        }))
    }

    pub(super) fn turn(&self) -> &Arc<TurnState> {
        &self.0.turn
    }

    /// `None` if the body came to wait for the answer to a question.
    pub(super) async fn until_parked<T>(&self, body: impl Future<Output = T>) -> Option<T> {
        match &self.0.reentry {
            Some(reentry) => reentry.parked.until_cancelled(body).await,
            None => Some(body.await),
        }
    }

    fn reentry(&self, method: &str) -> Result<&Reentry, Failure> {
        let name = self.name();
        let message = || format!("`{name}` uses `{method}`, so it must be declared `resumable`");
        self.0.reentry.as_deref().ok_or_else(|| Failure::new(ErrorCode::Plugin, message()))
    }

    pub(super) fn check_resumable(&self, method: &str) -> Result<(), Failure> {
        self.reentry(method).map(drop)
    }

    /// Leaves the call open, to be entered again.
    pub(super) async fn park<T>(&self) -> Result<T, Failure> {
        self.leave_open(self.reentry("InnerCalls")?).await
    }

    /// Runs the tool's body, holding the services that it took. `None` if a provider's unload ran out
    /// of patience first.
    pub(super) async fn holding_services<T>(&self, body: impl Future<Output = T>) -> Option<T> {
        // The body takes its parameters in its first poll.
        let mut body = pin!(body);
        let first = poll_immediate(&mut body).await;
        let leases = std::mem::take(&mut *self.0.leases.lock());
        if first.is_some() {
            return first;
        }
        if leases.is_empty() {
            return Some(body.await);
        }
        let cancelled = leases.iter().map(|lease| Box::pin(lease.run(pending::<()>())));
        match select(body, select_all(cancelled)).await {
            Either::Left((output, _)) => Some(output),
            Either::Right(_) => None,
        }
    }

    pub(super) fn raw(&self) -> &ToolCall {
        &self.0.call
    }

    /// Its id, which is unique in the session.
    pub fn id(&self) -> &CallId {
        &self.0.call.id
    }

    /// The call whose tool [made this one](super::InnerCalls), unless the model did.
    pub fn parent(&self) -> Option<&Self> {
        self.0.parent.as_ref()
    }

    /// A key that no other call of any session has, for APIs that refuse to do a thing twice.
    pub fn idempotency_key(&self) -> String {
        let header = self.agent().header();
        format!("{}/{}/{}", header.id, header.created_at, self.id())
    }

    /// The tool's name.
    pub fn name(&self) -> &str {
        &self.0.call.name
    }

    /// The arguments: a JSON object, not yet checked against the tool's schema. Null if the model
    /// wrote something else, which only the stages after the body can see.
    pub fn arguments(&self) -> &Value {
        &self.0.arguments
    }

    /// Whether the tool declared that it changes nothing.
    pub fn is_read_only(&self) -> bool {
        self.0.read_only
    }

    /// Whether it is read-only, or [contained](Tool::contained) as things stand.
    pub fn is_contained(&self) -> bool {
        self.0.read_only || self.0.contained.as_ref().is_some_and(|test| test(self))
    }

    /// The agent that calls.
    pub fn agent(&self) -> &LocalAgent {
        &self.0.turn.agent
    }

    /// The value of type `T` that came with the turn's prompt.
    ///
    /// # Errors
    /// If one was logged under its name, and doesn't fit `T`.
    pub fn value<T: PromptValue>(&self) -> Result<Option<T>, Failure> {
        read_value(&self.0.turn.values)
    }

    /// All the values that came with the turn's prompt, to [pass on](crate::Prompt::with_values).
    pub fn values(&self) -> PromptValues {
        let mut values = PromptValues::clone(&self.0.turn.values);
        values.remove(Wanted::NAME);
        values
    }

    /// Cancelled when the turn is, or the tool's timeout passes. The tool then has its
    /// [grace](crate::agent::Limits::grace) to return, before its future is dropped.
    ///
    /// It is also cancelled if that future is dropped for another reason, such as an unload, so
    /// that work on other threads and tasks can stop.
    pub fn cancellation(&self) -> &CancelToken {
        &self.0.token
    }

    /// Runs `work` and logs its value or its error, which the call gets without running it when it is
    /// entered again. Memos match by `key`, and by their order among those with that key. They are logged
    /// as they are, before any policy sees the tool's output.
    ///
    /// `work` starts once all before it is durable. If the process dies while it runs, it runs again.
    ///
    /// # Errors
    /// If `work` fails, its value doesn't survive JSON, the store fails, or the tool isn't
    /// [resumable](Tool::resumable).
    pub async fn memo<T: Serialize + DeserializeOwned>(
        &self,
        key: impl Into<String>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T, Failure> {
        let (Reentry { memos, at_work, .. }, agent) = (self.reentry("memo")?, self.agent());
        let _share = at_work.read().await;
        let operation = memos.begin(MemoKind::Value, key.into(), 0);
        match memos.recall(&operation, &**agent.context().runtime()).await {
            Recalled::Finished(record) => memos::decode(&record).unwrap_or_else(|| {
                let (key, kind) = (&operation.key, type_name::<T>());
                Err(Failure::new(
                    ErrorCode::Plugin,
                    format!("the memo `{key}` doesn't fit `{kind}`"),
                ))
            }),
            _ => {
                memos::run_and_log(agent.session(), operation, Some(self.id().clone()), work).await
            }
        }
    }

    /// Asks the user `question`, and returns their reply. Questions match like [memos](Self::memo).
    ///
    /// Unless a listener of [`Asking`](super::Asking) answers, the tool's future is dropped here and
    /// the turn parks. Memos that run beside it get the agent's [grace](crate::agent::Limits::grace) to
    /// finish. When the answer comes the tool is entered again, and this returns it.
    ///
    /// ```
    /// use dsh_core::prelude::*;
    ///
    /// /// Books a seat.
    /// #[tool(resumable)]
    /// async fn book(flight: String, call: Call) -> Result<String> {
    ///     let price: u32 = call.memo("quote", async { Ok(120) }).await?;
    ///     let seat = call.ask("seat", format!("{flight} costs {price}. Which seat?")).await?;
    ///     Ok(format!("Seat {} is booked for {price}.", seat.as_str().ok_or("that is no seat")?))
    /// }
    /// ```
    ///
    /// # Errors
    /// If the question is rejected, the store fails, or the tool isn't [resumable](Tool::resumable).
    pub async fn ask(
        &self,
        key: impl Into<String>,
        question: impl Into<String>,
    ) -> Result<Value, Failure> {
        self.ask_with(key, question, Value::Null).await
    }

    /// Like [`ask`](Self::ask), with `details` for whoever shows the question, such as choices.
    ///
    /// # Errors
    /// Those of [`ask`](Self::ask).
    pub async fn ask_with(
        &self,
        key: impl Into<String>,
        question: impl Into<String>,
        details: Value,
    ) -> Result<Value, Failure> {
        let (reentry, key) = (self.reentry("ask")?, key.into());
        let Operation { key, place: Place { nth, .. }, .. } =
            reentry.questions.begin(MemoKind::Value, key, 0);
        match self.answer_to(AskKind::Question { key, nth }, question.into(), details).await? {
            Answer::Rejected { reason, .. } => Err(Failure::new(
                ErrorCode::Denied,
                format!("The user declined to answer: {reason}"),
            )),
            Answer::Replied { value, .. } => Ok(value),
            _ => Ok(Value::Null),
        }
    }

    /// Puts an approval or a question of another agent, which it calls `from`, to the user of this one. It parks as
    /// [`ask`](Self::ask) does, and returns the answer for that agent.
    ///
    /// # Errors
    /// If the call is cancelled, the store fails, or the tool isn't [resumable](Tool::resumable).
    pub async fn relay(&self, from: &str, ask: &Ask) -> Result<Answer, Failure> {
        let key = |own: &str| format!("{from}/{}/{own}", ask.call.id);
        let kind = match &ask.kind {
            AskKind::Question { key: own, nth } => AskKind::Question { key: key(own), nth: *nth },
            AskKind::Inner { key: own, call } => {
                AskKind::Inner { key: key(own), call: call.clone() }
            }
            _ => AskKind::Inner { key: key(""), call: ask.call.clone() },
        };
        self.answer_to(kind, format!("{from}: {}", ask.text), ask.details.clone()).await
    }

    async fn answer_to(
        &self,
        kind: AskKind,
        text: String,
        details: Value,
    ) -> Result<Answer, Failure> {
        let (reentry, answer) = (self.reentry("relay")?, self.seek_answer(kind, text, details));
        match self.cancellation().until_cancelled(answer).await.ok_or_else(cancelled)?? {
            Some(answer) => Ok(answer),
            None => self.leave_open(reentry).await,
        }
    }

    async fn leave_open<T>(&self, reentry: &Reentry) -> T {
        // Bounded, since this may itself be inside a memo.
        let (agent, memos_done) = (self.agent(), reentry.at_work.write());
        let _sole = agent.context().runtime().timeout(agent.limits().grace, memos_done).await;
        reentry.parked.cancel();
        pending().await
    }

    /// Waits for something that a later entry can wait for just as well. A [shutdown](crate::Harness::shutdown) then
    /// leaves the call open at once, for the next process.
    ///
    /// # Errors
    /// If the tool isn't [resumable](Tool::resumable).
    pub async fn wait_for<T>(&self, work: impl Future<Output = T>) -> Result<T, Failure> {
        let (reentry, draining) = (self.reentry("wait_for")?, &self.agent().services().draining);
        match draining.until_cancelled(work).await.filter(|_| !draining.is_cancelled()) {
            Some(done) => Ok(done),
            None => self.leave_open(reentry).await,
        }
    }

    /// Tells the run's listeners how the call is going. The model doesn't see it.
    ///
    /// After its first 100 reports, a call's are thinned to four a second. Those made after its
    /// result are dropped.
    pub fn progress(&self, text: impl Into<String>) {
        let now = self.agent().context().runtime().elapsed();
        let mut reports = self.0.reports.lock();
        if reports.0 < FREE_REPORTS || now >= reports.1 + REPORT_INTERVAL {
            *reports = (reports.0.saturating_add(1), now);
            drop(reports);
            let progress = ToolProgress { call: self.id().clone(), text: text.into() };
            self.agent().session().append(LogEvent::ToolProgress(progress)).ok();
        }
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("id", self.id()).field("name", &self.name()).finish()
    }
}

/// A tool's parameter that the harness supplies, and the model doesn't see.
///
/// | Type | Is |
/// |---|---|
/// | [`Call`] | the call: its id, progress and cancellation |
/// | [`LocalAgent`] | the calling agent |
/// | [`CancelToken`] | the call's cancellation |
/// | [`Inject<S>`] | a service, found for each call in the calling agent's context, and leased for it |
/// | [`State<T>`] | a value of the host's |
/// | [`With<T>`] | a value that came with the prompt |
///
/// If one of the last three is missing, the call fails without running. Wrap it in `Option` to run
/// all the same.
#[diagnostic::on_unimplemented(
    message = "the harness can't supply `{Self}` to a tool",
    note = "use `Call`, `LocalAgent`, `CancelToken`, `Inject<S>`, `State<T>` or `With<T>`"
)]
pub trait FromCall: Sized {
    /// Makes the value.
    ///
    /// # Errors
    /// An error becomes the call's result.
    fn from_call(call: &Call) -> Result<Self>;
}

impl FromCall for Call {
    fn from_call(call: &Call) -> Result<Self> {
        Ok(call.clone())
    }
}

impl FromCall for LocalAgent {
    fn from_call(call: &Call) -> Result<Self> {
        Ok(call.agent().clone())
    }
}

impl FromCall for CancelToken {
    fn from_call(call: &Call) -> Result<Self> {
        Ok(call.cancellation().clone())
    }
}

fn require<T>(found: Option<T>, what: impl FnOnce() -> String) -> Result<T> {
    found.ok_or_else(|| format!("This tool is not set up, so it did not run: {}.", what()).into())
}

impl<S: Service + ?Sized> FromCall for Option<Inject<S>> {
    fn from_call(call: &Call) -> Result<Self> {
        let (service, lease) = call.agent().context().lease().unzip();
        call.0.leases.lock().extend(lease);
        Ok(service.map(Inject))
    }
}

impl<S: Service + ?Sized> FromCall for Inject<S> {
    fn from_call(call: &Call) -> Result<Self> {
        require(Option::from_call(call)?, || format!("no plugin provides `{}`", S::NAME))
    }
}

/// A value of the host's, such as a database pool, given with `.state(value)` on the harness, a
/// preset or an agent. The nearest one of its type counts.
#[derive(Debug)]
pub struct State<T>(pub Arc<T>);

impl<T> State<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T> Clone for State<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for State<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: 'static> FromCall for Option<State<T>> {
    fn from_call(call: &Call) -> Result<Self> {
        Ok(call.agent().context().metadata().cloned())
    }
}

impl<T: 'static> FromCall for State<T> {
    fn from_call(call: &Call) -> Result<Self> {
        require(Option::from_call(call)?, || {
            format!("it needs `.state(…)` of `{}`", type_name::<T>())
        })
    }
}

/// A value that came with the turn's prompt, through [`Run::with`](crate::Run::with).
#[derive(Debug, Clone)]
pub struct With<T>(pub T);

impl<T> Deref for With<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: PromptValue> FromCall for Option<With<T>> {
    fn from_call(call: &Call) -> Result<Self> {
        Ok(call.value()?.map(With))
    }
}

impl<T: PromptValue> FromCall for With<T> {
    fn from_call(call: &Call) -> Result<Self> {
        require(Option::from_call(call)?, || {
            format!("the prompt needs `.with(…)` of `{}`", T::NAME)
        })
    }
}
