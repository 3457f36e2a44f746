//! Standing in for the model after a restart, and noting what the agent does again.

use std::collections::HashMap;
use std::sync::Arc;

use cordis::{Next, Result};
use dsh_session::event::{Place, StepNumber};
use dsh_session::{CallId, Log, LogEvent, RequestId, SessionId};
use futures_util::stream;
use parking_lot::Mutex;

use super::family::Family;
use crate::LocalAgent;
use crate::model::{ChunkStream, LlmStream};
use crate::testing::recorded::{Recorded, attempt};
use crate::tool::{Execute, ToolOutput};

/// What a request is for, whichever run makes it: the turn, the step, and any side request's key and
/// place.
type Purpose = (u32, u32, Option<(String, Option<Place>)>);

fn purpose(log: &Log, request: RequestId, at: StepNumber) -> Purpose {
    let side = match request {
        RequestId::Side(seq) => log.get(seq).map(|record| &record.event),
        RequestId::Step(_) => None,
    };
    match side {
        Some(LogEvent::SideRequest(side)) => {
            let step = side.place.map_or(at.step, |place| place.step);
            (at.turn, step, Some((side.key.clone(), side.place)))
        }
        _ => (at.turn, at.step, None),
    }
}

/// One entry of a tool.
pub(super) struct Entry {
    pub(super) call: CallId,
    pub(super) tool: String,
    /// How many records the log had then.
    pub(super) at: u64,
    pub(super) returned: Option<ToolOutput>,
}

#[derive(Default)]
pub(super) struct Witness {
    pub(super) entries: Mutex<Vec<Entry>>,
    /// The requests of the loop's that were sent though their replies were logged.
    pub(super) repeated: Mutex<Vec<String>>,
    /// The attempts of the first run, each with the sequence number of its end.
    attempts: Mutex<HashMap<Purpose, Vec<(u64, Recorded)>>>,
}

/// One for an agent, and one for each of its subagents.
#[derive(Clone, Default)]
pub(super) struct Witnesses(Arc<Mutex<HashMap<SessionId, Arc<Witness>>>>);

impl Witnesses {
    pub(super) fn of(&self, session: &SessionId) -> Arc<Witness> {
        self.0.lock().entry(session.clone()).or_default().clone()
    }

    /// Notes what the tools do.
    pub(super) fn watch(agent: &LocalAgent) -> Self {
        let witnesses = Self::default();
        let (all, last) = (witnesses.clone(), agent.context().listen().priority(i32::MIN));
        last.on(move |call: Execute, next: Next<Execute>| async move {
            let noted = all.of(call.agent().id());
            let (id, at) = (call.id().clone(), call.agent().session().read(Log::len));
            let entry = Entry { call: id.clone(), tool: call.name().into(), at, returned: None };
            noted.entries.lock().push(entry);
            let output = next.run(call).await?;
            if let Some(entry) = noted.entries.lock().iter_mut().rfind(|entry| entry.call == id) {
                entry.returned = Some(output.clone());
            }
            Ok(output)
        });
        witnesses
    }

    /// Answers the requests from `whole`, of which the store has `stored`.
    pub(super) fn stand_in(
        &self,
        agent: &LocalAgent,
        whole: &Family,
        stored: &Family,
    ) -> Result<()> {
        for (id, log) in whole {
            let mut then = Log::new(log.header().clone());
            for record in log.records() {
                if let Some((request, stream)) = attempt(&record.event) {
                    let purpose = purpose(&then, request, then.position());
                    self.of(id)
                        .attempts
                        .lock()
                        .entry(purpose)
                        .or_default()
                        .push((record.seq, stream));
                }
                then.push(record.clone())?;
            }
        }
        let lens = Arc::new(HashMap::<_, _>::from_iter(
            stored.iter().map(|(id, log)| (id.clone(), log.len())),
        ));
        let (all, last) = (self.clone(), agent.context().listen().priority(i32::MIN));
        last.on(move |event: LlmStream, next: Next<LlmStream>| async move {
            let (id, session) = (event.request().id(), event.agent().session());
            let purpose = session.read(|log| purpose(log, id, log.position()));
            match all.of(session.id()).reply(&purpose, lens.get(session.id()).copied().unwrap_or(0))
            {
                Some(chunks) => Ok(Box::pin(stream::iter(chunks)) as ChunkStream),
                None => next.run(event).await,
            }
        });
        Ok(())
    }
}

impl Witness {
    /// The next attempt that the crash lost, or else the last one again. `None` if the first run made no
    /// such request, as when the loop reacts to an unknown outcome.
    fn reply(&self, purpose: &Purpose, len: u64) -> Option<Recorded> {
        let mut attempts = self.attempts.lock();
        let attempts = attempts.get_mut(purpose)?;
        while attempts.len() > 1 {
            let (seq, stream) = attempts.remove(0);
            if seq >= len {
                return Some(stream);
            }
        }
        let (seq, stream) = attempts.first()?;
        if *seq < len && stream.iter().all(Result::is_ok) {
            self.repeated.lock().extend(match purpose {
                (_, step, None) => Some(format!("the request of step {step}")),
                (.., Some((key, place))) => place.map(|_| format!("the side request `{key}`")),
            });
        }
        Some(stream.clone())
    }
}
