//! Listing. These checks come first, while the storage has only their sessions.

use cordis::Result;

use super::writing::turn_start;
use super::{World, header, same};
use crate::event::{Ask, AskKind, Finish, InboxAdded, Park, Queue, Reply, StepStart, TurnPark};
use crate::store::Filter;
use crate::{Block, Log, LogEvent, Message, RequestId, SessionState, ToolCall, Usage};

/// The ids on each page.
async fn pages(world: &World, filter: Filter) -> Result<Vec<String>> {
    let (mut pages, mut after) = (Vec::new(), None);
    loop {
        let page = world.sessions.list(world.ctx(), filter.clone().after(after)).await?;
        pages.push(page.sessions.iter().map(|info| info.header.id.as_str()).collect());
        let Some(next) = page.next.filter(|_| pages.len() < 100) else { return Ok(pages) };
        after = Some(next.to_string().parse()?);
    }
}

pub(super) async fn pages_cover_every_session_once(a: &World, b: &World) -> Result<()> {
    same(pages(a, Filter::all()).await?, [""])?;
    let ada = Some("ada");
    let all = [("d", 1, ada), ("c", 2, Some("bob")), ("B", 9, None), ("a", 9, ada), ("e", 10, ada)];
    for (name, time, owner) in all {
        let mut header = header(name, None)?;
        header.created_at = time;
        a.sessions.import(a.ctx(), &Log::new(header), owner.map(Into::into)).await?;
    }
    same(pages(b, Filter::all()).await?, ["eaBcd"])?;
    same(pages(b, Filter::all().limit(2)).await?, ["ea", "Bc", "d"])?;
    same(pages(b, Filter::owned_by("ada").limit(1)).await?, ["e", "a", "d"])?;
    same(pages(b, Filter::owned_by("Ada")).await?, [""])?;

    let next = b.sessions.list(b.ctx(), Filter::all().limit(2)).await?.next;
    a.delete("a").await?;
    let rest = b.sessions.list(b.ctx(), Filter::all().after(next)).await?.sessions;
    same(rest.iter().map(|info| info.header.id.as_str()).collect::<String>(), "Bcd")
}

pub(super) async fn sessions_are_listed_by_state(a: &World, b: &World) -> Result<()> {
    let (message, values) = (Message::user("Hi").into(), Default::default());
    let prompt = InboxAdded { queue: Queue::NextTurn, wakes: true, message, values };
    let call = ToolCall { id: "c".into(), name: "pay".into(), arguments: "{}".into() };
    let calling = Message::assistant("a/b".parse()?, vec![Block::ToolCall(call.clone())]);
    let reply = Reply::new(RequestId::Step(2), calling, Finish::ToolCalls, Usage::default());
    let asking = vec![
        turn_start(),
        LogEvent::StepStart(StepStart { turn: 1, step: 1, inputs: 0 }),
        LogEvent::AssistantMessage(reply.into()),
        LogEvent::ToolCall(call.clone().into()),
        LogEvent::Ask(Ask::new("k".into(), call, AskKind::Approval, "It costs.").into()),
    ];
    let paused = vec![turn_start(), LogEvent::TurnPark(TurnPark { why: Park::Pause })];
    let sessions = [
        ("i", vec![Message::user("Hi").into()]),
        ("p", paused),
        ("t", vec![turn_start()]),
        ("u", vec![LogEvent::InboxAdded(prompt)]),
        ("w", asking),
    ];
    for (name, events) in sessions {
        let session = a.sessions.create(a.ctx(), header(name, Some("states"))?).await?;
        for event in events {
            session.append(event)?;
            session.flush().await?;
        }
        session.close().await?;
    }
    // A fork has its state before it has an event of its own, and no ask of its source's.
    for (source, name) in [("t", "x"), ("w", "y")] {
        let header = header(name, Some("states"))?;
        a.sessions.fork(a.ctx(), &source.parse()?, None, header).await?.close().await?;
    }
    let listed = async |state| pages(b, Filter::owned_by("states").state(state).limit(3)).await;
    same(listed(SessionState::Idle).await?, ["i"])?;
    same(listed(SessionState::Paused).await?, ["p"])?;
    same(listed(SessionState::Unfinished).await?, ["yxu", "t"])?;
    same(pages(b, Filter::all().state(SessionState::Waiting)).await?, ["w"])
}
