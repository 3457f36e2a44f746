//! Scopes: the tree that decides who hears an event and who sees a registration.

use std::ops::Deref;
use std::panic::Location;
use std::sync::Arc;

use crate::event::AnyChannel;
use crate::util::TypeMap;
use crate::{BoxPlugin, Context, KernelError, Settled};

#[derive(Default)]
pub(crate) struct ScopeNode {
    /// 0 for the root, which is "no scope".
    pub(crate) id: u64,
    pub(crate) parent: Option<Arc<ScopeNode>>,
    /// Each scope keeps its own listeners, so that siblings cost a dispatch nothing.
    pub(crate) channels: TypeMap<Arc<dyn AnyChannel>>,
}

impl ScopeNode {
    /// This scope, then its ancestors.
    #[inline]
    pub(crate) fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |scope| scope.parent.as_deref())
    }
}

/// A [`Context`] in a scope of its own, made by [`Context::scope`].
///
/// An event dispatched in a scope reaches that scope's listeners, its ancestors' and those in no
/// scope; never a sibling's or a descendant's. A [`Registry`](crate::Registry) is read the same way.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> cordis::Result<()> {
/// #[derive(cordis::Event)]
/// #[event(name = "who", bail(&'static str))]
/// struct Who;
///
/// let root = cordis::Root::tokio();
/// let (left, right) = (root.scope("left")?, root.scope("right")?);
/// left.on(|_: &Who| Some("left"));
/// assert_eq!(left.bail(&Who)?, Some("left"));
/// assert_eq!(right.bail(&Who)?, None);
///
/// left.dispose().await?;
/// assert_eq!(left.bail(&Who)?, None);
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Scope(Context);

impl Scope {
    /// Undoes all that was registered through the scope. It starts at once; the future ends when
    /// it is done.
    pub fn dispose(&self) -> Settled {
        self.0.fiber().dispose()
    }
}

impl Deref for Scope {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.0
    }
}

impl Context {
    /// Opens a scope below this context's. It is an effect of this context, and `name` labels it in
    /// diagnostics.
    ///
    /// # Errors
    /// [`KernelError::Inactive`] if this context no longer registers anything.
    #[track_caller]
    pub fn scope(&self, name: impl Into<Arc<str>>) -> Result<Scope, KernelError> {
        let scope = Arc::new(ScopeNode {
            id: self.kernel().next_id(),
            parent: Some(self.env.scope.clone()),
            channels: TypeMap::default(),
        });
        let inner = self.derive(|env| env.scope = scope);
        let (holder, location) = (BoxPlugin::holder(name.into()), Location::caller());
        let load = self.kernel().mount(&inner, holder, location, |graph, id| graph.load_of(id));
        Ok(Scope(Self { load: load.flatten().ok_or(KernelError::Inactive)?, env: inner.env }))
    }
}
