//! A store to test on, and short ways to write events.

use std::ops::Deref;
use std::sync::Arc;

use cordis::{IntoPlugin, Root};
use dsh_session::event::*;
use dsh_session::store::StoreError;
use dsh_session::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub struct World {
    pub root: Root,
    pub sessions: Arc<Sessions>,
}

impl World {
    pub async fn on<M>(store: impl IntoPlugin<M>) -> Self {
        let root = Root::tokio();
        root.plugin(sessions);
        root.plugin(store);
        root.fiber().ready().await.unwrap();
        Self { sessions: root.get().unwrap(), root }
    }

    pub async fn create(&self, name: &str) -> Result<Session, StoreError> {
        self.sessions.create(&self.root, SessionHeader::new(id(name))).await
    }

    pub async fn open(&self, name: &str) -> Result<Session, StoreError> {
        self.sessions.open(&self.root, &id(name)).await
    }

    pub async fn read(&self, name: &str) -> Result<Log, StoreError> {
        self.sessions.read(&self.root, &id(name)).await
    }
}

/// The session `s`, with the world that keeps it alive.
pub struct Open {
    pub world: World,
    session: Session,
}

impl Deref for Open {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

pub async fn session(events: impl IntoIterator<Item = LogEvent>) -> Open {
    let world = World::on(memory_store).await;
    let session = world.create("s").await.unwrap();
    append(&session, events);
    Open { world, session }
}

pub fn append(session: &Session, events: impl IntoIterator<Item = LogEvent>) {
    events.into_iter().for_each(|event| drop(session.append(event).unwrap()));
}

pub fn id(name: &str) -> SessionId {
    name.parse().unwrap()
}

pub fn records(log: &Log) -> Vec<Record> {
    log.records().map(|record| Record::clone(record)).collect()
}

pub fn texts(history: &History) -> Vec<String> {
    history.iter().map(|message| message.text()).collect()
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Note(pub Value);

impl CustomEvent for Note {
    const TYPE: &'static str = "test/note";
}

pub fn note(value: impl Into<Value>) -> LogEvent {
    LogEvent::custom(&Note(value.into())).unwrap()
}

pub fn user(text: &str) -> LogEvent {
    Message::user(text).into()
}

pub fn turn_start(turn: u32) -> LogEvent {
    LogEvent::TurnStart(TurnStart {
        turn,
        loop_name: "react".into(),
        loop_version: 1,
        prompt: None,
    })
}

pub fn turn_end(turn: u32) -> LogEvent {
    LogEvent::TurnEnd(TurnEnd { turn, reason: EndReason::Completed })
}

pub fn step_start(turn: u32, step: u32) -> LogEvent {
    LogEvent::StepStart(StepStart { turn, step, inputs: 0 })
}

pub fn step_end(turn: u32, step: u32) -> LogEvent {
    LogEvent::StepEnd(StepNumber { turn, step })
}

pub fn in_step() -> Vec<LogEvent> {
    vec![turn_start(1), step_start(1, 1)]
}

pub fn header() -> RequestHeader {
    RequestHeader::new(Settings::new("test/model".parse().unwrap()))
}

pub fn header_event(header: RequestHeader) -> LogEvent {
    LogEvent::RequestHeader(HeaderChange { header: header.into(), reason: HeaderReason::Initial })
}

pub fn assistant(content: Vec<Block>) -> Message {
    Message::assistant("test/model".parse().unwrap(), content)
}

pub fn reply(message: Message) -> LogEvent {
    let reply = Reply::new(RequestId::Step(0), message, Finish::Stop, Usage::new(3, 4));
    LogEvent::AssistantMessage(reply.into())
}

pub fn call(id: &str) -> ToolCall {
    ToolCall { id: id.into(), name: "look".into(), arguments: "{}".into() }
}

pub fn calling(ids: &[&str]) -> Message {
    assistant(ids.iter().map(|id| Block::ToolCall(call(id))).collect())
}

pub fn outcome(id: &str) -> ToolOutcome {
    ToolOutcome {
        call: id.into(),
        content: vec!["seen".into()],
        error: None,
        meta: Value::Null,
        concludes: false,
        context: Vec::new(),
        reviewed: false,
    }
}

pub fn result(id: &str) -> LogEvent {
    LogEvent::ToolResult(outcome(id).into())
}

pub fn input(id: &str, text: &str) -> Arc<Message> {
    let mut message = Message::user(text);
    message.id = id.into();
    message.into()
}

pub fn queued(id: &str) -> InboxAdded {
    let message = input(id, "queued");
    InboxAdded { queue: Queue::NextTurn, wakes: true, message, values: Arc::default() }
}

pub fn added(id: &str) -> LogEvent {
    LogEvent::InboxAdded(queued(id))
}

pub fn claim(ids: &[&str]) -> LogEvent {
    LogEvent::InboxClaimed(InboxClaimed { ids: ids.iter().map(|id| (*id).into()).collect() })
}

pub fn side(history: std::ops::Range<usize>, extra: Vec<Message>) -> SideRequest {
    let extra = extra.into_iter().map(Arc::new).collect();
    SideRequest { key: "title".into(), header: header().into(), history, extra, place: None }
}

/// An event from its JSON form, which can say what the constructors can't.
pub fn parsed(kind: &str, data: &str) -> LogEvent {
    let line = format!(r#"{{"seq":0,"time":0,"type":"{kind}","data":{data}}}"#);
    serde_json::from_str::<Record>(&line).unwrap().event
}
