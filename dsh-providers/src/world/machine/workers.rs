//! Shells that stay open for short scripts. A new one can take a third of a second, over SSH or `docker exec`.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;

use futures_util::future::join;
use futures_util::{AsyncReadExt, AsyncWriteExt};
use memchr::memmem;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::script::{Link, Script, Transport, failure};

const MAX_IDLE: usize = 4;
/// An SSH server drops connections once ten are starting.
const MAX_STARTING: usize = 5;
const MAX_ANSWER_BYTES: usize = 256 << 20;

/// A name that no file has, and that nothing on a machine can guess.
pub(in crate::world) fn random_name() -> String {
    format!(".dsh-{:016x}{:016x}", RandomState::new().hash_one(0), RandomState::new().hash_one(1))
}

pub(in crate::world) struct Workers {
    transport: Arc<dyn Transport>,
    library: Script,
    starting: Semaphore,
    /// `None` once the world has unloaded.
    idle: Mutex<Option<Vec<Worker>>>,
}

struct Worker {
    link: Link,
    /// It begins each request, and stands before and after each answer's status.
    token: String,
}

impl Workers {
    pub(super) fn new(transport: Arc<dyn Transport>, library: Script) -> Self {
        let starting = Semaphore::new(MAX_STARTING);
        Self { transport, library, starting, idle: Mutex::new(Some(Vec::new())) }
    }

    /// Starts `script` in a shell of its own.
    pub(in crate::world) async fn connect(&self, script: &Script) -> io::Result<Link> {
        let _permit = self.starting.acquire().await;
        self.transport.connect(false).await?.start(script).await
    }

    pub(super) fn close(&self) {
        self.idle.lock().take();
    }

    /// Runs `script` with `input`, and passes its output to `sink`. It must exit with 0.
    pub(in crate::world) async fn stream(
        &self,
        script: Script,
        input: &[u8],
        sink: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let idle = self.idle.lock().as_mut().map(Vec::pop);
        let mut worker = match idle.ok_or_else(|| io::Error::other("the world was unloaded"))? {
            Some(worker) => worker,
            None => {
                let token = random_name();
                let serve = self.library.clone().call("serve", [&token]);
                Worker { link: self.connect(&serve).await?, token }
            }
        };
        let (code, said) = worker.ask(script, input, sink).await?;
        if let Some(idle) = self.idle.lock().as_mut().filter(|idle| idle.len() < MAX_IDLE) {
            idle.push(worker);
        }
        if code == 0 { Ok(()) } else { Err(failure(code, &said)) }
    }

    /// Like [`stream`](Self::stream), and returns the output.
    pub(in crate::world) async fn run(&self, script: Script, input: &[u8]) -> io::Result<Vec<u8>> {
        let mut output = Vec::new();
        let collect = |bytes: &[u8]| {
            output.extend_from_slice(bytes);
            let too_much =
                || io::Error::other("the machine's answer has more than 256 MiB; ask for less");
            (output.len() <= MAX_ANSWER_BYTES).then_some(()).ok_or_else(too_much)
        };
        self.stream(script, input, collect).await.map(|()| output)
    }
}

impl Worker {
    /// Returns the script's exit code, and its errors.
    async fn ask(
        &mut self,
        script: Script,
        input: &[u8],
        mut sink: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<(i32, String)> {
        let Self { link: Link { stdin, stdout, .. }, token } = self;
        let request =
            [format!("{token} {} ", input.len()).as_bytes(), &script.as_line(), input].concat();
        let send = async { stdin.write_all(&request).await.and(stdin.flush().await) };
        let receive = async {
            let (mut pending, mut buffer) = (Vec::new(), vec![0; 64 << 10]);
            loop {
                let start = memmem::find(&pending, token.as_bytes());
                sink(
                    pending
                        .drain(..start.unwrap_or(pending.len().saturating_sub(token.len())))
                        .as_slice(),
                )?;
                let status =
                    start.and_then(|_| pending[token.len()..].strip_suffix(token.as_bytes()));
                if let Some(status) = status.map(String::from_utf8_lossy) {
                    let (code, said) = status.split_once(' ').unwrap_or_default();
                    return Ok((code.parse().unwrap_or(1), said.to_owned()));
                }
                match stdout.read(&mut buffer).await? {
                    len @ 1.. if pending.len() < 1 << 20 => {
                        pending.extend_from_slice(&buffer[..len])
                    }
                    _ => return Err(io::Error::other("the connection to the machine was lost")),
                }
            }
        };
        join(send, receive).await.1
    }
}
