//! The run of one case, and the search for what it left behind.

use std::sync::Arc;
use std::time::Duration;

use super::probe::SharedEvidence;
use super::watched::Watched;
use super::world::{Fakes, World};
use super::{Case, Check, Finding, FindingKind};
use crate::Runtime;

/// Runs `case`. Unless it finds a fault for certain, it returns the suspects: the effects and tasks
/// that were new and still there once `subject` had gone, which may be those of others.
pub(super) async fn run(
    check: &Check,
    case: &Case,
    subject: usize,
    runtime: impl Runtime,
    other_tasks: &dyn Fn() -> usize,
) -> Result<Vec<Finding>, Finding> {
    let runtime = Watched::new(runtime, case.schedule);
    let (evidence, fakes) = (SharedEvidence::default(), Fakes::default());
    let counts = || check.counters.iter().map(|(_, count)| count()).collect::<Vec<_>>();
    let counted = counts();
    let mut world = World::start(check, runtime.clone(), &evidence, &fakes).await?;
    let live = |world: &World<'_>| [world.effects(), stray_tasks(&runtime)].concat();
    let before = live(&world);

    for op in &case.ops {
        world.apply(op).await?;
    }
    world.dispose_and_settle(subject..subject + 1).await?;
    let suspects = lasting(check, &runtime, || without(live(&world), &before)).await;
    world.dispose_and_settle(0..check.plugins.len()).await?;
    first(lasting(check, &runtime, || evidence.lock().unclosed()).await)?;
    world.shut_down().await?;

    let left = || {
        let mut left = stray_tasks(&runtime);
        left.extend((other_tasks() > 0).then(|| leaked_task("on Tokio")));
        left.extend(grown_counts(check, &counted, &counts()));
        let fakes = fakes.lock();
        let held = fakes.iter().filter(|(_, is_held)| is_held());
        left.extend(held.map(|(name, _)| leaked_reference(&format!("`{name}`"))));
        // Every context, fiber and effect handle holds the kernel, and that holds the runtime.
        left.extend(
            (Arc::strong_count(&runtime) > 1).then(|| leaked_reference("a context or a handle")),
        );
        left
    };
    first(lasting(check, &runtime, left).await).map(|()| suspects)
}

pub(super) fn first(findings: Vec<Finding>) -> Result<(), Finding> {
    findings.into_iter().next().map_or(Ok(()), Err)
}

/// `findings`, less one for each of `known`.
pub(super) fn without(mut findings: Vec<Finding>, known: &[Finding]) -> Vec<Finding> {
    for known in known {
        findings.iter().position(|finding| finding == known).map(|at| findings.remove(at));
    }
    findings
}

/// What `look` still finds once ready tasks have finished. In real time it waits a little for that.
async fn lasting(
    check: &Check,
    runtime: &Watched,
    look: impl Fn() -> Vec<Finding>,
) -> Vec<Finding> {
    let look =
        || look().into_iter().filter(|finding| !check.tolerates(finding)).collect::<Vec<_>>();
    let patience = if check.on_tokio { check.deadline() / 20 } else { Duration::ZERO };
    let give_up = runtime.elapsed() + patience;
    while !look().is_empty() && runtime.elapsed() <= give_up {
        runtime.sleep(Duration::from_nanos(1)).await;
    }
    look()
}

/// The tasks that were spawned straight on the runtime. The kernel's own belong to effects.
fn stray_tasks(runtime: &Watched) -> Vec<Finding> {
    let kernel = std::path::Path::new(file!()).ancestors().nth(2);
    let is_stray =
        |file| !kernel.is_some_and(|kernel| std::path::Path::new(file).starts_with(kernel));
    let sites = runtime.live_tasks().into_iter().filter(|site| is_stray(site.file()));
    sites.map(|site| leaked_task(&format!("at {site}"))).collect()
}

fn leaked_task(place: &str) -> Finding {
    let message =
        format!("a task spawned {place} outlived its plugin; use `ctx.spawn` or a timer of `ctx`");
    Finding::new(FindingKind::LeakedTask, message)
}

fn leaked_reference(what: &str) -> Finding {
    let advice = "look for a cycle of `Arc`s, or for state that outlives the plugin";
    Finding::new(
        FindingKind::LeakedReference,
        format!("{what} is still held after the kernel was dropped; {advice}"),
    )
}

fn grown_counts(check: &Check, before: &[usize], after: &[usize]) -> Vec<Finding> {
    let counts = check.counters.iter().zip(before.iter().zip(after));
    let grown =
        counts.filter(|(_, (before, after))| after > before).map(|((name, _), (before, after))| {
            let message = format!(
                "the count of `{name}` was {before} before the plugin, and is {after} after it"
            );
            Finding::new(FindingKind::LeakedResource, message)
        });
    grown.collect()
}
