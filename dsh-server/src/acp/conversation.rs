//! One session with an editor.

use std::sync::Arc;

use agent_client_protocol::v1::ConnectionTo;
use agent_client_protocol::v1::schema::{
    ContentBlock, RequestPermissionOutcome, RequestPermissionRequest, SessionNotification,
};
use agent_client_protocol::{Client, Result};
use dsh_core::commands::Commands;
use dsh_core::cordis::CancelToken;
use dsh_core::prelude::{Answer, EndReason, LocalAgent, Message, Run, json};
use dsh_core::session::event::Ask;
use dsh_core::session::{Block, Log, Update};
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::watch;

use super::{failed, typed, updates};
use crate::picture;

const BY: &str = "the editor's user";

pub(super) struct Conversation {
    pub(super) agent: LocalAgent,
    client: ConnectionTo<Client>,
    /// How many records the editor has been told of.
    told: watch::Sender<u64>,
    /// Cancelled, and replaced, by each cancel.
    work: Mutex<CancelToken>,
}

fn block_of(content: ContentBlock) -> Result<Block> {
    let it = json!(content);
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    match it["type"].as_str() {
        Some("text") => Ok(text(&it["text"]).into()),
        Some("image") => picture::read(&text(&it["data"])).map(Block::from).map_err(failed),
        Some("resource_link") => Ok(format!("\n{}\n", text(&it["uri"])).into()),
        Some("resource") if it["resource"]["text"].is_string() => Ok(format!(
            "\n<file uri={}>\n{}\n</file>\n",
            it["resource"]["uri"],
            text(&it["resource"]["text"])
        )
        .into()),
        _ => Err(failed("a prompt can have text, images and text files")),
    }
}

impl Conversation {
    /// From now on the editor is told of all that happens, in turns that it didn't ask for too.
    pub(super) fn start(agent: LocalAgent, client: ConnectionTo<Client>) -> Result<Arc<Self>> {
        let len = agent.session().read(Log::len);
        let mut follower = agent.session().follow(len);
        let this = Arc::new(Self {
            agent,
            client: client.clone(),
            told: watch::Sender::new(len),
            work: Mutex::default(),
        });
        let own = this.clone();
        client.spawn(async move {
            while let Some(update) = follower.next().await {
                own.tell(updates::live(&update))?;
                if let Update::Record(record) = update {
                    own.told.send_replace(record.seq + 1);
                }
            }
            own.told.send_replace(u64::MAX);
            Ok(())
        })?;
        Ok(this)
    }

    fn tell(&self, updates: impl IntoIterator<Item = Value>) -> Result<()> {
        let note = |update| {
            typed::<SessionNotification>(json!({ "sessionId": self.agent.id(), "update": update }))
        };
        updates.into_iter().try_for_each(|update| self.client.send_notification(note(update)?))
    }

    async fn catch_up(&self) {
        let len = self.agent.session().read(Log::len);
        self.told.subscribe().wait_for(|told| *told >= len).await.ok();
    }

    pub(super) fn replay(&self) -> Result<()> {
        let (log, told) = (self.agent.session().log(), *self.told.borrow());
        self.tell(
            log.records().take_while(|it| it.seq < told).flat_map(|it| updates::past(&it.event)),
        )
    }

    fn commands(&self) -> Vec<(String, String)> {
        self.agent.context().get::<Commands>().map(|it| it.list(&self.agent)).unwrap_or_default()
    }

    pub(super) fn offer_commands(&self) -> Result<()> {
        let all = self
            .commands()
            .into_iter()
            .map(|(name, about)| json!({ "name": name, "description": about }));
        self.tell([json!({ "sessionUpdate": "available_commands_update", "availableCommands": Value::from_iter(all) })])
    }

    pub(super) async fn cancel(&self) {
        std::mem::take(&mut *self.work.lock()).cancel();
        if let Err(failure) = self.agent.cancel().await {
            self.agent.context().report(failure);
        }
    }

    /// For a session that was left waiting.
    pub(super) async fn ask_again(&self) {
        let work = self.work.lock().clone();
        if let Some(Err(error)) = work.until_cancelled(self.see_through(None)).await {
            self.agent.context().report(error);
        }
    }

    /// Gives the reason for which the turn stopped.
    pub(super) fn prompt(
        self: Arc<Self>,
        prompt: Vec<ContentBlock>,
    ) -> impl Future<Output = Result<&'static str>> {
        let work = self.work.lock().clone();
        async move {
            let ended = match work.until_cancelled(self.take(prompt)).await {
                Some(ended) if !work.is_cancelled() => ended,
                _ => self.agent.idle().await.map(|()| "cancelled").map_err(failed),
            };
            self.catch_up().await;
            ended
        }
    }

    async fn take(&self, prompt: Vec<ContentBlock>) -> Result<&'static str> {
        let mut blocks = prompt.into_iter().map(block_of).collect::<Result<Vec<_>>>()?.into_iter();
        let first = blocks.next().ok_or_else(|| failed("the prompt is empty"))?;
        let message = blocks.fold(Message::user(first), Message::and);
        let text = message.text();
        // A prompt may begin with a path.
        let name = text.strip_prefix('/').and_then(|it| it.split_whitespace().next());
        let is_command = self.commands().iter().any(|(it, _)| Some(&**it) == name);
        if let Some(commands) = self.agent.context().get::<Commands>().filter(|_| is_command) {
            self.tell(updates::chunk(
                "agent_message_chunk",
                &commands.run(&self.agent, &text).await.map_err(failed)?,
            ))?;
            return self.see_through(None).await;
        }
        self.see_through(Some(self.agent.run(message))).await
    }

    /// Waits for `run` and the turns that follow it at once, such as a goal's, and puts what they ask to the user.
    async fn see_through(&self, mut run: Option<Run>) -> Result<&'static str> {
        let mut reason = "end_turn";
        loop {
            if let Some(run) = run {
                reason = match run.await.map_err(failed)?.reason {
                    EndReason::MaxTokens => "max_tokens",
                    EndReason::Limit { .. } => "max_turn_requests",
                    EndReason::Blocked { reason } => {
                        return Err(failed(format_args!("the prompt was refused: {reason}")));
                    }
                    EndReason::Cancelled { .. } | EndReason::Interrupted => "cancelled",
                    _ => "end_turn",
                };
            }
            self.agent.idle().await.map_err(failed)?;
            let Some(ask) = self.agent.asks().await.map_err(failed)?.into_iter().next() else {
                return Ok(reason);
            };
            self.catch_up().await;
            let Some(answer) = self.consult(&ask).await? else {
                return self.agent.cancel().await.map(|()| "cancelled").map_err(failed);
            };
            run = Some(self.agent.answer(&ask.id, answer));
        }
    }

    /// `None` if the user has cancelled the turn.
    async fn consult(&self, ask: &Ask) -> Result<Option<Answer>> {
        let labels = match ask.to_approve() {
            Some(_) => vec!["Allow"],
            None => ask.details["options"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|it| it["label"].as_str())
                .collect(),
        };
        if labels.is_empty() {
            return Ok(Some(Answer::reject(
                BY,
                "this editor can show only choices; end your turn with the question",
            )));
        }
        let options = labels.iter().enumerate().map(
            |(at, name)| json!({ "optionId": at.to_string(), "name": name, "kind": "allow_once" }),
        );
        let options = Value::from_iter(
            options
                .chain([json!({ "optionId": "reject", "name": "Reject", "kind": "reject_once" })]),
        );
        let mut call = updates::call(ask.to_approve().unwrap_or(&ask.call));
        let plan = call["rawInput"]["plan"].as_str().filter(|_| call["kind"] == "switch_mode");
        let content = plan.into_iter().chain([&*ask.text]).map(updates::text_content);
        (call["content"], call["toolCallId"]) = (Value::from_iter(content), json!(ask.call.id));
        let request: RequestPermissionRequest =
            typed(json!({ "sessionId": self.agent.id(), "toolCall": call, "options": options }))?;
        let RequestPermissionOutcome::Selected(chosen) =
            self.client.send_request(request).block_task().await?.outcome
        else {
            return Ok(None);
        };
        Ok(Some(match chosen.option_id.0.parse().ok().and_then(|at: usize| labels.get(at)) {
            Some(_) if ask.to_approve().is_some() => Answer::approve(BY),
            Some(label) => Answer::reply(BY, *label),
            None => Answer::reject(BY, "the user said no"),
        }))
    }
}
