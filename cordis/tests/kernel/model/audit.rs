//! The comparison of a settled kernel with the model.

use cordis::FiberState::{Active, Disposed, Failed, Pending};
use cordis::diagnosis::{Cause, Unmet};

use super::case::Blueprint;
use super::plugin::{NAMES, lookup};
use super::record::{Kind, Record, ensure, failure_in};
use super::spec::{Mounted, Need, ROOT, SERVICES, Settled, Slot, reach};
use crate::transitions::is_transition;

impl Record {
    pub fn audit(&mut self, blueprints: &[Blueprint], observed: bool) {
        ensure!(self, self.open_waits == 0, "{} waits never returned", self.open_waits);
        let miscounted = self.failures.iter().position(|&count| count != 1);
        ensure!(self, miscounted.is_none(), "failures surfaced {:?} times", self.failures);

        let model = self.model(blueprints);
        for id in 1..self.fibers.len() {
            let Some(handle) = &self.fibers[id].handle else { continue };
            let mounted = model.fibers.iter().find(|fiber| fiber.id == id);
            let (state, expected) =
                (handle.state(), mounted.map_or(Disposed, |it| model.state(it)));
            ensure!(self, state == expected, "fiber {id} is {state}, not {expected}");
            let open = self.open_load(id).is_some();
            ensure!(self, open == (state == Active), "fiber {id} is {state}; open load: {open}");
            match mounted.filter(|_| state == expected) {
                Some(mounted) if state == Pending => self.check_diagnosis(&model, mounted),
                Some(mounted) => self.check_load(&model, mounted),
                None => {}
            }
        }
        self.check_lookups(&model);
        self.check_locality();
        self.check_probes();
        if observed {
            self.check_paths();
        }
    }

    /// Gives the model what is mounted and provided now, and nothing of how it came about.
    fn model(&self, blueprints: &[Blueprint]) -> Settled {
        let fibers = self.fibers[1..].iter().filter(|fiber| self.is_live(fiber.effect));
        let fibers = fibers.map(|fiber| {
            let (fails, picky) = match fiber.config.map(|index| &blueprints[index]) {
                Some(blueprint) => (blueprint.then.fault.is_some(), blueprint.picky),
                None => (fiber.scope != fiber.mounted.id, false),
            };
            Mounted { fails, picky, ..fiber.mounted }
        });
        Settled::new(fibers.collect(), self.live_offers().collect())
    }

    /// The latest load of an active or failed fiber is the one that a fresh start would make.
    fn check_load(&mut self, model: &Settled, mounted: &Mounted) {
        let (id, fiber) = (mounted.id, &self.fibers[mounted.id]);
        // Scopes have no setup, and invalid config never reaches one.
        let (Some(_), Some(handle)) = (fiber.config, fiber.handle.clone()) else { return };
        let load = fiber.load.map(|load| &self.loads[load]);
        let current = load.filter(|it| (it.config, it.wishes) == (fiber.config, fiber.wishes));
        let Some((bound, failure)) = current.map(|load| (load.bound, load.failure)) else {
            return self.violations.push(format!("fiber {id} missed a restart or an update"));
        };
        if model.state(mounted) == Failed {
            let kept = handle.diagnose().and_then(|it| failure_in(&it.error?));
            ensure!(self, kept == failure, "fiber {id} keeps failure {kept:?}, not {failure:?}");
        }
        for service in (0..SERVICES).filter(|&it| mounted.needs[it] != Need::No) {
            let (got, offer) = (bound[service], model.lookup(mounted.slot(service)));
            let circular = offer.is_some_and(|it| self.supports(it.owner).contains(&id));
            let expected = offer.filter(|_| !circular).map(|offer| offer.id);
            ensure!(self, got == expected, "fiber {id} is bound to {got:?}, not {expected:?}");
            self.reached(
                "optional bound",
                got.is_some() && mounted.needs[service] == Need::Optional,
            );
            if circular {
                let told = handle.diagnose().unwrap().unmet.iter().any(|unmet| {
                    unmet.service == NAMES[service] && matches!(unmet.cause, Cause::Cycle(_))
                });
                ensure!(self, told, "the diagnosis of fiber {id} omits a cycle");
                self.reached("optional absent in a cycle", true);
            }
        }
    }

    /// The fiber, and all that it stands on through bindings and parentage.
    fn supports(&self, fiber: usize) -> Vec<usize> {
        reach(vec![fiber], |id| {
            let bound = self.open_load(id).into_iter().flat_map(|load| load.bound).flatten();
            let providers = bound.filter_map(|offer| Some(self.offer(offer)?.owner));
            providers.chain([self.fibers[id].mounted.parent]).collect()
        })
    }

    fn check_diagnosis(&mut self, model: &Settled, mounted: &Mounted) {
        let diagnosis = self.fibers[mounted.id].handle.as_ref().unwrap().diagnose().unwrap();
        let named = diagnosis.unmet.iter().map(|unmet| unmet.service);
        let complete = named.eq(model.unmet(mounted).map(|slot| NAMES[slot.0]));
        let truthful = diagnosis.unmet.iter().all(|it| is_true(model, mounted, it) == Some(true));
        ensure!(self, complete && truthful, "a false diagnosis: {diagnosis}");
        for unmet in &diagnosis.unmet {
            let situation = match unmet.cause {
                Cause::Isolated(_) => "pending: isolated",
                Cause::Failed(..) => "pending: provider failed",
                Cause::Cycle(_) => "pending: cycle",
                _ => "pending: not provided",
            };
            self.reached(situation, true);
            self.reached("pending: through another", !unmet.through.is_empty());
        }
    }

    fn check_lookups(&mut self, model: &Settled) {
        for id in ROOT..self.fibers.len() {
            for service in 0..SERVICES {
                let Some(load) = self.open_load(id) else { break };
                let got = lookup(&load.ctx, service);
                let expected = model.lookup(self.fibers[id].mounted.slot(service)).map(|it| it.id);
                ensure!(self, got == expected, "fiber {id} sees {got:?}, not {expected:?}");
            }
        }
    }

    /// Only targets, their descendants and the dependents of those have moved.
    fn check_locality(&mut self) {
        let dependents = |slot: Slot| {
            let fibers = self.fibers.iter().map(|fiber| &fiber.mounted);
            let needing =
                move |it: &&Mounted| it.needs[slot.0] != Need::No && it.slot(slot.0) == slot;
            fibers.filter(needing).map(|fiber| fiber.id)
        };
        let direct = self.target_slots.iter().flat_map(|&slot| dependents(slot));
        let affected = reach(direct.chain(self.targets.iter().copied()).collect(), |id| {
            let mut next = Vec::new();
            for effect in
                self.effects.iter().filter(|it| !it.buried && self.loads[it.load].fiber == id)
            {
                match effect.kind {
                    Kind::Fiber(child) => next.push(child),
                    Kind::Offer(offer) => next.extend(dependents(offer.slot)),
                    _ => {}
                }
            }
            next
        });
        let stray = self.moved.iter().find(|id| !affected.contains(id));
        ensure!(self, stray.is_none(), "fiber {stray:?} reloaded for no reason");
        self.moved.clear();
        self.targets.clear();
        self.target_slots.clear();
    }

    /// The kernel holds what is live, and nothing else.
    fn check_probes(&mut self) {
        for id in 1..self.effects.len() {
            let (live, effect) = (self.is_live(id), &mut self.effects[id]);
            effect.buried = !live;
            let (held, kind) = (effect.probe.strong_count() > 0, effect.kind);
            let unrun =
                matches!(kind, Kind::Disposer { ended: false, .. }) && effect.handle.is_some();
            ensure!(self, held == live, "effect {id}, {kind:?}: held {held}, live {live}");
            ensure!(self, live || !unrun, "disposer {id} never ran to its end");
        }
    }

    fn check_paths(&mut self) {
        for (handle, from, to) in std::mem::take(&mut self.transitions) {
            let id = self.fibers.iter().position(|it| it.handle.as_ref() == Some(&handle)).unwrap();
            let heard = std::mem::replace(&mut self.fibers[id].heard, to);
            let legal = heard == from && is_transition(from, to);
            ensure!(self, legal, "fiber {id}, last heard {heard}, went from {from} to {to}");
            self.fibers[id].successes -= isize::from(to == Active);
            self.reached("failed, then pending", (from, to) == (Failed, Pending));
        }
        for fiber in &self.fibers[1..] {
            let told = fiber.handle.as_ref().is_none_or(|handle| handle.state() == fiber.heard);
            ensure!(self, told, "a transition of fiber {} went unannounced", fiber.mounted.id);
            let earned = fiber.successes == 0 || fiber.scope == fiber.mounted.id;
            ensure!(self, earned, "fiber {} was active without a good load", fiber.mounted.id);
        }
    }
}

/// Follows the diagnosis of one service, link by link.
fn is_true(model: &Settled, fiber: &Mounted, unmet: &Unmet) -> Option<bool> {
    let lacked = |fiber, name: &str| model.unmet(fiber).find(|slot| NAMES[slot.0] == name);
    let declares =
        |fiber: &Mounted, slot: Slot| fiber.declares[slot.0] && fiber.slot(slot.0) == slot;
    let provider = |name: &str, slot| {
        model.fibers.iter().find(|it| name.parse() == Ok(it.id) && declares(it, slot))
    };
    let (mut slot, mut path) = (lacked(fiber, unmet.service)?, vec![fiber.id]);
    for (name, service) in &unmet.through {
        let next = provider(name, slot)?;
        slot = lacked(next, service)?;
        path.push(next.id);
    }
    let mut elsewhere = model.visible().filter(|offer| offer.slot.0 == slot.0);
    let undeclared = !model.fibers.iter().any(|fiber| declares(fiber, slot));
    Some(match &unmet.cause {
        Cause::NoProvider => undeclared && elsewhere.next().is_none(),
        Cause::Isolated(name) => {
            undeclared && elsewhere.any(|offer| offer.owner == name.parse().unwrap_or(ROOT))
        }
        Cause::NotProvided(name, state) => {
            (model.state(provider(name, slot)?), *state) == (Active, Active)
        }
        Cause::Failed(name, _) => model.state(provider(name, slot)?) == Failed,
        Cause::Cycle(name) => path.contains(&provider(name, slot)?.id),
        _ => false,
    })
}
