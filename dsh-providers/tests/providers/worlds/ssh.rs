//! Against a real `sshd` on loopback.

use std::path::PathBuf;
use std::process::Stdio;

use dsh_core::world::{Command, Fs};
use dsh_providers::{SshWorld, ssh_world};

use super::lifetimes::{assert_unload_leaves_nothing, eventually};
use super::*;

struct Server {
    folder: tempfile::TempDir,
    port: u16,
    process: tokio::process::Child,
}

impl Server {
    async fn start() -> Result<Self> {
        let (folder, sshd) = (tempfile::tempdir()?, PathBuf::from(std::env::var("DSH_TEST_SSHD")?));
        let at = |name: &str| folder.path().join(name).display().to_string();
        let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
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
        server.args(["-o", &format!("ListenAddress=127.0.0.1:{port}")]);
        server.args(["-o", &format!("AuthorizedKeysFile={}.pub", at("user"))]);
        let process = server.stderr(Stdio::null()).kill_on_drop(true).spawn()?;
        eventually(|| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()).await;
        std::fs::create_dir(at("work"))?;
        Ok(Self { folder, port, process })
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

    // A server takes ten sessions on one connection.
    let many =
        futures_util::future::try_join_all((0..14).map(|_| run(&harness, "sleep 1; echo up")))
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
#[ignore = "needs `sshd` at DSH_TEST_SSHD, and `pkill`"]
async fn a_lost_connection_fails_its_commands_cleans_up_and_is_made_again() -> Result<()> {
    let server = Server::start().await?;
    let harness = start(server.world("host.known")).await?;
    let temp = || harness.context().get::<dyn Fs>().map(|fs| fs.places().temp.clone());
    let (first, processes) = (temp().ok_or("no files")?, harness.context().get::<dyn Processes>());
    let running =
        processes.ok_or("no processes")?.spawn(Command::new("sleep").args(["600"])).await?;

    let sessions = server.process.id().ok_or("no server")?.to_string();
    assert!(std::process::Command::new("pkill").args(["-9", "-P", &sessions]).status()?.success());
    assert!(!matches!(running.finish(b"").await, Ok(Finished { code: 0, .. })));
    eventually(|| !first.exists() && temp().is_some_and(|temp| temp != first)).await;
    assert_eq!(run(&harness, "echo back").await?.stdout, "back\n");
    Ok(())
}
