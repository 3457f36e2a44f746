use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use cordis::{BoxFuture, CancelToken};
use dsh_session::event::{Place, Reply, SideRequest};
use dsh_session::{ErrorCode, Failure, InvalidName, LogEvent, Message, RequestHeader, ToolChoice};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use super::memos::{self, Operation, Recalled};
use super::{Halt, TurnState, cancelled};
use crate::LocalAgent;
use crate::model::Retry;
use crate::model::attempt::Attempt;
use crate::output::{self, Wanted};

/// A request beside the conversation, such as for a title, a plan or a verdict. Await it for its
/// reply; several can run at once.
///
/// It is logged with its own header, its range of the history and its own messages. Its reply is
/// logged and counted, but is not streamed, and enters the history only if it is
/// [committed](super::Step::commit).
///
/// ```
/// # use dsh_core::prelude::*;
/// async fn best_of_two(turn: &mut Turn) -> Result<()> {
///     while let Some(mut step) = turn.step().await? {
///         let (a, b) = (step.side("draft"), step.side("draft").temperature(1.0));
///         let (a, b) = futures_util::future::try_join(a.into_future(), b.into_future()).await?;
///         let reply = step.commit(if a.text().len() <= b.text().len() { a } else { b })?;
///         step.call_tools(&reply).await?;
///     }
///     Ok(())
/// }
/// ```
#[derive(Debug)]
#[must_use = "nothing is sent until it is awaited"]
pub struct Side {
    agent: LocalAgent,
    token: CancelToken,
    key: String,
    header: RequestHeader,
    history: Range<usize>,
    extra: Vec<Arc<Message>>,
    error: Option<InvalidName>,
    /// What the model is to mend in a reply.
    problem_of: fn(&Reply) -> Option<String>,
    /// Set if it is an operation of a loop, and so is replayed.
    of_loop: Option<(Arc<TurnState>, Operation)>,
}

impl Side {
    pub(crate) fn new(
        agent: &LocalAgent,
        token: CancelToken,
        key: impl Into<String>,
        header: RequestHeader,
    ) -> Self {
        let history = 0..agent.session().read(dsh_session::Log::settled_len);
        let (agent, key) = (agent.clone(), key.into());
        let (extra, problem_of) = (Vec::new(), |_: &_| None);
        Self { agent, token, key, header, history, extra, error: None, problem_of, of_loop: None }
    }

    pub(super) fn of_loop(self, turn: Arc<TurnState>, operation: Operation) -> Self {
        Self { of_loop: Some((turn, operation)), ..self }
    }

    /// Asks `model`, written `provider/model`.
    pub fn model(mut self, model: &str) -> Self {
        match model.parse() {
            Ok(model) => self.header.settings.model = model,
            Err(error) => self.error = Some(error),
        }
        self
    }

    /// Sets its system prompt.
    pub fn system(mut self, text: impl Into<String>) -> Self {
        self.header.system = text.into();
        self
    }

    /// Sets its sampling temperature.
    pub fn temperature(self, temperature: f64) -> Self {
        self.header(|header| header.settings.temperature = Some(temperature))
    }

    /// Changes anything else of its header.
    pub fn header(mut self, edit: impl FnOnce(&mut RequestHeader)) -> Self {
        edit(&mut self.header);
        self
    }

    /// Shows the model only this range of the history, which must not part a call from its result.
    /// `0..0` shows none. The default is all of it, up to any reply whose calls are still open.
    pub fn history(mut self, range: Range<usize>) -> Self {
        self.history = range;
        self
    }

    /// Adds a message after the history.
    pub fn message(mut self, message: impl Into<Message>) -> Self {
        self.extra.push(Arc::new(message.into()));
        self
    }

    /// Sends it, and reads the reply as a `T`. The model may mend an invalid one twice.
    ///
    /// ```
    /// # use dsh_core::prelude::*;
    /// async fn plan_first(turn: &mut Turn) -> Result<()> {
    ///     let task = turn.prompt().map(|it| it.text()).unwrap_or_default();
    ///     let steps: Vec<String> = turn.side("plan").message(format!("List the steps to: {task}")).typed().await?;
    ///     turn.add_input(format!("Follow this plan: {steps:?}"));
    ///     while let Some(mut step) = turn.step().await? {
    ///         let reply = step.request().await?;
    ///         step.call_tools(&reply).await?;
    ///     }
    ///     Ok(())
    /// }
    /// ```
    ///
    /// # Errors
    /// If a request fails, or with [`InvalidOutput`](ErrorCode::InvalidOutput) if no reply is valid.
    pub async fn typed<T: DeserializeOwned + JsonSchema>(mut self) -> Result<T, Failure> {
        let wanted = Wanted::of::<T>();
        self.header.settings.tool_choice = Some(ToolChoice::None);
        wanted.apply(&mut self.header.settings);
        self.problem_of = |reply| output::read::<T>(&reply.text()).err();
        let reply = self.message(wanted.instruction()).await?;
        output::read(&reply.text()).map_err(|problem| output::invalid(&problem))
    }

    async fn replay_or_send(mut self) -> Result<Reply, Failure> {
        if let Some(error) = &self.error {
            return Err(Failure::new(ErrorCode::UnknownModel, error));
        }
        let Some((turn, operation)) = self.of_loop.take() else { return self.send(None).await };
        turn.begin().await?;
        match turn.memos.recall(&operation, &**turn.agent.context().runtime()).await {
            Recalled::Finished(record) => match &record.event {
                // The process died before it could ask for a repair.
                LogEvent::SideReply(reply) if (self.problem_of)(reply).is_some() => {}
                LogEvent::SideReply(reply) => return Ok(Reply::clone(reply)),
                _ => return memos::decode(&record).unwrap_or_else(|| Err(cancelled())),
            },
            Recalled::Nothing if turn.replaying.load(SeqCst) => turn.halt(Halt::Diverged).await,
            Recalled::Nothing | Recalled::Unfinished => {}
        }
        let sent = self.send(Some(operation.place)).await;
        if let (Err(failure), Ok(())) = (&sent, turn.check_live()) {
            let memo = operation.memo(None, Err(failure.clone()));
            turn.agent.session().append(LogEvent::Memo(memo.into()))?;
        }
        sent
    }

    async fn send(self, place: Option<Place>) -> Result<Reply, Failure> {
        let Self { agent, token, key, header, history, extra, problem_of, .. } = self;
        let _hold = agent.session().hold().await?;
        let mut side = SideRequest { key, header: Arc::new(header), history, extra, place };
        let (mut failed, mut repairs) = (Vec::new(), output::DEFAULT_REPAIRS);
        loop {
            let request = agent.session().transact(|log| log.side_request(side.clone()))?;
            match Attempt::run(&agent, &token, request, &mut failed).await? {
                Ok(reply) => {
                    let Some(problem) = problem_of(&reply) else { return Ok(reply) };
                    repairs = repairs.checked_sub(1).ok_or_else(|| output::invalid(&problem))?;
                    let model = side.header.settings.model.clone();
                    let said = Message::assistant(model, vec![reply.text().into()]);
                    side.extra.extend([said, output::repair_request(&problem)].map(Arc::new));
                }
                Err(Retry::Same) => {}
                Err(Retry::With(model)) => Arc::make_mut(&mut side.header).settings.model = model,
            }
        }
    }
}

impl IntoFuture for Side {
    type Output = Result<Reply, Failure>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let token = self.token.clone();
        Box::pin(async move {
            token.until_cancelled(self.replay_or_send()).await.unwrap_or_else(|| Err(cancelled()))
        })
    }
}
