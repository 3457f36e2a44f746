//! The test's services and its one plugin, whose dependencies are chosen at run time.

use std::marker::PhantomData;
use std::sync::Arc;

use cordis::{BoxPlugin, Config, Context, Inject, IntoPlugin, Param, Plugin, Result, Service};

use super::spec::{Mounted, Need, SERVICES};
use super::world::World;

pub const NAMES: [&str; SERVICES] = ["a", "b", "c"];

/// A service that knows which effect provides it.
pub struct Numbered<const N: usize> {
    pub offer: usize,
    pub _probe: Arc<()>,
}

impl<const N: usize> Service for Numbered<N> {
    const NAME: &'static str = NAMES[N];
}

/// Evaluates `$body` with `$S` as the type of service number `$service`.
macro_rules! with_service {
    ($service:expr, $S:ident => $body:expr) => {
        with_service!($service, $S => $body, 0 1 2)
    };
    ($service:expr, $S:ident => $body:expr, $($number:literal)+) => {
        match $service {
            $($number => {
                type $S = super::plugin::Numbered<$number>;
                $body
            })+
            _ => unreachable!(),
        }
    };
}
pub(super) use with_service;

pub fn lookup(ctx: &Context, service: usize) -> Option<usize> {
    with_service!(service, S => ctx.get::<S>().map(|it| it.offer))
}

trait Dependency: Param {
    fn offer(self) -> Option<usize>;
}

impl Dependency for () {
    fn offer(self) -> Option<usize> {
        None
    }
}

impl<const N: usize> Dependency for Inject<Numbered<N>> {
    fn offer(self) -> Option<usize> {
        Some(self.0.offer)
    }
}

impl<const N: usize> Dependency for Option<Inject<Numbered<N>>> {
    fn offer(self) -> Option<usize> {
        self?.offer()
    }
}

struct Subject<Needs> {
    world: World,
    fiber: usize,
    _probe: Arc<()>,
    needs: PhantomData<fn(Needs)>,
}

impl<A: Dependency, B: Dependency, C: Dependency> Plugin for Subject<(A, B, C)> {
    type Params = (Config<usize>, A, B, C);

    fn setup(
        &self,
        ctx: Context,
        (config, a, b, c): Self::Params,
    ) -> impl Future<Output = Result<()>> + Send {
        self.world.clone().setup(self.fiber, ctx, config.0, [a.offer(), b.offer(), c.offer()])
    }
}

/// Evaluates `$body` with `$P` as the parameter that declares `$needs[$N]`.
macro_rules! with_need {
    ($needs:expr, $N:literal, $P:ident => $body:expr) => {
        match $needs[$N] {
            Need::No => {
                type $P = ();
                $body
            }
            Need::Required => {
                type $P = Inject<Numbered<$N>>;
                $body
            }
            Need::Optional => {
                type $P = Option<Inject<Numbered<$N>>>;
                $body
            }
        }
    };
}

/// The plugin for `mounted`, named by its number.
pub fn plugin(world: World, mounted: &Mounted, config: usize, _probe: Arc<()>) -> BoxPlugin {
    let Mounted { id: fiber, needs, declares, .. } = *mounted;
    let plugin = with_need!(needs, 0, A => with_need!(needs, 1, B => with_need!(needs, 2, C => {
        Subject::<(A, B, C)> { world, fiber, _probe, needs: PhantomData }.into_plugin()
    })));
    let declared = (0..SERVICES).filter(|&service| declares[service]);
    let plugin =
        declared.fold(plugin, |it, service| with_service!(service, S => it.provides::<S>()));
    plugin.named(fiber.to_string()).config(config)
}
