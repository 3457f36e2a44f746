use std::sync::Arc;

use dsh_session::event::{Finish, Reply, RequestContext, StepNumber, ToolReturned};
use dsh_session::{
    ErrorCode, Failure, History, InvalidName, LogEvent, MessageId, Request, RequestHeader,
    RequestId, Settings,
};

use super::{Side, Turn, plugin_failure};
use crate::model::attempt::{Attempt, log_reply};
use crate::model::{ChooseSettings, Retry};
use crate::tool::batch;

/// An open step: its input is in the history, and it has room for one reply and that reply's calls.
///
/// It ends at the next [`Turn::step`], or with the turn. Calls that were not run by then are
/// answered with an error, so the history stays valid whatever the loop does.
#[derive(Debug)]
pub struct Step<'t> {
    turn: &'t mut Turn,
    header: RequestHeader,
    reply: Option<MessageId>,
}

fn misuse(message: &str) -> Failure {
    Failure::new(ErrorCode::Plugin, message)
}

impl<'t> Step<'t> {
    pub(super) fn new(turn: &'t mut Turn, header: RequestHeader) -> Self {
        Self { turn, header, reply: None }
    }

    /// Its number in the turn, from 1, and the turn's.
    pub fn number(&self) -> StepNumber {
        self.turn.position
    }

    /// The messages that the model sees, as of now.
    pub fn history(&self) -> History {
        self.turn.history()
    }

    /// The model, settings, system prompt and tools of this step. Changes are for this step only,
    /// and are logged with its request.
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

    /// Offers only these of the agent's tools in this step. A call of another is refused.
    pub fn use_tools(&mut self, names: &[&str]) {
        self.header.tools.retain(|tool| names.contains(&tool.name.as_str()));
    }

    /// A request beside the conversation with this step's header and history, and so a candidate
    /// for [`commit`](Self::commit). `key` says what it is for.
    pub fn side(&self, key: impl Into<String>) -> Side {
        Side::new(self.turn.agent(), self.turn.state.token.clone(), key, self.header.clone())
    }

    /// Asks the model, streams its reply to the run, and adds it to the history.
    ///
    /// After a failure, or after the future is dropped, the step still has room for a reply.
    ///
    /// # Errors
    /// If the request fails and no listener retries it, or the step has a reply already.
    pub async fn request(&mut self) -> Result<Reply, Failure> {
        self.check_room()?;
        let state = self.turn.state.clone();
        let (agent, mut settings) = (&state.agent, self.header.settings.clone());
        let mut carries_over = settings == self.turn.settings;
        let mut attempt = 0;
        loop {
            attempt += 1;
            let event = ChooseSettings { agent: agent.clone(), settings };
            let chosen = agent.context().waterfall(event, |event| async { Ok(event.settings) });
            settings = chosen.await.map_err(plugin_failure)?;
            if carries_over {
                self.turn.settings.clone_from(&settings);
            }
            let request = self.log_header(settings.clone())?;
            match Attempt::run(agent, &state.token, request, attempt).await? {
                Ok(reply) => return Ok(self.replied(reply)),
                Err(Retry::Same) => {}
                Err(Retry::With(model)) => (settings.model, carries_over) = (model, false),
            }
        }
    }

    fn log_header(&self, settings: Settings) -> Result<Request, Failure> {
        self.turn.check_live()?;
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
        self.check_room()?;
        let session = self.turn.agent().session();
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
        let offered = |name: &str| side.header.tools.iter().any(|tool| tool.name == name);
        self.header.tools.retain(|tool| offered(&tool.name));
        Arc::make_mut(&mut reply.message).id = MessageId::default();
        let reply = log_reply(session, reply, LogEvent::AssistantMessage)?;
        Ok(self.replied(reply))
    }

    fn check_room(&self) -> Result<(), Failure> {
        self.turn.check_live()?;
        match self.reply {
            Some(_) => Err(misuse("a step has one reply; open the next step, or use `side`")),
            None => Ok(()),
        }
    }

    fn replied(&mut self, reply: Reply) -> Reply {
        self.reply = Some(reply.message.id.clone());
        (self.turn.unanswered, self.turn.cut_off) = (false, reply.finish == Finish::MaxTokens);
        reply
    }

    /// Runs the calls of this step's reply through the [pipeline](mod@crate::tool), and returns their
    /// results in call order. A tool's failure is a result, not an error.
    ///
    /// No call runs twice: if the future is dropped, those that had started are reported to the
    /// model as having an unknown outcome.
    ///
    /// # Errors
    /// If the turn is cancelled, the store fails, or `reply` is not this step's.
    pub async fn call_tools(&mut self, reply: &Reply) -> Result<Vec<ToolReturned>, Failure> {
        if self.reply.as_ref() != Some(&reply.message.id) {
            return Err(misuse("pass the reply that this step's `request` or `commit` returned"));
        }
        let results = batch::run(&self.turn.state, Some(&self.header.tools)).await?;
        if !results.is_empty() {
            self.turn.unanswered = !results.iter().any(|result| result.concludes);
        }
        self.turn.check_live()?;
        Ok(results)
    }
}
