//! Listeners and dispatches, each call checked against the model as it happens.

use std::sync::Arc;

use cordis::event::Mode;
use cordis::{Error, Event, KernelError, Next, Result};
use parking_lot::Mutex;

use super::case::{Behaviour, Fault};
use super::record::{Kind, Record, ensure};
use super::spec::{self, Listener, Options, Outcome, ROOT, Reply};
use super::world::{Wait, World};

const SITUATION: &str = "request from a listener";

/// One dispatch: whom the model expects yet, and who was called.
struct Progress {
    mode: Mode,
    expected: std::vec::IntoIter<usize>,
    calls: Vec<(usize, Reply)>,
}

type Shared = Arc<Mutex<Progress>>;

#[derive(Event)]
#[event(name = "emit")]
struct Emitted(Shared);

#[derive(Event)]
#[event(name = "bail", bail(usize))]
struct Bailed(Shared);

#[derive(Clone, Event)]
#[event(name = "parallel", parallel(usize))]
struct Fanned(Shared);

#[derive(Clone, Event)]
#[event(name = "serial", serial(usize))]
struct Queued(Shared);

#[derive(Event)]
#[event(name = "waterfall", waterfall(Vec<usize>))]
struct Nested(Shared, Vec<usize>);

struct Tag(bool);

impl Progress {
    fn is_over(&self) -> bool {
        self.calls.last().is_some_and(|call| spec::ends_dispatch(self.mode, call.1))
    }

    /// Goes on to the listener `next`, or to the end. Only those that were removed may be skipped.
    fn advance(&mut self, record: &mut Record, next: Option<usize>) {
        for id in self.expected.by_ref() {
            if Some(id) == next {
                return;
            }
            ensure!(record, !record.is_live(id) || record.is_leaving(id), "listener {id} skipped");
            record.reached("listener removed before its turn", true);
        }
        ensure!(record, next.is_none(), "listener {next:?} called out of turn or out of scope");
    }
}

#[derive(Clone)]
struct Ear {
    world: World,
    id: usize,
    load: usize,
    once: bool,
    answers: bool,
    behaviour: Behaviour,
    _probe: Arc<()>,
}

impl Ear {
    fn begin(&self, progress: &Shared) -> Option<(Fault, usize)> {
        let (mut record, mut progress, id) = (self.world.record.lock(), progress.lock(), self.id);
        ensure!(record, record.is_live(id), "listener {id} called after its removal");
        ensure!(record, !progress.is_over(), "listener {id} called after the dispatch ended");
        progress.advance(&mut record, Some(id));
        record.effects[id].removed |= self.once;
        record.reached("once listener called", self.once);
        let failure = self.behaviour.fault.map(|fault| (fault, record.inject()));
        record.reached("failed listener", failure.is_some());
        let reply = if self.answers { Reply::Answer } else { Reply::Pass };
        progress.calls.push((id, failure.map_or(reply, |failure| Reply::Fail(failure.1))));
        failure
    }

    fn hear(&self, progress: &Shared) -> Result<Option<usize>> {
        let failure = self.begin(progress);
        self.world.detach(self.world.meddle(self.load, self.behaviour, SITUATION));
        self.world.fail(failure).map(|()| self.answers.then_some(self.id))
    }

    async fn hear_slowly(&self, progress: &Shared) -> Result<Option<usize>> {
        let failure = self.begin(progress);
        self.world.linger(self.load, self.behaviour, SITUATION).await;
        let mut record = self.world.record.lock();
        ensure!(record, !record.loads[self.load].ended, "listener {} outlived its load", self.id);
        let leaving = record.is_leaving(self.id);
        record.reached("unload waits for a listener", leaving);
        drop(record);
        self.world.fail(failure).map(|()| self.answers.then_some(self.id))
    }
}

impl World {
    pub fn listen(&self, load: usize, options: Options, answers: bool, behaviour: Behaviour) {
        let mut record = self.record.lock();
        let scope = record.fibers[record.loads[load].fiber].scope;
        let (id, _probe) =
            record.add_effect(load, |id| Kind::Listener(Listener { id, scope, options }));
        drop(record);
        let Options { mode, priority, prepend, once, global, tagged } = options;
        let ear = Ear { world: self.clone(), id, load, once, answers, behaviour, _probe };
        let ctx = self.context(load).extend(Tag(tagged));
        let listen = ctx.listen().priority(priority);
        let listen = if prepend { listen.prepend() } else { listen };
        let listen = if once { listen.once() } else { listen };
        let listen = if global { listen.global() } else { listen };
        let effect = match mode {
            Mode::Emit => listen.on(move |event: &Emitted| ear.hear(&event.0).map(drop)),
            Mode::Bail => listen.on(move |event: &Bailed| ear.hear(&event.0)),
            Mode::Parallel => listen.on(move |event: Fanned| async move {
                ear.hear_slowly(&event.0).await.map(|_| id)
            }),
            Mode::Serial => {
                listen.on(|event: Queued| async move { ear.hear_slowly(&event.0).await })
            }
            Mode::Waterfall => listen.on(move |mut event: Nested, next: Next<Nested>| async move {
                let answer = ear.hear_slowly(&event.0).await?;
                event.1.push(id);
                let mut result = if answer.is_some() { event.1 } else { next.run(event).await? };
                result.push(id);
                Ok(result)
            }),
        };
        self.keep(id, effect);
    }

    pub fn dispatch(&self, load: usize, mode: Mode, filtered: bool) -> Wait {
        let (world, mut ctx) = (self.clone(), self.context(load));
        if filtered {
            ctx = ctx.filter(|listener| listener.metadata::<Tag>().is_some_and(|tag| tag.0));
        }
        let mut run = Box::pin(async move {
            let progress = world.expect(load, mode, filtered);
            let event = progress.clone();
            let listed = |result: Result<Option<usize>>| {
                result.map(|answer| answer.into_iter().collect()).map_err(|error| vec![error])
            };
            let result = match mode {
                Mode::Emit => {
                    ctx.emit(&Emitted(event));
                    Ok(Vec::new())
                }
                Mode::Bail => listed(ctx.bail(&Bailed(event))),
                Mode::Serial => listed(ctx.serial(Queued(event)).await),
                Mode::Parallel => ctx.parallel(Fanned(event)).await.map_err(|error| match error {
                    KernelError::Listeners(errors) => errors,
                    other => vec![other.into()],
                }),
                Mode::Waterfall => {
                    let terminal =
                        |event: Nested| async move { Ok([event.1, vec![ROOT]].concat()) };
                    ctx.waterfall(Nested(event, Vec::new()), terminal).await.map_err(|it| vec![it])
                }
            };
            world.judge(&mut progress.lock(), result);
        });
        if matches!(mode, Mode::Emit | Mode::Bail) {
            futures_util::FutureExt::now_or_never(&mut run).unwrap();
            return Wait::None;
        }
        Wait::Safe(run)
    }

    fn expect(&self, load: usize, mode: Mode, filtered: bool) -> Shared {
        let mut record = self.record.lock();
        let above = |fiber: usize| vec![record.fibers[fiber].mounted.parent];
        let scopes = spec::reach(vec![record.loads[load].fiber], above);
        let listeners = record.effects.iter().filter_map(|effect| match effect.kind {
            Kind::Listener(listener) if record.is_live(listener.id) => Some(listener),
            _ => None,
        });
        let foreign = |it: Listener| it.options.mode == mode && !scopes.contains(&it.scope);
        let passed_over = listeners.clone().any(foreign);
        let expected = spec::audience(listeners, mode, &scopes, filtered).into_iter();
        record.reached("listener in another scope", passed_over);
        Arc::new(Mutex::new(Progress { mode, expected, calls: Vec::new() }))
    }

    fn judge(&self, progress: &mut Progress, result: Result<Vec<usize>, Vec<Error>>) {
        let mut record = self.record.lock();
        if !progress.is_over() {
            progress.advance(&mut record, None);
        }
        let got: Outcome =
            result.map_err(|errors| errors.iter().filter_map(|it| record.surfaced(it)).collect());
        let Progress { mode, ref calls, .. } = *progress;
        let expected = spec::outcome(mode, calls);
        ensure!(record, got == expected, "{mode:?} gave {got:?}, not {expected:?}");
        let situation = match mode {
            Mode::Emit => "emit to several",
            Mode::Bail => "bail to several",
            Mode::Parallel => "parallel to several",
            Mode::Serial => "serial to several",
            Mode::Waterfall => "waterfall to several",
        };
        record.reached(situation, calls.len() > 1);
    }
}
