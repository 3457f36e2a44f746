//! Seeing a process to the end of its whole tree.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use dsh_core::cordis::{BoxFuture, CancelToken};
use dsh_core::world::{Control, Signal, Tree};
use futures_util::FutureExt;
use futures_util::future::{Either, Shared, select};
use tokio::sync::oneshot;

use super::{Machine, Mark};

const GRACE: Duration = Duration::from_secs(3);

/// Signals a process's group directly, where it is on this machine.
pub(in crate::world) type Group = Box<dyn Fn(Signal) + Send + Sync>;

pub(in crate::world) struct Started {
    pub(in crate::world) mark: Mark,
    pub(in crate::world) on_terminal: bool,
    pub(in crate::world) exit: BoxFuture<'static, io::Result<i32>>,
    /// Whether anything of its tree can be left when `exit` ends.
    pub(in crate::world) may_leave_some: bool,
    /// Dropping it kills the group.
    pub(in crate::world) group: Option<Group>,
}

/// What follows a request to terminate. An interactive shell ignores that, and a stopped process can't heed it.
pub(in crate::world) fn second_signal(on_terminal: bool) -> &'static str {
    if on_terminal { "HUP" } else { "CONT" }
}

struct Supervised {
    machine: Arc<Machine>,
    mark: Mark,
    on_terminal: bool,
    group: Option<std::sync::Weak<Group>>,
    stop: CancelToken,
    ended: Shared<oneshot::Receiver<Result<i32, String>>>,
}

impl Machine {
    /// Only Linux shows marks.
    fn shows_marks(&self) -> bool {
        self.system == "Linux"
    }

    pub(in crate::world) fn supervise(self: &Arc<Self>, mut started: Started) -> Tree {
        let (group, (report, ended)) = (started.group.take().map(Arc::new), oneshot::channel());
        let supervised = Supervised {
            machine: self.clone(),
            mark: started.mark,
            on_terminal: started.on_terminal,
            group: group.as_ref().map(Arc::downgrade),
            stop: CancelToken::new(),
            ended: ended.shared(),
        };
        let (machine, stop) = (self.clone(), supervised.stop.clone());
        self.spawn(async move {
            let code = machine.see_to_end(started, group, stop).await;
            report.send(code.map_err(|error| error.to_string())).ok();
        });
        Tree::new(supervised)
    }

    async fn see_to_end(
        &self,
        started: Started,
        group: Option<Arc<Group>>,
        stop: CancelToken,
    ) -> io::Result<i32> {
        let Started { mark, on_terminal, exit, may_leave_some, .. } = started;
        let end = [&*mark.0.to_string(), second_signal(on_terminal)];
        let mut exit = match select(exit, pin!(stop.cancelled())).await {
            // SSH has this code for a lost connection too, and then the second try fails.
            Either::Left((Ok(code), _)) if may_leave_some || code == 255 => {
                return self.run("end_marked", &end).await.map(|()| code);
            }
            Either::Left((code, _)) => return code,
            Either::Right((_, exit)) => exit,
        };
        let asked = self.run("end_marked", &end).await;
        let Some(group) = group else {
            // Output that no one reads can hold the connection open, though the tree is gone.
            return tokio::time::timeout(GRACE, exit).await.unwrap_or(asked.map(|()| 128 + 15));
        };
        if !self.shows_marks() {
            group(Signal::Terminate);
            if let Ok(code) = tokio::time::timeout(GRACE, &mut exit).await {
                return code;
            }
        }
        drop(group);
        exit.await
    }
}

impl Control for Supervised {
    fn wait(&self) -> BoxFuture<'static, io::Result<i32>> {
        let ended =
            self.ended.clone().map(|ended| ended.unwrap_or_else(|_| Err("it was unloaded".into())));
        let lost =
            |why| io::Error::other(format!("the command's world was lost while it ran: {why}"));
        Box::pin(ended.map(move |ended| ended.map_err(lost)))
    }

    fn stop(&self) {
        self.stop.cancel();
    }

    fn signal(&self, signal: Signal) -> BoxFuture<'static, io::Result<()>> {
        let name = match signal {
            Signal::Interrupt => "INT",
            Signal::Terminate => "TERM",
            Signal::Kill => "KILL",
            Signal::Suspend => "TSTP",
            Signal::HangUp => "HUP",
        };
        if let Some(group) = self.group.as_ref().filter(|_| !self.machine.shows_marks()) {
            group.upgrade().into_iter().for_each(|group| group(signal));
        }
        let (machine, mark) = (self.machine.clone(), self.mark.0.to_string());
        let only = if self.on_terminal { "foreground" } else { "" };
        Box::pin(async move { machine.run("signal_marked", &[name, &mark, only]).await })
    }
}
