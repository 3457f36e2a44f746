//! One prompt to one process.

use std::path::PathBuf;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use agent_client_protocol::schema::ProtocolVersion;
use agent_client_protocol::v1::ConnectionTo;
use agent_client_protocol::v1::schema::{
    CancelNotification, ContentBlock, ContentChunk, InitializeRequest, LoadSessionRequest,
    NewSessionRequest, PermissionOptionKind, PromptRequest, RequestPermissionOutcome,
    RequestPermissionRequest, RequestPermissionResponse, SelectedPermissionOutcome, SessionId,
    SessionNotification, SessionUpdate, StopReason, TextContent,
};
use agent_client_protocol::{
    Agent, ByteStreams, Client, on_receive_notification, on_receive_request,
};
use dsh_core::cordis::{CancelToken, Context, Effect, Result};
use dsh_core::model::Chunk;
use dsh_core::serde_json::{Value, json};
use dsh_core::session::event::Finish;
use dsh_core::world::{Capture, Input, Output, Process};
use tokio::sync::{mpsc, oneshot};

const TO_START: Duration = Duration::from_secs(60);
const TO_STOP: Duration = Duration::from_secs(2);

pub(super) struct Task {
    pub(super) folder: PathBuf,
    /// The one to load, if the program can.
    pub(super) session: Option<String>,
    /// What it is told if it can't.
    pub(super) earlier: Vec<String>,
    pub(super) new: Vec<String>,
}

pub(super) enum Event {
    Said(Chunk),
    Asks(Value, oneshot::Sender<bool>),
    Ended(Result<Finish, String>),
}

/// What else ends a process.
pub(super) struct Stop {
    pub(super) token: CancelToken,
    pub(super) listener: Effect,
}

impl Drop for Stop {
    fn drop(&mut self) {
        self.listener.dispose();
    }
}

/// Dropping it cancels the prompt, and ends the process.
pub(super) struct Link(mpsc::Receiver<Event>);

/// The session's id, and the way to have the prompt sent.
type Ready = oneshot::Sender<(String, oneshot::Sender<()>)>;

impl Link {
    /// Returns once the program has a session.
    pub(super) async fn start(
        ctx: &Context,
        process: Process,
        task: Task,
        stop: Stop,
    ) -> Result<(Self, String, oneshot::Sender<()>)> {
        let ((events, received), (ready, is_ready)) = (mpsc::channel(64), oneshot::channel());
        ctx.spawn(run(process, task, ready, events, stop)).label("an ACP program");
        let mut link = Self(received);
        match ctx
            .runtime()
            .timeout(TO_START, is_ready)
            .await
            .ok_or("the program opened no session within a minute")?
        {
            Ok((session, go)) => Ok((link, session, go)),
            Err(_) => match link.next().await {
                Event::Ended(Err(why)) => Err(why.into()),
                _ => Err("the program opened no session".into()),
            },
        }
    }

    pub(super) async fn next(&mut self) -> Event {
        self.0.recv().await.unwrap_or_else(|| Event::Ended(Err("its program was stopped".into())))
    }
}

async fn run(
    Process { stdin, stdout, stderr, tree }: Process,
    task: Task,
    ready: Ready,
    events: mpsc::Sender<Event>,
    stop: Stop,
) {
    let mut errors = Capture::default();
    let talk = async {
        let abandoned = async {
            stop.token.until_cancelled(events.closed()).await;
            stop.token.cancel();
            tokio::time::sleep(TO_STOP).await;
        };
        let ended = tokio::select! {
            ended = converse(stdin, stdout, task, ready, &events, &stop.token) => ended.map_err(|error| error.to_string()),
            () = abandoned => Ok(StopReason::Cancelled),
        };
        // Its input is closed, and it may want to save its session.
        tree.wait_or_stop(tokio::time::sleep(TO_STOP)).await.ok();
        ended
    };
    let (ended, ()) = tokio::join!(talk, Process::drain(stderr, |bytes| errors.push(bytes)));
    let errors = errors.finish();
    let end = match ended {
        Ok(StopReason::EndTurn) => Ok(Finish::Stop),
        Ok(StopReason::MaxTokens) => Ok(Finish::MaxTokens),
        Ok(other) => Err(format!("its program stopped: {other:?}")),
        Err(why) => Err(format!(
            "its program failed: {why}\n{}",
            &errors[errors.ceil_char_boundary(errors.len().saturating_sub(2000))..]
        )),
    };
    events.send(Event::Ended(end)).await.ok();
}

async fn converse(
    stdin: Input,
    stdout: Output,
    task: Task,
    ready: Ready,
    events: &mpsc::Sender<Event>,
    stop: &CancelToken,
) -> agent_client_protocol::Result<StopReason> {
    // Loading a session replays it.
    let is_live = &AtomicBool::new(false);
    let has_answered = &AtomicBool::new(false);
    let hear = async move |note: SessionNotification, _| {
        let chunk = match note.update {
            SessionUpdate::AgentMessageChunk(ContentChunk {
                content: ContentBlock::Text(it),
                ..
            }) => Chunk::Text(it.text),
            SessionUpdate::AgentThoughtChunk(ContentChunk {
                content: ContentBlock::Text(it),
                ..
            }) => Chunk::Reasoning(it.text),
            SessionUpdate::ToolCall(call) => Chunk::Reasoning(format!("\n[{}]\n", call.title)),
            _ => return Ok(()),
        };
        if is_live.load(SeqCst) {
            has_answered.fetch_or(matches!(&chunk, Chunk::Text(text) if !text.is_empty()), SeqCst);
            events.send(Event::Said(chunk)).await.ok();
        }
        Ok(())
    };
    let client =
        Client.v1().on_receive_notification(hear, on_receive_notification!()).on_receive_request(
            async move |request: RequestPermissionRequest,
                        responder,
                        connection: ConnectionTo<Agent>| {
                has_answered.store(false, SeqCst);
                let answer = decide(request, events.clone());
                connection.spawn(async move { responder.respond(answer.await) })
            },
            on_receive_request!(),
        );
    let main = async |agent: ConnectionTo<Agent>| {
        let (session, parts) = open(&agent, task).await?;
        let (go, may_go) = oneshot::channel();
        if ready.send((session.to_string(), go)).is_err() || may_go.await.is_err() {
            return Ok(StopReason::Cancelled);
        }
        is_live.store(true, SeqCst);
        let prompt =
            parts.into_iter().map(|text| ContentBlock::Text(TextContent::new(text))).collect();
        let mut reply =
            pin!(agent.send_request(PromptRequest::new(session.clone(), prompt)).block_task());
        tokio::select! {
            reply = &mut reply => return Ok(reply?.stop_reason),
            () = stop.cancelled() => agent.send_notification(CancelNotification::new(session))?,
        }
        Ok(reply.await?.stop_reason)
    };
    let ended = client.connect_with(ByteStreams::new(stdin, stdout), main).await?;
    // An empty reply would be taken for a model's failure.
    if ended == StopReason::EndTurn && !has_answered.load(SeqCst) {
        events.send(Event::Said(Chunk::Text("[It gave no answer.]".into()))).await.ok();
    }
    Ok(ended)
}

/// Returns the session, and the parts of the prompt for it.
async fn open(
    agent: &ConnectionTo<Agent>,
    task: Task,
) -> agent_client_protocol::Result<(SessionId, Vec<String>)> {
    let can = agent
        .send_request(InitializeRequest::new(ProtocolVersion::V1))
        .block_task()
        .await?
        .agent_capabilities;
    if let Some(id) = task.session.filter(|_| can.load_session)
        && agent
            .send_request(LoadSessionRequest::new(id.clone(), &task.folder))
            .block_task()
            .await
            .is_ok()
    {
        return Ok((id.into(), task.new));
    }
    let session =
        agent.send_request(NewSessionRequest::new(task.folder)).block_task().await?.session_id;
    let earlier = (!task.earlier.is_empty())
        .then(|| format!("The conversation so far:\n\n{}", task.earlier.join("\n\n")));
    Ok((session, earlier.into_iter().chain(task.new).collect()))
}

/// An approval is for one call, so "always" is never chosen.
async fn decide(
    request: RequestPermissionRequest,
    events: mpsc::Sender<Event>,
) -> RequestPermissionResponse {
    let (call, (answer, allowed)) = (request.tool_call.fields, oneshot::channel());
    let what = json!({ "title": call.title, "kind": call.kind, "input": call.raw_input, "content": call.content });
    events.send(Event::Asks(what, answer)).await.ok();
    let wanted = allowed.await.ok().map(|it| {
        if it { PermissionOptionKind::AllowOnce } else { PermissionOptionKind::RejectOnce }
    });
    RequestPermissionResponse::new(
        match request.options.into_iter().find(|it| Some(it.kind) == wanted) {
            Some(option) => {
                RequestPermissionOutcome::Selected(SelectedPermissionOutcome::new(option.option_id))
            }
            None => RequestPermissionOutcome::Cancelled,
        },
    )
}
