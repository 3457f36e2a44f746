//! The stages of the pipeline. Each event dereferences to its [`Call`].

use std::ops::Deref;

use dsh_session::event::{Answer, Ask, ToolReturned};

use super::{Call, ToolOutput};

/// A policy's answer to [`PreExecute`], from weakest to strictest.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// No objection.
    Allow,
    /// A person must approve, for this reason. Until one answers, the turn is parked.
    Ask(String),
    /// The call must not run. The model is told this reason.
    Deny(String),
}

impl Verdict {
    /// [`Ask`](Self::Ask) for `reason`.
    pub fn ask(reason: impl Into<String>) -> Self {
        Self::Ask(reason.into())
    }

    /// [`Deny`](Self::Deny) for `reason`.
    pub fn deny(reason: impl Into<String>) -> Self {
        Self::Deny(reason.into())
    }
}

/// `tools/pre-execute`: every policy gives a [`Verdict`]. Deny beats ask beats allow, whatever the
/// order, and a policy that fails denies.
#[derive(Debug, Clone, cordis::Event)]
#[event(name = "tools/pre-execute", parallel(Verdict))]
pub struct PreExecute(pub(super) Call);

/// `tools/ask`: a call needs an approval, or its tool has a question, and the ask is durable. The first
/// listener to give an [`Answer`] settles it. If none does, or one fails, the turn parks until
/// [`Agent::answer`](crate::Agent::answer).
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_core::tool::Asking;
///
/// /// For a batch job, where no one will ever answer.
/// async fn never_wait(ctx: Context) -> Result<()> {
///     ctx.on(|_: Asking| async { Ok(Some(Answer::reject("batch job", "no one is here to ask"))) });
///     Ok(())
/// }
/// ```
#[derive(Debug, Clone, cordis::Event)]
#[event(name = "tools/ask", serial(Answer))]
#[non_exhaustive]
pub struct Asking {
    pub(super) call: Call,
    /// What is asked.
    pub ask: Ask,
}

/// `tools/guard`: the last word before a call runs. A listener returns a reason to deny it, or
/// `None`. One that fails denies.
#[derive(Debug, cordis::Event)]
#[event(name = "tools/guard", bail(String))]
pub struct Guard(pub(super) Call);

/// `tools/execute`: wraps the tool's body, inside its timeout.
#[derive(Debug, cordis::Event)]
#[event(name = "tools/execute", waterfall(ToolOutput))]
pub struct Execute(pub(super) Call);

/// `tools/post-execute`: listeners may change the output of any call, a denied one too. If one
/// fails, the model gets an error in the output's place.
#[derive(Debug, cordis::Event)]
#[event(name = "tools/post-execute", waterfall(ToolOutput))]
#[non_exhaustive]
pub struct PostExecute {
    pub(super) call: Call,
    /// The output so far.
    pub output: ToolOutput,
}

/// `tools/result`: a call has its result, which has entered the history unless the call is an inner one.
#[derive(Debug, cordis::Event)]
#[event(name = "tools/result")]
#[non_exhaustive]
pub struct Finished {
    pub(super) call: Call,
    /// The result, as logged.
    pub result: ToolReturned,
}

macro_rules! deref_to_call {
    ($($event:ident.$field:tt),*) => {$(
        impl Deref for $event {
            type Target = Call;

            fn deref(&self) -> &Call {
                &self.$field
            }
        }
    )*};
}
deref_to_call!(PreExecute.0, Asking.call, Guard.0, Execute.0, PostExecute.call, Finished.call);
