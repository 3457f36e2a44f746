//! Standing in for the model after a restart, and noting what the agent does again.

use std::collections::HashMap;
use std::sync::Arc;

use cordis::{Next, Result};
use dsh_session::event::{Place, StepNumber};
use dsh_session::{CallId, Log, LogEvent, RequestId};
use futures_util::stream;
use parking_lot::Mutex;

use crate::Agent;
use crate::model::{ChunkStream, LlmStream};
use crate::testing::recorded::{Recorded, attempt};
use crate::tool::Execute;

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

#[derive(Default)]
pub(super) struct Witness {
    /// Each call whose tool was entered, with the tool's name.
    pub(super) entered: Mutex<Vec<(CallId, String)>>,
    /// The requests of the loop's that were sent though their replies were logged.
    pub(super) repeated: Mutex<Vec<String>>,
    /// The attempts of the first run, each with the sequence number of its end.
    attempts: Mutex<HashMap<Purpose, Vec<(u64, Recorded)>>>,
}

impl Witness {
    /// `agent` has the first `len` records of `whole`.
    pub(super) fn watch(agent: &Agent, whole: &Log, len: u64) -> Result<Arc<Self>> {
        let (mut witness, mut then) = (Self::default(), Log::new(whole.header().clone()));
        for record in whole.records() {
            if let Some((request, stream)) = attempt(&record.event) {
                let purpose = purpose(&then, request, then.position());
                witness.attempts.get_mut().entry(purpose).or_default().push((record.seq, stream));
            }
            then.push(record.clone())?;
        }
        let (witness, agent) = (Arc::new(witness), agent.local().ok_or("the agent is not local")?);
        let (of_tools, of_model) = (witness.clone(), witness.clone());
        let last = || agent.context().listen().priority(i32::MIN);
        last().on(move |call: Execute, next: Next<Execute>| {
            of_tools.entered.lock().push((call.id().clone(), call.name().to_owned()));
            next.run(call)
        });
        last().on(move |event: LlmStream, next: Next<LlmStream>| async move {
            let id = event.request().id();
            let purpose = event.agent().session().read(|log| purpose(log, id, log.position()));
            match of_model.reply(&purpose, len) {
                Some(chunks) => Ok(Box::pin(stream::iter(chunks)) as ChunkStream),
                None => next.run(event).await,
            }
        });
        Ok(witness)
    }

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
