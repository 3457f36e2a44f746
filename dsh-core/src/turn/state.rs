use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use cordis::CancelToken;
use dsh_session::event::{Memo, PromptValues};
use dsh_session::{AskId, Failure, LogEvent};
use parking_lot::Mutex;

use super::cancelled;
use super::memos::Memos;
use crate::LocalAgent;
use crate::agent::read_value;
use crate::output::Wanted;

/// Why a loop's future is dropped while its turn stays open.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Halt {
    /// A call waits for an answer.
    Ask,
    /// The agent was told to pause.
    Pause,
    /// The harness is shutting down, and the turn is left to the next process.
    Leave,
    /// Another loop has been registered.
    Swap,
    /// The loop is being replayed, and has left the path that the log shows.
    Diverged,
}

/// One run of a loop, as its side requests and the tool pipeline share it.
#[derive(Debug)]
pub(crate) struct TurnState {
    pub(crate) agent: LocalAgent,
    pub(crate) token: CancelToken,
    pub(crate) values: Arc<PromptValues>,
    /// While tools run, a cancel waits for them before it drops the loop.
    pub(crate) in_tools: AtomicBool,
    /// The asks that a call gave up waiting for.
    pub(crate) blocked_on: Mutex<Vec<AskId>>,
    pub(super) memos: Memos,
    /// The loop has yet to reach the last step or reply in the log.
    pub(super) replaying: AtomicBool,
    /// A result that replay needs only if the loop does something after it.
    unlogged: Mutex<Option<Box<Memo>>>,
    halt: OnceLock<Halt>,
    pub(crate) halted: CancelToken,
}

impl TurnState {
    /// Halts, since calls were left open: for an answer, or for another process.
    pub(crate) async fn wait_for_calls<T>(&self) -> T {
        let why = if self.blocked_on.lock().is_empty() { Halt::Leave } else { Halt::Ask };
        self.halt(why).await
    }

    pub(crate) fn new(agent: LocalAgent, token: CancelToken, values: Arc<PromptValues>) -> Self {
        Self {
            agent,
            token,
            values,
            in_tools: AtomicBool::new(false),
            blocked_on: Mutex::default(),
            memos: Memos::default(),
            replaying: AtomicBool::new(false),
            unlogged: Mutex::default(),
            halt: OnceLock::new(),
            halted: CancelToken::new(),
        }
    }

    /// The typed answer that the prompt asks for.
    pub(super) fn wanted(&self) -> Option<Wanted> {
        read_value(&self.values).ok()?
    }

    pub(crate) fn signal(&self, why: Halt) {
        self.halt.get_or_init(|| why);
        self.halted.cancel();
    }

    pub(crate) fn halt_reason(&self) -> Option<Halt> {
        self.halt.get().copied()
    }

    /// Never returns, so that a loop has no error to swallow.
    pub(super) async fn halt<T>(&self, why: Halt) -> T {
        self.signal(why);
        std::future::pending().await
    }

    pub(super) fn check_live(&self) -> Result<(), Failure> {
        let over = self.token.is_cancelled() || self.halt.get().is_some();
        if over { Err(cancelled()) } else { Ok(()) }
    }

    /// Starts any operation of the loop's.
    pub(super) async fn begin(&self) -> Result<(), Failure> {
        match self.halt_reason() {
            Some(why) if !self.token.is_cancelled() => self.halt(why).await,
            _ => self.check_live().and_then(|()| self.log_noted()),
        }
    }

    pub(super) fn note(&self, result: Memo) {
        *self.unlogged.lock() = Some(result.into());
    }

    pub(super) fn log_noted(&self) -> Result<(), Failure> {
        let noted = self.unlogged.lock().take();
        noted.map(|memo| self.agent.session().append(LogEvent::Memo(memo))).transpose()?;
        Ok(())
    }
}
