//! Making the fibers match a plan.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::error::{LoadError, Problem, Step};
use super::plan::Wanted;
use super::row::{Row, SCOPE};
use super::{Loaded, Scoped};
use crate::diagnosis::Diagnosis;
use crate::kernel::{FiberId, Node};
use crate::{Context, Error, Fiber, FiberState, KernelError, Service};

/// The rows that are mounted, each group before its own.
#[derive(Clone, Default)]
pub(super) struct Tree {
    pub(super) mounted: Vec<(Wanted, Fiber)>,
}

/// A fiber of a row, or one that it has mounted.
pub(super) struct Member {
    pub(super) row: usize,
    pub(super) fiber: Fiber,
    pub(super) state: FiberState,
    error: Option<Error>,
    is_settled: bool,
}

impl Tree {
    pub(super) fn by_id(&self) -> HashMap<&str, &(Wanted, Fiber)> {
        self.mounted.iter().map(|it| (it.0.row.id(), it)).collect()
    }

    /// Applies `plan`, or else restores what was there.
    pub(super) async fn update(
        &mut self,
        ctx: &Context,
        plan: Vec<Wanted>,
        refuse_pending: bool,
    ) -> Result<(), LoadError> {
        let before = Vec::from_iter(self.mounted.iter().map(|(wanted, _)| wanted.clone()));
        // What has failed by no fault of this update doesn't count against it.
        let failed = self.inactive(ctx).into_iter().filter(|it| it.error.is_some());
        let excused = HashSet::from_iter(failed.map(|it| it.fiber.id));
        let is_clash =
            |error: &Error| matches!(error.downcast_ref(), Some(KernelError::Duplicate { .. }));
        let mut problems = self.apply(ctx, plan, excused.clone(), is_clash).await;
        if refuse_pending && problems.is_empty() {
            problems.extend(
                self.pending(ctx)
                    .iter()
                    .filter(|(_, why)| !why.unmet.iter().all(|it| it.service == Loaded::NAME))
                    .map(|(row, why)| failure(row, why.to_string())),
            );
        }
        if problems.is_empty() {
            return Ok(());
        }
        let rollback = if ctx.is_stale() {
            Vec::new()
        } else {
            self.apply(ctx, before, excused, |_| true).await
        };
        Err(LoadError { problems, rollback })
    }

    /// Fibers that fail in a way that deserves a `second_try` get one: two rows that trade a name clash meanwhile.
    async fn apply(
        &mut self,
        ctx: &Context,
        plan: Vec<Wanted>,
        mut excused: HashSet<FiberId>,
        second_try: fn(&Error) -> bool,
    ) -> Vec<Problem> {
        let kept = self.keep_for(&plan);
        let staying =
            HashSet::<FiberId>::from_iter(kept.iter().flatten().map(|(_, fiber)| fiber.id));
        let leaving = self.mounted.iter().rev().filter(|(_, fiber)| !staying.contains(&fiber.id));
        for gone in Vec::from_iter(leaving.map(|(_, fiber)| fiber.dispose())) {
            gone.await.ok();
        }

        let (mut mounted, mut updates) =
            (Vec::<(Wanted, Fiber)>::with_capacity(plan.len()), Vec::new());
        for (wanted, kept) in plan.into_iter().zip(kept) {
            let fiber = match kept {
                Some((old, fiber))
                    if old.row.config == wanted.row.config || wanted.row.carries_rows() =>
                {
                    fiber
                }
                Some((old, fiber)) => {
                    excused.remove(&fiber.id);
                    updates.push((mounted.len(), old, fiber.update(wanted.row.config())));
                    fiber
                }
                None => {
                    let group = wanted.parent.map(|at| mounted[at].1.context());
                    // A group is gone only if someone has disposed it, and then so are its rows.
                    let fiber = group
                        .unwrap_or_else(|| Some(ctx.clone()))
                        .and_then(|it| mount(it, &wanted));
                    fiber.unwrap_or_else(|| Fiber::new(ctx.kernel().clone(), FiberId::REFUSED))
                }
            };
            mounted.push((wanted, fiber));
        }
        let mut problems = Vec::new();
        for (at, old, update) in updates {
            if let Err(error @ (KernelError::Vetoed(_) | KernelError::InvalidConfig(_))) =
                update.await
            {
                let wanted = &mut mounted[at].0;
                problems.push(failure(&wanted.row, error.to_string()));
                (wanted.row, wanted.mount) = (old.row, old.mount);
            }
        }
        self.mounted = mounted;

        let counts = |it: &&Member| !excused.contains(&it.fiber.id);
        let mut inactive = self.settle(ctx).await;
        let again =
            inactive.iter().filter(counts).filter(|it| it.error.as_ref().is_some_and(second_try));
        if !Vec::from_iter(again.map(|it| it.fiber.restart())).is_empty() {
            inactive = self.settle(ctx).await;
        }
        problems.extend(inactive.iter().filter(counts).filter_map(|it| self.failure(it)));
        if ctx.is_stale() {
            problems.push(disposed());
        }
        problems
    }

    /// The fibers that `plan` would dispose or update, with all that would unload in consequence.
    pub(super) fn stopped_by(&self, ctx: &Context, plan: &[Wanted]) -> Vec<Fiber> {
        let untouched = self.keep_for(plan).into_iter().zip(plan).filter_map(|(kept, new)| {
            kept.filter(|(old, _)| old.row.config == new.row.config || new.row.carries_rows())
                .map(|it| it.1.id)
        });
        let untouched = HashSet::<FiberId>::from_iter(untouched);
        let touched =
            self.mounted.iter().map(|(_, fiber)| fiber.id).filter(|id| !untouched.contains(id));
        unloading_with(ctx, touched.collect())
    }

    pub(super) fn pending(&self, ctx: &Context) -> Vec<(Arc<Row>, Diagnosis)> {
        let waiting = self.inactive(ctx).into_iter().filter(|it| it.state == FiberState::Pending);
        waiting
            .filter_map(|it| Some((self.mounted[it.row].0.row.clone(), it.fiber.diagnose()?)))
            .take(16)
            .collect()
    }

    /// For each row of `plan`, the fiber that can go on serving it.
    fn keep_for(&self, plan: &[Wanted]) -> Vec<Option<(Wanted, Fiber)>> {
        let (running, mut kept) =
            (self.by_id(), Vec::<Option<(Wanted, Fiber)>>::with_capacity(plan.len()));
        for new in plan {
            let stays = |(old, fiber): &&(Wanted, Fiber)| {
                let old_group = old.parent.map(|at| self.mounted[at].1.id);
                let same_group = match new.parent {
                    Some(at) => {
                        kept[at].as_ref().is_some_and(|(_, group)| Some(group.id) == old_group)
                    }
                    None => old_group.is_none(),
                };
                let can_update = || {
                    old.mount.updates && new.mount.updates && fiber.state() != FiberState::Disposed
                };
                same_group
                    && (Arc::ptr_eq(&old.mount, &new.mount)
                        || old.row.is_wired_like(&new.row)
                            && (old.row.config == new.row.config || can_update()))
            };
            kept.push(running.get(new.row.id()).copied().filter(stays).cloned());
        }
        kept
    }

    /// The fibers that are not active. Those in a scope within a scope of the row's, which come and go, are left out.
    pub(super) fn inactive(&self, ctx: &Context) -> Vec<Member> {
        let (graph, mut found, mut stack) = (ctx.kernel().graph.lock(), Vec::new(), Vec::new());
        for (row, (wanted, fiber)) in self.mounted.iter().enumerate() {
            stack.extend(graph.get(fiber.id).filter(|_| !wanted.row.carries_rows()));
            let own = stack.last().map(|node: &&Node| node.env.scope.id);
            while let Some(node) = stack.pop() {
                stack.extend(graph.children(node).into_iter().filter(|it| {
                    it.env.scope.lineage().take(2).any(|scope| Some(scope.id) == own)
                }));
                let (state, is_settled) = (node.state, node.settlement().is_some());
                if state != FiberState::Active || !is_settled {
                    let error = node.error.clone().filter(|_| state == FiberState::Failed);
                    let fiber = Fiber::new(ctx.kernel().clone(), node.id);
                    found.push(Member { row, fiber, state, error, is_settled });
                }
            }
        }
        found
    }

    /// Waits until no row is starting or stopping.
    pub(super) async fn settle(&self, ctx: &Context) -> Vec<Member> {
        loop {
            let inactive = self.inactive(ctx);
            let mut waited = false;
            for member in inactive.iter().filter(|it| !it.is_settled) {
                waited |= !matches!(member.fiber.settled().await, Err(KernelError::Deadlock));
            }
            if !waited {
                return inactive;
            }
        }
    }

    pub(super) fn failure(&self, member: &Member) -> Option<Problem> {
        Some(failure(&self.mounted[member.row].0.row, member.error.as_ref()?.to_string()))
    }
}

/// These fibers, their descendants, and all that depend on any of them.
pub(super) fn unloading_with(ctx: &Context, mut next: Vec<FiberId>) -> Vec<Fiber> {
    let (graph, mut seen, mut all) = (ctx.kernel().graph.lock(), HashSet::new(), Vec::new());
    while let Some(id) = next.pop() {
        let Some(node) = graph.get(id).filter(|_| seen.insert(id)) else { continue };
        all.push(Fiber::new(ctx.kernel().clone(), id));
        next.extend(graph.children(node).iter().map(|child| child.id));
        for provision in &node.provisions {
            next.extend(provision.slot.dependents.lock().iter().map(|(_, dependent)| *dependent));
        }
    }
    all
}

fn mount(parent: Context, Wanted { row, mount, .. }: &Wanted) -> Option<Fiber> {
    let wired = mount.wires.iter().fold(parent, |ctx, wire| wire(&ctx));
    match row.name() {
        SCOPE => Some(wired.extend(Scoped(())).scope(row.id()).ok()?.fiber()),
        _ => Some(wired.plugin(mount.plugin.clone())),
    }
}

/// It points to the row's config, which is in a patch if one has replaced it.
fn failure(row: &Row, why: String) -> Problem {
    let patched = row.config.as_ref().map(|it| &it.place).filter(|it| it.file != row.place().file);
    row.blame(Step::Start, Problem::in_text(patched.unwrap_or(row.place()).clone(), why))
}

pub(super) fn disposed() -> Problem {
    Problem { step: Step::Start, ..Problem::in_file("the loader", "it has been disposed") }
}
