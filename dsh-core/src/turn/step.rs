use std::sync::Arc;

use cordis::Result;
use dsh_session::event::{Finish, Memo, MemoKind, Reply, RequestContext, StepNumber, ToolReturned};
use dsh_session::{
    ErrorCode, Failure, History, InvalidName, LogEvent, MessageId, Request, RequestHeader,
    RequestId, Settings, ToolChoice,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::journal::{Calls, Entry};
use super::{Halt, Side, Turn, cancelled, plugin_failure};
use crate::model::attempt::{Attempt, log_reply};
use crate::model::{ChooseSettings, Retry};
use crate::tool::batch::{self, Mode};
use crate::tool::spill::READER;

/// An open step: its input is in the history, and it has room for one reply and that reply's calls.
///
/// It ends at the next [`Turn::step`], or with the turn. Calls that were not run by then are
/// answered with an error, so the history stays valid whatever the loop does.
#[derive(Debug)]
pub struct Step<'t> {
    turn: &'t mut Turn,
    header: RequestHeader,
    reply: Option<MessageId>,
    /// What the log has of the calls of a reply that was replayed.
    logged_calls: Option<Calls>,
}

fn misuse(message: &str) -> Failure {
    Failure::new(ErrorCode::Plugin, message)
}

impl<'t> Step<'t> {
    pub(super) fn new(turn: &'t mut Turn, header: RequestHeader) -> Self {
        Self { turn, header, reply: None, logged_calls: None }
    }

    /// Its number in the turn, from 1, and the turn's.
    pub fn number(&self) -> StepNumber {
        self.turn.position
    }

    /// See [`Turn::history`].
    pub fn history(&self) -> History {
        self.turn.history()
    }

    /// The model, settings, system prompt and tools of this step. Changes are for this step only,
    /// and are logged with its request. During [replay](super#replay) it is not as it was then, so
    /// don't let it decide the loop's path.
    pub fn header_mut(&mut self) -> &mut RequestHeader {
        &mut self.header
    }

    /// Asks `model`, written `provider/model`, in this step.
    ///
    /// # Errors
    /// If the name is malformed.
    pub fn use_model(&mut self, model: &str) -> Result<(), InvalidName> {
        self.header.settings.model = model.parse()?;
        Ok(())
    }

    /// Offers only these of the agent's tools in this step. A call of another is refused. The reader of
    /// [spilled output](crate::Tool::max_output) stays, unless `names` is empty.
    pub fn use_tools(&mut self, names: &[&str]) {
        let stays = |name: &str| names.contains(&name) || name == READER && !names.is_empty();
        self.header.tools.retain(|tool| stays(&tool.name));
    }

    /// A request beside the conversation with this step's header and history, and so a candidate
    /// for [`commit`](Self::commit). `key` says what it is for.
    pub fn side(&self, key: impl Into<String>) -> Side {
        self.turn.side_with(key.into(), self.header.clone())
    }

    /// See [`Turn::memo`].
    ///
    /// # Errors
    /// Those of [`Turn::memo`].
    pub async fn memo<T: Serialize + DeserializeOwned>(
        &self,
        key: impl Into<String>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T, Failure> {
        self.turn.memo(key, work).await
    }

    /// Asks the model, streams its reply to the run, and adds it to the history.
    ///
    /// After a failure, or after the future is dropped, the step still has room for a reply.
    ///
    /// # Errors
    /// If the request fails and no listener retries it, or the step has a reply already.
    pub async fn request(&mut self) -> Result<Reply, Failure> {
        self.turn.state.begin().await?;
        self.check_room()?;
        match self.turn.next_logged() {
            Some(Entry::Reply(reply, calls)) if matches!(reply.request, RequestId::Step(_)) => {
                // It may call only what its own request offered.
                let sent = self.turn.agent().session().read(|log| log.request_header().cloned());
                sent.iter().for_each(|sent| self.offer_only(sent));
                Ok(self.replayed(reply, calls))
            }
            Some(Entry::Noted(Memo {
                kind: MemoKind::Request, failure: Some(failure), ..
            })) => Err(failure),
            None if self.is_open() => self.ask_model().await.inspect_err(|failure| {
                self.turn.note(MemoKind::Request, Err(failure.clone()));
            }),
            _ => self.turn.state.halt(Halt::Diverged).await,
        }
    }

    /// A step that is replayed may have ended long ago.
    fn is_open(&self) -> bool {
        !self.turn.resumed || self.turn.agent().session().read(dsh_session::Log::in_step)
    }

    fn offer_only(&mut self, other: &RequestHeader) {
        self.header.tools.retain(|tool| other.tools.iter().any(|it| it.name == tool.name));
        self.obey_choice(&other.settings);
    }

    /// Not every server enforces the choice of tools.
    fn obey_choice(&mut self, settings: &Settings) {
        match &settings.tool_choice {
            Some(ToolChoice::None) => self.header.tools.clear(),
            Some(ToolChoice::Tool(name)) => self.header.tools.retain(|tool| tool.name == *name),
            Some(ToolChoice::Required) | None => {}
        }
    }

    async fn ask_model(&mut self) -> Result<Reply, Failure> {
        let state = self.turn.state.clone();
        let (agent, mut settings) = (&state.agent, self.header.settings.clone());
        let mut carries_over = settings == self.turn.settings;
        let (mut failed, mut fallback) = (Vec::new(), None);
        loop {
            let event = ChooseSettings { agent: agent.clone(), settings };
            let chosen = agent.context().waterfall(event, |event| async { Ok(event.settings) });
            settings = chosen.await.map_err(plugin_failure)?;
            settings.model = fallback.clone().unwrap_or(settings.model);
            if carries_over && self.turn.settings != settings {
                self.turn.settings.clone_from(&settings);
                let chosen = serde_json::to_value(&settings).unwrap_or_default();
                self.turn.note(MemoKind::Settings, Ok(chosen));
                state.log_noted()?;
            }
            let request = self.log_header(settings.clone())?;
            match Attempt::run(agent, &state.token, request, &mut failed).await? {
                Ok(reply) => {
                    self.obey_choice(&settings);
                    return Ok(self.replied(reply));
                }
                Err(Retry::Same) => {}
                Err(Retry::With(model)) => {
                    settings.model = model.clone();
                    (fallback, carries_over) = (Some(model), false);
                }
            }
        }
    }

    fn log_header(&self, settings: Settings) -> Result<Request, Failure> {
        self.turn.state.check_live()?;
        let agent = self.turn.agent();
        let info = agent.services().models.describe(agent.context(), &settings.model);
        let context = info.map(|info| RequestContext {
            model: settings.model.clone(),
            context_window: info.context_window,
        });
        let mut header = self.header.clone();
        header.settings = settings;
        agent.session().transact(|log| {
            log.set_header(header)?;
            if let Some(context) = context.filter(|context| log.request_context() != Some(context))
            {
                log.append(LogEvent::RequestContext(context))?;
            }
            Ok(log.next_request()?)
        })
    }

    /// Makes the reply of a [side request](Side) this step's reply, and adds it to the history.
    /// Pass the reply that this returns to [`call_tools`](Self::call_tools).
    ///
    /// # Errors
    /// If it doesn't answer a side request of this session, or the step has a reply already.
    pub fn commit(&mut self, mut reply: Reply) -> Result<Reply, Failure> {
        self.turn.state.check_live()?;
        self.turn.state.log_noted()?;
        self.check_room()?;
        let session = self.turn.agent().session().clone();
        let record = match reply.request {
            RequestId::Side(seq) => session.read(|log| log.get(seq).cloned()),
            RequestId::Step(_) => None,
        };
        let Some(LogEvent::SideRequest(side)) = record.as_ref().map(|record| &record.event) else {
            return Err(misuse(
                "only the reply to a side request of this session can be committed",
            ));
        };
        // The reply may call only what both its own request and this step offered.
        self.offer_only(&side.header);
        match self.turn.next_logged() {
            Some(Entry::Reply(logged, calls)) if logged.request == reply.request => {
                Ok(self.replayed(logged, calls))
            }
            None if self.is_open() => {
                Arc::make_mut(&mut reply.message).id = MessageId::default();
                Ok(self.replied(log_reply(&session, reply, LogEvent::AssistantMessage)?))
            }
            _ => {
                self.turn.state.signal(Halt::Diverged);
                Err(cancelled())
            }
        }
    }

    fn check_room(&self) -> Result<(), Failure> {
        match self.reply {
            Some(_) => Err(misuse("a step has one reply; open the next step, or use `side`")),
            None => Ok(()),
        }
    }

    fn replayed(&mut self, reply: Reply, calls: Calls) -> Reply {
        self.turn.owes_calls = calls.began;
        self.logged_calls = Some(calls);
        self.replied(reply)
    }

    fn replied(&mut self, reply: Reply) -> Reply {
        self.reply = Some(reply.message.id.clone());
        (self.turn.unanswered, self.turn.cut_off) = (false, reply.finish == Finish::MaxTokens);
        reply
    }

    /// Runs the calls of this step's reply through the [pipeline](mod@crate::tool), and returns their
    /// results in call order. A tool's failure is a result, not an error.
    ///
    /// If a call waits for an answer, the turn parks here: this never returns, and the loop is
    /// [replayed](super#replay) later. If the future is dropped, calls that had started are treated as
    /// after a crash.
    ///
    /// # Errors
    /// If the turn is cancelled, the store fails, or `reply` is not this step's.
    pub async fn call_tools(&mut self, reply: &Reply) -> Result<Vec<ToolReturned>, Failure> {
        if self.reply.as_ref() != Some(&reply.message.id) {
            return Err(misuse("pass the reply that this step's `request` or `commit` returned"));
        }
        self.turn.state.begin().await?;
        self.turn.owes_calls = false;
        let logged = self.logged_calls.take().map(|calls| (calls.results, calls.history));
        let (mut results, history) = logged.map_or((Vec::new(), None), |it| (it.0, Some(it.1)));
        match self.turn.journal.entries.front() {
            Some((Entry::Noted(Memo { kind: MemoKind::Tools, failure: Some(failure), .. }), _)) => {
                let failure = failure.clone();
                self.turn.next_logged();
                return Err(failure);
            }
            Some(_) => self.turn.journal.then = history.or(self.turn.journal.then.take()),
            None => results.extend(self.run_calls().await?),
        }
        if !results.is_empty() {
            self.turn.unanswered = !results.iter().any(|result| result.concludes);
        }
        Ok(results)
    }

    async fn run_calls(&mut self) -> Result<Vec<ToolReturned>, Failure> {
        self.turn.journal.then = None;
        let state = &self.turn.state;
        let ran = batch::run(state, Mode::Run(&self.header.tools)).await;
        let results = ran.inspect_err(|it| self.turn.note(MemoKind::Tools, Err(it.clone())))?;
        state.check_live()?;
        match results {
            Some(results) => Ok(results),
            None => state.wait_for_calls().await,
        }
    }
}
