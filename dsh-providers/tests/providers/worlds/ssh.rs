//! Against a real `sshd` on loopback.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use dsh_core::world::{Command, Fs};
use dsh_providers::{SshWorld, ssh_world};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::lifetimes::{assert_unload_leaves_nothing, eventually};
use super::*;

struct Server {
    folder: tempfile::TempDir,
    port: u16,
    /// Those that it relays to `sshd`. Aborting one cuts it.
    connections: Arc<Mutex<JoinSet<()>>>,
    _process: tokio::process::Child,
}

impl Server {
    async fn start() -> Result<Self> {
        let (folder, sshd) = (tempfile::tempdir()?, PathBuf::from(std::env::var("DSH_TEST_SSHD")?));
        let at = |name: &str| folder.path().join(name).display().to_string();
        let relay = TcpListener::bind("127.0.0.1:0").await?;
        let (port, inner) =
            (relay.local_addr()?.port(), std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?);
        for key in ["host", "user", "other"] {
            let mut keygen = std::process::Command::new("ssh-keygen");
            assert!(
                keygen.args(["-q", "-t", "ed25519", "-N", "", "-f", &at(key)]).status()?.success()
            );
            let public = std::fs::read_to_string(at(key) + ".pub")?;
            std::fs::write(at(key) + ".known", format!("[127.0.0.1]:{port} {public}"))?;
        }
        let mut server = tokio::process::Command::new(sshd);
        server.args([
            "-D",
            "-f",
            "/dev/null",
            "-h",
            &at("host"),
            "-o",
            "StrictModes=no",
            "-o",
            "PidFile=none",
        ]);
        // The login scripts of whoever runs the tests may be slow, or print.
        server.args(["-o", &format!("SetEnv=HOME={}", at(""))]);
        server.args(["-o", &format!("ListenAddress={inner}")]);
        server.args(["-o", &format!("AuthorizedKeysFile={}.pub", at("user"))]);
        let process = server.stderr(Stdio::null()).kill_on_drop(true).spawn()?;
        eventually(|| std::net::TcpStream::connect(inner).is_ok()).await;
        std::fs::create_dir(at("work"))?;
        let connections = Arc::<Mutex<JoinSet<()>>>::default();
        let relayed = connections.clone();
        tokio::spawn(async move {
            while let Ok(((mut client, _), mut server)) =
                async { Ok::<_, Error>((relay.accept().await?, TcpStream::connect(inner).await?)) }
                    .await
            {
                client.set_nodelay(true).and(server.set_nodelay(true)).ok();
                relayed.lock().spawn(async move {
                    drop(tokio::io::copy_bidirectional(&mut client, &mut server).await)
                });
            }
        });
        Ok(Self { folder, port, connections, _process: process })
    }

    /// With a list of known hosts in which the server has this key.
    fn world(&self, known: &str) -> SshWorld {
        let at = |name| self.folder.path().join(name);
        ssh_world("127.0.0.1", at("work"))
            .option("Port", self.port)
            .option("IdentityFile", at("user").display())
            .option("IdentitiesOnly", "yes")
            .option("UserKnownHostsFile", at(known).display())
    }
}

#[tokio::test]
#[ignore = "needs `sshd` at DSH_TEST_SSHD, and bubblewrap"]
async fn it_conforms_and_leaves_nothing() -> Result<()> {
    let server = Server::start().await?;
    let harness = start(server.world("host.known")).await?;
    check_world(harness.context()).await;
    check_confinement(harness.context()).await;

    // A server takes ten sessions on one connection, and lets ten connections start at once.
    let many =
        futures_util::future::try_join_all((0..40).map(|_| run(&harness, "sleep 1; echo up")))
            .await?;
    assert!(many.iter().all(|it| (&*it.stdout, &*it.stderr) == ("up\n", "")), "{many:?}");
    assert_unload_leaves_nothing(harness).await
}

#[tokio::test]
#[ignore = "needs `sshd` at DSH_TEST_SSHD"]
async fn a_host_with_an_unknown_or_changed_key_is_refused() -> Result<()> {
    let server = Server::start().await?;
    for known in ["none.known", "other.known"] {
        let error = start(server.world(known)).await.unwrap_err().to_string();
        assert!(error.contains("Host key verification failed"), "{error}");
    }
    let lax = start(server.world("none.known").option("stricthostkeychecking", "no")).await;
    assert!(lax.unwrap_err().to_string().contains("always has `StrictHostKeyChecking=yes`"));
    Ok(())
}

#[tokio::test]
#[ignore = "needs `sshd` at DSH_TEST_SSHD"]
async fn a_lost_connection_fails_its_commands_cleans_up_and_is_made_again() -> Result<()> {
    let server = Server::start().await?;
    let harness = start(server.world("host.known")).await?;
    let temp = || harness.context().get::<dyn Fs>().map(|fs| fs.places().temp.clone());
    let (first, processes) = (temp().ok_or("no files")?, harness.context().get::<dyn Processes>());
    let running =
        processes.ok_or("no processes")?.spawn(Command::new("sleep").args(["60"])).await?;

    server.connections.lock().abort_all();
    assert!(!matches!(running.finish(b"").await, Ok(Finished { code: 0, .. })));
    eventually(|| !first.exists() && temp().is_some_and(|temp| temp != first)).await;
    assert_eq!(run(&harness, "echo back").await?.stdout, "back\n");
    Ok(())
}
