//! Carries out operations on a real kernel, and keeps the record of them.

use std::ops::Deref;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Duration;

use cordis::{BoxFuture, Context, Effect, FiberState, KernelError, Result, Runtime};
use futures_util::FutureExt;
use parking_lot::Mutex;

use super::case::{Behaviour, Blueprint, Fault, Isolation, Op, Request, Target};
use super::plugin::{lookup, plugin, with_service};
use super::record::{FiberRecord, Kind, Record, ensure};
use super::spec::{Mounted, Need, Offer, ROOT, SERVICES};

/// Far more than any sequence needs, unless the kernel reloads without end.
const MOST_LOADS: usize = 1500;

#[derive(Clone)]
pub struct World(pub Arc<Shared>);

pub struct Shared {
    pub record: Mutex<Record>,
    pub blueprints: Vec<Blueprint>,
    pub runtime: Arc<dyn Runtime>,
    pub verbose: bool,
}

impl Deref for World {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

/// The rest of an operation.
pub enum Wait {
    None,
    /// A callback that awaited this might wait for another that waits for it.
    Detached(BoxFuture<'static, ()>),
    Safe(BoxFuture<'static, ()>),
}

impl World {
    pub fn trace(&self, line: std::fmt::Arguments<'_>) {
        if self.verbose {
            println!("{:>5?} {line}", self.runtime.elapsed());
        }
    }

    pub fn context(&self, load: usize) -> Context {
        self.record.lock().loads[load].ctx.clone()
    }

    pub fn detach(&self, wait: Wait) {
        let (Wait::Detached(wait) | Wait::Safe(wait)) = wait else { return };
        self.record.lock().open_waits += 1;
        let world = self.clone();
        self.runtime.spawn(Box::pin(async move {
            wait.await;
            world.record.lock().open_waits -= 1;
        }));
    }

    /// Makes a request on behalf of `caller`, a load.
    pub fn request(&self, caller: usize, request: Request) -> Wait {
        let load = request.through.and_then(|pick| self.record.lock().pick_load(pick));
        let load = load.unwrap_or(caller);
        self.trace(format_args!("load {caller} asks through load {load}: {:?}", request.op));
        self.perform(caller, load, request.op, true)
    }

    /// `aimed` is false for a setup's own work, which can't be the reason for its load.
    fn perform(&self, caller: usize, load: usize, op: Op, aimed: bool) -> Wait {
        match op {
            Op::Mount { config, needs, isolation, declares } => {
                self.mount(load, Some((config, needs, declares)), isolation, aimed);
            }
            Op::Scope(isolation) => self.mount(load, None, isolation, aimed),
            Op::Provide { service, sour } => self.provide(load, service, sour, aimed),
            Op::Listen { options, answers, behaviour } => {
                self.listen(load, options, answers, behaviour);
            }
            Op::Defer { sync, behaviour } => self.defer(load, sync, behaviour),
            Op::Spawn => {
                let (id, probe) = self.record.lock().add_effect(load, |_| Kind::Task);
                let task = async move {
                    let _probe = probe;
                    std::future::pending::<()>().await;
                };
                self.keep(id, self.context(load).spawn(task));
            }
            Op::Withdraw(pick) => {
                let id = self.record.lock().pick_effect(pick, |it| matches!(it, Kind::Offer(_)));
                return id.and_then(|id| self.undo(id, true)).unwrap_or(Wait::None);
            }
            Op::Undo { effect, awaited } => {
                let plain = |kind| !matches!(kind, Kind::Offer(_) | Kind::Fiber(_));
                let id = self.record.lock().pick_effect(effect, plain);
                return id.and_then(|id| self.undo(id, awaited)).unwrap_or(Wait::None);
            }
            Op::Dispose(target) | Op::Restart(target) | Op::Update(target, _) => {
                return self.steer(caller, target, op).unwrap_or(Wait::None);
            }
            Op::Dispatch { mode, filtered } => return self.dispatch(load, mode, filtered),
        }
        Wait::None
    }

    pub fn keep(&self, id: usize, effect: Effect) {
        let (mut record, handle) = (self.record.lock(), effect.registered().ok());
        record.registered(id, handle.is_some());
        record.effects[id].handle = handle;
    }

    /// Mounts a plugin, or else opens a scope.
    fn mount(
        &self,
        load: usize,
        subject: Option<(usize, [Need; SERVICES], bool)>,
        isolation: Isolation,
        aimed: bool,
    ) {
        let mut ctx = self.context(load);
        let mut record = self.record.lock();
        let (id, parent) = (record.fibers.len(), record.loads[load].fiber);
        let mut mounted = Mounted { id, parent, ..record.fibers[parent].mounted };
        (mounted.needs, mounted.declares) = ([Need::No; SERVICES], [false; SERVICES]);
        if let Some((service, label)) = isolation {
            mounted.labels[service] = label.unwrap_or(100 + id);
            ctx = with_service!(service, S => match label {
                Some(label) => ctx.isolate_as::<S>(label as u64),
                None => ctx.isolate::<S>(),
            });
        }
        if let Some((config, needs, declares)) = subject {
            mounted.needs = needs;
            for op in &self.blueprints[config].ops {
                if let Op::Provide { service, .. } = op {
                    mounted.declares[*service] = declares;
                }
            }
        }
        let (effect, probe) = record.add_effect(load, |_| Kind::Fiber(id));
        let scope = if subject.is_some() { record.fibers[parent].scope } else { id };
        let config = subject.map(|subject| subject.0);
        record.fibers.push(FiberRecord::new(mounted, effect, scope, config));
        record.targets.extend(aimed.then_some(id));
        drop(record);
        self.trace(format_args!("load {load} mounts fiber {id}: {:?}", mounted.needs));

        let accepted = if let Some(config) = config {
            let fiber = ctx.plugin(plugin(self.clone(), &mounted, config, probe));
            let refused = fiber.settled().now_or_never();
            let accepted = !matches!(refused, Some(Err(KernelError::Inactive)));
            self.record.lock().fibers[id].handle = accepted.then_some(fiber);
            accepted
        } else if let Ok(scope) = ctx.scope(id.to_string()) {
            self.open(id, &scope, None, [None; SERVICES]);
            scope.defer(move || drop(probe));
            true
        } else {
            false
        };
        self.record.lock().registered(effect, accepted);
    }

    /// Records a load, and its end by the disposer that must run last.
    pub fn open(
        &self,
        fiber: usize,
        ctx: &Context,
        config: Option<usize>,
        bound: [Option<usize>; SERVICES],
    ) -> usize {
        let load = self.record.lock().begin_load(fiber, ctx, config, bound);
        self.trace(format_args!("fiber {fiber} begins load {load}, bound to {bound:?}"));
        let (world, own) = (self.clone(), ctx.clone());
        ctx.defer(move || {
            world.trace(format_args!("fiber {fiber} ends load {load}"));
            let kept = (0..SERVICES).all(|it| bound[it].is_none() || lookup(&own, it) == bound[it]);
            let mut record = world.record.lock();
            ensure!(record, kept, "load {load} lost a service before its last disposer");
            record.end_load(load);
        });
        load
    }

    pub fn setup(
        self,
        fiber: usize,
        ctx: Context,
        config: usize,
        bound: [Option<usize>; SERVICES],
    ) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            let load = self.open(fiber, &ctx, Some(config), bound);
            if load > MOST_LOADS {
                ensure!(self.record.lock(), false, "the kernel reloads without end");
                std::future::pending::<()>().await;
            }
            self.record.lock().loads[load].in_setup = true;
            let Blueprint { ref ops, mut then, picky } = self.blueprints[config];
            for &op in ops {
                self.perform(load, load, op, false);
            }
            self.linger(load, then, "request from a setup").await;

            let mut record = self.record.lock();
            let needs = record.fibers[fiber].mounted.needs;
            let required = (0..SERVICES).filter(|&it| needs[it] == Need::Required);
            if picky && required.filter_map(|it| record.offer(bound[it]?)).any(|it| it.sour) {
                then.fault = Some(Fault::Error);
            }
            let failure = then.fault.map(|fault| (fault, record.inject()));
            record.reached("stale during setup", ctx.is_stale());
            record.reached("failed setup", failure.is_some());
            record.loads[load].failure = failure.map(|failure| failure.1);
            record.loads[load].in_setup = false;
            record.fibers[fiber].successes += isize::from(failure.is_none() && !ctx.is_stale());
            drop(record);
            self.fail(failure)
        })
    }

    fn provide(&self, load: usize, service: usize, sour: bool, aimed: bool) {
        let mut record = self.record.lock();
        let owner = record.loads[load].fiber;
        let slot = record.fibers[owner].mounted.slot(service);
        // A provider that is on its way out may or may not have left the slot.
        let rivals = (0..record.effects.len()).filter(|&id| {
            let effect = &record.effects[id];
            record.offer(id).is_some_and(|offer| offer.slot == slot) && !effect.removed
        });
        let holders = rivals.map(|id| &record.loads[record.effects[id].load]);
        let staying = holders.filter(|load| !load.ended).map(|load| !load.ctx.is_stale()).max();
        let (id, _probe) =
            record.add_effect(load, |id| Kind::Offer(Offer { id, owner, slot, sour }));
        drop(record);
        self.trace(format_args!("load {load} provides {slot:?} as {id}"));

        let ctx = self.context(load);
        match with_service!(service, S => ctx.provide(Arc::new(S { offer: id, _probe }))) {
            Ok(effect) => {
                self.keep(id, effect);
                let mut record = self.record.lock();
                ensure!(record, staying != Some(true), "{slot:?} took a second provider");
                record.target_slots.extend(aimed.then_some(slot));
            }
            Err(KernelError::Duplicate { .. }) => {
                let mut record = self.record.lock();
                ensure!(record, staying.is_some(), "the empty {slot:?} refused a provider");
                (record.effects[id].removed, record.effects[id].buried) = (true, true);
                record.reached("second provider", true);
            }
            Err(_) => self.record.lock().registered(id, false),
        }
    }

    fn defer(&self, load: usize, sync: bool, behaviour: Behaviour) {
        let fresh = |_| Kind::Disposer { started: false, ended: false };
        let (id, probe) = self.record.lock().add_effect(load, fresh);
        let (world, ctx) = (self.clone(), self.context(load));
        let end = move |world: World| {
            drop(probe);
            let mut record = world.record.lock();
            record.effects[id].kind = Kind::Disposer { started: true, ended: true };
            let failure = behaviour.fault.map(|fault| (fault, record.inject()));
            record.reached("failed disposer", failure.is_some());
            drop(record);
            world.fail(failure)
        };
        let effect = if sync {
            ctx.defer(move || {
                world.record.lock().start_disposer(id);
                world.detach(world.meddle(load, behaviour, "request from a disposer"));
                end(world)
            })
        } else {
            ctx.defer(move || async move {
                world.record.lock().start_disposer(id);
                world.linger(load, behaviour, "request from a disposer").await;
                end(world)
            })
        };
        self.keep(id, effect);
    }

    fn undo(&self, id: usize, awaited: bool) -> Option<Wait> {
        let mut record = self.record.lock();
        let effect = record.effects[id].handle.clone()?;
        let slot = record.offer(id).filter(|_| record.is_live(id)).map(|offer| offer.slot);
        record.target_slots.extend(slot);
        let used = record.user_of(id).is_some();
        record.reached("withdrawn while in use", used);
        record.effects[id].removed = true;
        drop(record);
        self.trace(format_args!("effect {id} is disposed"));

        let (world, disposal) = (self.clone(), effect.dispose());
        let mut record = self.record.lock();
        let idle = matches!(record.effects[id].kind, Kind::Disposer { started: false, .. });
        ensure!(record, !idle, "disposer {id} did not start at once");
        drop(record);
        awaited.then_some(Wait::Detached(Box::pin(async move {
            let result = disposal.await;
            let mut record = world.record.lock();
            let running = matches!(record.effects[id].kind, Kind::Disposer { ended: false, .. });
            let over = !running && record.user_of(id).is_none();
            ensure!(record, over, "the wait for effect {id} ended early");
            if let Err(error) = result {
                record.surfaced(&error);
                record.reached("disposer's failure at the caller", true);
            }
        })))
    }

    /// Disposes, restarts or updates a fiber.
    fn steer(&self, caller: usize, target: Target, op: Op) -> Option<Wait> {
        let mut record = self.record.lock();
        let own = record.loads[caller].fiber;
        let id = match target {
            Target::Own => own,
            Target::Parent => record.fibers[own].mounted.parent,
            Target::Other(pick) => {
                let effect = record.pick_effect(pick, |kind| matches!(kind, Kind::Fiber(_)))?;
                record.fibers.iter().position(|fiber| fiber.effect == effect)?
            }
        };
        let (fiber, effect) = (record.fibers[id].handle.clone()?, record.fibers[id].effect);
        let disposing = matches!(op, Op::Dispose(_));
        // A scope has no setup to run again.
        if id == ROOT || record.fibers[id].scope == id && !disposing {
            return None;
        }
        let state = fiber.state();
        let refused = matches!(op, Op::Update(_, None)) && state == FiberState::Active;
        record.reached("update refused", refused);
        record.reached("request while unloading", state == FiberState::Unloading);
        if !refused {
            record.targets.push(id);
            record.fibers[id].wishes += 1;
            record.effects[effect].removed |= disposing;
            if let Op::Update(_, config) = op {
                record.fibers[id].config = config;
            }
        }
        drop(record);
        self.trace(format_args!("  which is fiber {id}, {state}"));

        let settled = match op {
            Op::Update(_, config) => fiber.update(config.map_or(-1, |index| index as i64)),
            Op::Dispose(_) => fiber.dispose(),
            _ => fiber.restart(),
        };
        let world = self.clone();
        let on_itself = !matches!(target, Target::Other(_)) && !refused;
        let wait = Box::pin(async move {
            let result = settled.await;
            let mut record = world.record.lock();
            let fits = match &result {
                Err(KernelError::Deadlock) => on_itself,
                Err(KernelError::InvalidConfig { .. }) => refused,
                _ if refused => false,
                Ok(FiberState::Disposed) => record.open_load(id).is_none(),
                _ if disposing => false,
                Ok(state) => matches!(state, FiberState::Active | FiberState::Pending),
                Err(KernelError::Inactive) => !record.is_live(effect) || record.is_leaving(effect),
                Err(error) => matches!(error, KernelError::Failed { .. }),
            };
            ensure!(record, fits, "{op:?} of fiber {id} gave {result:?}");
            record.reached("wait on itself refused", matches!(result, Err(KernelError::Deadlock)));
        });
        Some(if on_itself { Wait::Safe(wait) } else { Wait::Detached(wait) })
    }

    /// Makes the next request from inside a callback of `load`.
    pub fn meddle(&self, load: usize, behaviour: Behaviour, situation: &'static str) -> Wait {
        let mut record = self.record.lock();
        let Some(request) = record.requests.pop_if(|_| behaviour.requests) else {
            return Wait::None;
        };
        record.reached(situation, true);
        drop(record);
        self.request(load, request)
    }

    /// The async form of [`meddle`](Self::meddle).
    pub async fn linger(&self, load: usize, behaviour: Behaviour, situation: &'static str) {
        if behaviour.delay > 0 {
            self.runtime.sleep(Duration::from_millis(behaviour.delay)).await;
        }
        match self.meddle(load, behaviour, situation) {
            Wait::Safe(wait) => wait.await,
            wait => self.detach(wait),
        }
    }

    pub fn fail(&self, failure: Option<(Fault, usize)>) -> Result<()> {
        match failure {
            None => Ok(()),
            Some((Fault::Error, number)) => Err(format!("#{number}").into()),
            Some((Fault::Panic, number)) => {
                self.record.lock().reached("panic", true);
                // Unlike `panic!`, this prints nothing.
                resume_unwind(Box::new(format!("#{number}")))
            }
        }
    }
}
