//! Undoing effects: one by hand, or all of a load's in reverse order.

use std::mem;
use std::panic::Location;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use futures_util::future::OptionFuture;
use smallvec::SmallVec;

use super::load::Effects;
use super::{FiberId, Frame, Load, Phase, Undo, Undone, Work};
use crate::lease::Registration;
use crate::{Error, KernelError, Result, Stage};

type Site = &'static Location<'static>;

enum Step {
    Undo(u64, Undo, Site),
    /// Fibers that are adjacent in the order, and so unload together.
    Children(SmallVec<[FiberId; 2]>),
    Park,
    Done,
}

impl Effects {
    fn next_step(&mut self) -> Step {
        // An adopted effect is left to its adopter, unless that has gone without undoing it.
        let orphans = self.entries.iter().rev().all(|(_, entry)| entry.adopter != 0);
        let own = self.entries.iter_mut().rev();
        let mut newest = own.filter(|(_, entry)| orphans || entry.adopter == 0);
        let Some((id, entry)) = newest.next() else { return Step::Done };
        match entry.undo.take() {
            Some(Undo::Child(first)) => {
                let more = newest.map_while(|(_, entry)| match entry.undo {
                    Some(Undo::Child(child)) => entry.undo.take().map(|_| child),
                    _ => None,
                });
                Step::Children([first].into_iter().chain(more).collect())
            }
            Some(undo) => Step::Undo(id, undo, entry.location),
            None => {
                self.unwinding.parked = true;
                Step::Park
            }
        }
    }

    fn registrations(&self) -> SmallVec<[Arc<dyn Registration>; 2]> {
        let leased = self.entries.iter().filter_map(|(_, entry)| match &entry.undo {
            Some(Undo::Leased(registration)) => Some(registration.clone()),
            _ => None,
        });
        leased.collect()
    }
}

/// A cleanup that has to wait. A child fiber has no work here: it removes its own entry.
#[must_use]
pub(crate) struct Later<'a> {
    load: &'a Arc<Load>,
    id: u64,
    work: Option<Work>,
}

impl Later<'_> {
    /// Finishes the cleanup in a task, and then removes its entry.
    pub(crate) fn then(self, on_error: impl FnOnce(&Arc<Load>, Error) + Send + 'static) {
        let (load, id) = (self.load.clone(), self.id);
        if let Some(work) = self.work {
            work.spawn(&self.load.kernel, move |ended| {
                if let Some(Err(error)) = ended {
                    on_error(&load, error);
                }
                load.finish(id);
            });
        }
    }
}

impl Load {
    /// Undoes effects, newest first, until one has to be waited for. Its end calls this again.
    pub(super) fn unwind(self: Arc<Self>) {
        let mut effects = self.effects.lock();
        if !mem::replace(&mut effects.unwinding.begun, true) {
            let registrations = effects.registrations();
            if !registrations.is_empty() {
                drop(effects);
                registrations.into_iter().for_each(|registration| registration.hide());
                effects = self.effects.lock();
            }
        }
        loop {
            let step = effects.next_step();
            drop(effects);
            let mut undone = None;
            match step {
                Step::Undo(id, undo, site) => {
                    let report = move |load: &Arc<Self>, error| {
                        load.report(Stage::Disposer, site, error);
                    };
                    match self.undo(id, undo, site) {
                        Ok(result) => {
                            undone = Some(id);
                            result.unwrap_or_else(|error| report(&self, error));
                        }
                        Err(later) => later.then(report),
                    }
                }
                Step::Children(children) => self.kernel.apply(|graph| {
                    children.into_iter().for_each(|child| graph.dispose(child));
                }),
                Step::Park => return,
                Step::Done => return self.kernel.apply(|graph| graph.unloaded(self.fiber)),
            }
            effects = self.effects.lock();
            undone.and_then(|id| effects.entries.remove(id));
            if !effects.waiters.is_empty() {
                let waiters = mem::take(&mut effects.waiters);
                crate::sync::MutexGuard::unlocked(&mut effects, || drop(waiters));
            }
        }
    }

    /// Runs a busy entry's disposer as far as it goes at once. If it has ended, the caller gets its
    /// result and is to remove the entry.
    pub(crate) fn undo(
        self: &Arc<Self>,
        id: u64,
        undo: Undo,
        site: Site,
    ) -> Result<Result<()>, Later<'_>> {
        // The kernel's own waits name whoever holds them up, so only a user's disposer is watched.
        let watched = matches!(undo, Undo::Call(_));
        let span = tracing::debug_span!("dispose", plugin = &*self.name, at = %site);
        let rest = match undo {
            Undo::Child(child) => {
                self.kernel.apply(|graph| graph.dispose(child));
                return Err(Later { load: self, id, work: None });
            }
            Undo::Call(disposer) => span.in_scope(|| Error::catch(disposer)),
            Undo::Leased(registration) => Error::catch(|| self.retire(id, registration, site)),
            Undo::Service(provision) => Error::catch(move || {
                let released = self.kernel.apply(|graph| graph.uninstall(&provision));
                let Some(released) = released else { return self.retire(id, provision, site) };
                let load = self.clone();
                Ok(Some(Box::pin(async move {
                    released.await.ok();
                    OptionFuture::from(load.retire(id, provision, site)?).await.unwrap_or(Ok(()))
                })))
            }),
        };
        let mut work = match rest {
            Ok(Some(future)) => Work::new(Frame::effect(self, id), future).in_span(span),
            over => return Ok(over.map(drop)),
        };
        if let Poll::Ready(ended) = work.start_entered(&self.kernel) {
            return Ok(ended.unwrap_or(Ok(())));
        }
        if watched {
            let load = self.clone();
            work = work.wrap(|future| async move { load.watch(id, site, future).await });
        }
        Err(Later { load: self, id, work: Some(work) })
    }

    /// Awaits `future`, and reports the entry as overdue if that outlasts the deadline.
    async fn watch<F: Future>(&self, id: u64, site: Site, future: F) -> F::Output {
        let (mut future, deadline) = (pin!(future), self.kernel.unload_deadline);
        if let Some(output) = self.kernel.runtime.timeout(deadline, &mut future).await {
            return output;
        }
        self.report_overdue(id, site);
        future.await
    }

    fn report_overdue(&self, id: u64, site: Site) {
        let label = self.effects.lock().entries.get_mut(id).map(|entry| entry.label.to_string());
        let deadline = self.kernel.unload_deadline;
        let error = KernelError::Overdue { label: label.unwrap_or_default(), deadline };
        self.report(Stage::Disposer, site, error.into());
    }

    /// Hides a registration, waits for its leases until the deadline, and then cancels them.
    fn retire(
        self: &Arc<Self>,
        id: u64,
        registration: Arc<dyn Registration>,
        site: Site,
    ) -> Undone {
        registration.hide();
        let leases = registration.leases().clone();
        if leases.is_idle() {
            return Ok(None);
        }
        let (now, grace) = (self.kernel.runtime.elapsed(), self.kernel.unload_deadline);
        let mut deadline = now.saturating_add(grace);
        let unwinding = &mut self.effects.lock().unwinding;
        if unwinding.begun {
            // All of a load's registrations were hidden together, so they share one deadline.
            deadline = *unwinding.deadline.get_or_insert(deadline);
        }
        let load = self.clone();
        Ok(Some(Box::pin(async move {
            let runtime = &load.kernel.runtime;
            if runtime.timeout(deadline.saturating_sub(now), leases.idle()).await.is_none() {
                leases.cancel();
                load.report_overdue(id, site);
                // A holder that nobody polls can't notice, and must not hold the unload for ever.
                runtime.timeout(grace, leases.idle()).await;
            }
            drop(registration);
            Ok(())
        })))
    }

    pub(crate) fn report(&self, stage: Stage, site: Site, error: Error) {
        // `ctx.sleep(…).await?` is how a task or a setup is meant to end when its load does.
        let cut_off = matches!(error.downcast_ref(), Some(KernelError::Disposed));
        if !(cut_off && stage != Stage::Disposer && self.phase() != Phase::Live) {
            self.kernel.report(&self.name, stage, site, error);
        }
    }
}
