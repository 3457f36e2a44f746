//! The logs of an agent and its subagents, as they are at each moment.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cordis::Result;
use dsh_session::{Appended, Log, Record, SessionId, Sessions};
use parking_lot::Mutex;

use crate::LocalAgent;
use crate::agent::Agents;
use crate::subagent::Subagent;

pub(super) type Family = BTreeMap<SessionId, Log>;
pub(super) type Event = (SessionId, Arc<Record>);

/// Each record in the order of appending, with its session.
#[derive(Clone, Default)]
pub(super) struct Timeline(Arc<Mutex<Vec<Event>>>);

impl Timeline {
    pub(super) fn of(agent: &LocalAgent) -> Self {
        let earlier = Vec::from_iter(
            agent.session().log().records().map(|it| (agent.id().clone(), it.clone())),
        );
        let timeline = Self(Arc::new(Mutex::new(earlier)));
        let own = timeline.clone();
        agent.context().on(move |it: &Appended| {
            own.0.lock().push((it.session.id().clone(), it.record.clone()))
        });
        timeline
    }

    pub(super) fn events(&self) -> Vec<Event> {
        self.0.lock().clone()
    }

    /// The logs that it has seen grow, and those in `stored`.
    pub(super) async fn family(&self, agent: &LocalAgent, stored: &Family) -> Result<Family> {
        let sessions = agent.context().get::<Sessions>().ok_or("the harness has no sessions")?;
        let mut family = Family::from([(agent.id().clone(), agent.export().await?)]);
        for id in self.events().iter().map(|(id, _)| id).chain(stored.keys()) {
            if !family.contains_key(id) {
                family.insert(id.clone(), sessions.export(agent.context(), id).await?);
            }
        }
        Ok(family)
    }
}

/// What a crash after `events` leaves of `whole`, after a round trip through JSON.
pub(super) fn stored_part(whole: &Family, events: &[Event]) -> Result<Family> {
    let mut family = Family::new();
    for (id, log) in whole {
        let Some((_, last)) = events.iter().rfind(|(of, _)| of == id) else { continue };
        let mut part = Log::new(log.header().clone());
        for record in log.records().take_while(|record| record.seq <= last.seq) {
            part.push(serde_json::from_str::<Record>(&serde_json::to_string(record)?)?)?;
        }
        family.insert(id.clone(), part);
    }
    Ok(family)
}

/// Waits until the subagents in the background have done, and have had a moment to say so.
pub(in crate::testing) async fn subagents_at_rest(agent: &LocalAgent) -> Result<()> {
    let agents = agent.context().get::<Agents>().ok_or("the harness has no agents")?;
    for _moment in 0..3 {
        for subagent in Subagent::all(agent) {
            agent.context().runtime().sleep(Duration::from_millis(1)).await;
            if let Some(open) = agents.get(subagent.id()) {
                open.idle().await?;
            }
        }
    }
    Ok(())
}
