//! `check_plugin` on Tokio, for a plugin that does real I/O: it owns a loopback listener.
//!
//! `cargo run -p cordis --example check_listener`

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cordis::testing::{Check, check_plugin};
use cordis::{Context, Plugin, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

#[cordis::service(name = "address")]
struct Address {
    socket: SocketAddr,
}

/// Greets whoever connects.
struct Greeter {
    /// Spawns on Tokio and not through the context, which is the bug to find.
    detached: bool,
    listening: Arc<AtomicUsize>,
}

/// A listener that counts itself while it is open.
struct Counted(TcpListener, Arc<AtomicUsize>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.1.fetch_sub(1, SeqCst);
    }
}

async fn serve(listener: Counted) -> Result<()> {
    loop {
        let (mut client, _) = listener.0.accept().await?;
        client.write_all(b"hello").await.ok();
    }
}

impl Plugin for Greeter {
    type Params = ();

    async fn setup(&self, ctx: Context, (): ()) -> Result<()> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let socket = listener.local_addr()?;
        self.listening.fetch_add(1, SeqCst);
        let serving = serve(Counted(listener, self.listening.clone()));
        if self.detached {
            tokio::spawn(serving);
        } else {
            ctx.spawn(serving);
        }
        ctx.provide(Arc::new(Address { socket }))?;
        Ok(())
    }
}

fn check(detached: bool) -> Check {
    let listening = Arc::<AtomicUsize>::default();
    check_plugin(Greeter { detached, listening: listening.clone() })
        .on_tokio()
        .cases(32)
        .counter("listening sockets", move || listening.load(SeqCst))
        .invariant("while its address is provided, it greets", |ctx: Context| async move {
            let Some(address) = ctx.get::<Address>() else { return Ok(()) };
            let mut greeting = String::new();
            TcpStream::connect(address.socket).await?.read_to_string(&mut greeting).await?;
            assert_eq!(greeting, "hello");
            Ok(())
        })
}

fn main() {
    check(false).run();
    println!("With `ctx.spawn` it passes.\n");
    if let Err(counterexample) = check(true).try_run() {
        println!("With `tokio::spawn`: {counterexample}");
    }
}

#[test]
fn a_listener_in_an_effect_passes_and_a_detached_one_is_found() {
    check(false).run();
    let found = check(true).try_run().unwrap_err();
    assert_eq!(
        (found.finding.kind, found.steps.len()),
        (cordis::testing::FindingKind::LeakedTask, 1)
    );
}
