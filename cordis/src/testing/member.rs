//! A plugin under test, or a dependency, as one case sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use serde_json::Value;

use super::probe::{INJECTED, SharedEvidence};
use crate::plugin::Setup;
use crate::{BoxFuture, BoxPlugin, Context, Error, Fiber, Result};

/// What all cases together have seen of one plugin.
#[derive(Default)]
pub(super) struct Coverage {
    pub(super) ran: AtomicBool,
    /// The last reason why its setup could not start.
    pub(super) refusal: Mutex<Option<Error>>,
}

/// A plugin whose setup can be made to fail just as it ends, with all its effects in place.
struct Saboteur {
    inner: Arc<dyn Setup>,
    armed: Arc<AtomicBool>,
    evidence: SharedEvidence,
    coverage: Arc<Coverage>,
}

impl Setup for Saboteur {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn run(
        self: Arc<Self>,
        ctx: Context,
        config: &Value,
    ) -> Result<BoxFuture<'static, Result<()>>> {
        let started = self.inner.clone().run(ctx, config);
        let setup =
            started.inspect_err(|error| *self.coverage.refusal.lock() = Some(error.clone()))?;
        self.coverage.ran.store(true, SeqCst);
        Ok(Box::pin(async move {
            setup.await?;
            if self.armed.swap(false, SeqCst) {
                self.evidence.lock().failure_injected = true;
                return Err(format!("{INJECTED} of the setup").into());
            }
            Ok(())
        }))
    }
}

pub(super) struct Member {
    /// With the config of its latest mounting.
    pub(super) plugin: BoxPlugin,
    pub(super) fail_next_setup: Arc<AtomicBool>,
    /// Its latest mounting.
    pub(super) fiber: Option<Fiber>,
    pub(super) mounted: bool,
}

impl Member {
    pub(super) fn new(
        mut plugin: BoxPlugin,
        coverage: Arc<Coverage>,
        evidence: &SharedEvidence,
    ) -> Self {
        let armed = Arc::<AtomicBool>::default();
        plugin.setup = plugin.setup.take().map(|inner| {
            Arc::new(Saboteur { inner, armed: armed.clone(), evidence: evidence.clone(), coverage })
                as _
        });
        Self { plugin, fail_next_setup: armed, fiber: None, mounted: false }
    }

    pub(super) fn live(&self) -> Option<&Fiber> {
        self.fiber.as_ref().filter(|_| self.mounted)
    }

    pub(super) fn dispose(&mut self) {
        self.live().map(Fiber::dispose);
        self.mounted = false;
    }
}
