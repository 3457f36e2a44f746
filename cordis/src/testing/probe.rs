use std::fmt;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Finding, FindingKind};
use crate::Result;

/// How the message of every injected failure begins.
pub(super) const INJECTED: &str = "an injected failure";

/// What one case has seen so far.
#[derive(Default)]
pub(super) struct Evidence {
    pub(super) findings: Vec<Finding>,
    /// How many more touches pass before one fails.
    pub(super) failure_in: Option<u8>,
    /// From then on, an error is the plugin's right answer.
    pub(super) failure_injected: bool,
    /// The resources that must be closed when the plugins have gone.
    opened: Vec<Weak<Resource>>,
}

pub(super) type SharedEvidence = Arc<Mutex<Evidence>>;

impl Evidence {
    pub(super) fn unclosed(&self) -> Vec<Finding> {
        let open =
            self.opened.iter().filter_map(Weak::upgrade).filter(|open| !open.closed.load(SeqCst));
        let finding = |open: Arc<Resource>| {
            let message =
                format!("`{}`, opened at {}, was never closed", open.name, open.opened_at);
            Finding::new(FindingKind::LeakedResource, message)
        };
        open.map(finding).collect()
    }
}

struct Resource {
    name: String,
    opened_at: &'static Location<'static>,
    closed: AtomicBool,
    /// The fake's own, which closes when its provider unloads.
    provider: Option<Arc<Resource>>,
}

/// A stand-in for something that is opened, used and closed. Clones share it.
///
/// Each [fake](super::Check::fake) gets one, which closes when its provider unloads. The fake calls
/// [`touch`](Self::touch) when it is used, and [`open`](Self::open) for each thing that it hands
/// out, such as a connection or a subscription.
#[derive(Clone)]
pub struct Probe {
    resource: Arc<Resource>,
    evidence: SharedEvidence,
}

impl Probe {
    #[track_caller]
    pub(super) fn new(name: impl Into<String>, evidence: SharedEvidence) -> Self {
        Self::below(None, name, evidence)
    }

    #[track_caller]
    fn below(
        provider: Option<Arc<Resource>>,
        name: impl Into<String>,
        evidence: SharedEvidence,
    ) -> Self {
        let (name, opened_at, closed) = (name.into(), Location::caller(), AtomicBool::new(false));
        Self { resource: Arc::new(Resource { name, opened_at, closed, provider }), evidence }
    }

    /// Notes a use. The check fails if the probe has closed.
    ///
    /// # Errors
    /// When the check injects a failure. Return it from the fake as the real thing would its own.
    #[track_caller]
    pub fn touch(&self) -> Result<()> {
        let mut evidence = self.evidence.lock();
        if self.is_closed() {
            let message = format!(
                "`{}` was used at {} after it had closed",
                self.resource.name,
                Location::caller()
            );
            evidence.findings.push(Finding::new(FindingKind::UseAfterClose, message));
        }
        let countdown = evidence.failure_in.take();
        evidence.failure_in = countdown.and_then(|left| left.checked_sub(1));
        if countdown == Some(0) {
            evidence.failure_injected = true;
            return Err(format!("{INJECTED} of `{}`", self.resource.name).into());
        }
        Ok(())
    }

    /// A probe for a resource that the plugin must release, by closing it or dropping its last
    /// clone. The check fails if it is still open when the plugin has gone.
    #[track_caller]
    #[must_use = "dropping it closes it"]
    pub fn open(&self, name: impl Into<String>) -> Self {
        let provider = self.resource.provider.as_ref().unwrap_or(&self.resource);
        let opened = Self::below(Some(provider.clone()), name, self.evidence.clone());
        self.evidence.lock().opened.push(Arc::downgrade(&opened.resource));
        opened
    }

    /// Closes it, for every clone.
    pub fn close(&self) {
        self.resource.closed.store(true, SeqCst);
    }

    /// Whether it has closed, or its fake's provider has.
    pub fn is_closed(&self) -> bool {
        [&self.resource].into_iter().chain(&self.resource.provider).any(|it| it.closed.load(SeqCst))
    }
}

impl fmt::Debug for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut probe = f.debug_struct("Probe");
        probe.field("name", &self.resource.name).field("closed", &self.is_closed()).finish()
    }
}
