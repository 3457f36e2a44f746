//! A PostgreSQL server of a test's own, from the programs in `DSH_TEST_POSTGRES`.

use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

const NOBODY: u32 = 65534;

pub struct Cluster {
    folder: tempfile::TempDir,
    port: u16,
    is_root: bool,
}

impl Cluster {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let is_root = folder.path().metadata().unwrap().uid() == 0;
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        if is_root {
            chown(folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let cluster = Self { folder, port, is_root };
        cluster.tool(
            "initdb",
            &["-D", "data", "-A", "trust", "-U", "test", "-E", "UTF8", "--no-sync"],
        );
        cluster.up("");
        cluster
    }

    /// Starts the server with further `options`.
    pub fn up(&self, options: &str) {
        let options = format!("-k '' -h 127.0.0.1 -p {} {options}", self.port);
        self.tool("pg_ctl", &["-D", "data", "-l", "log", "-w", "-o", &options, "start"]);
    }

    /// Stops the server as a crash would.
    pub fn down(&self) {
        self.tool("pg_ctl", &["-D", "data", "-m", "immediate", "-w", "stop"]);
    }

    pub fn url(&self) -> String {
        format!("postgres://test@localhost:{}/postgres", self.port)
    }

    pub fn sql(&self, statement: &str) -> String {
        self.tool("psql", &[&self.url(), "-At", "-v", "ON_ERROR_STOP=1", "-c", statement])
    }

    pub fn dump(&self) -> String {
        self.tool("pg_dump", &[&self.url()])
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn tool(&self, name: &str, arguments: &[&str]) -> String {
        self.run(&programs().join(name), arguments)
    }

    /// Runs `program` in the cluster's folder, as the server's user.
    pub fn run(&self, program: &Path, arguments: &[&str]) -> String {
        let output = self.command(program).args(arguments).output().unwrap();
        assert!(
            output.status.success(),
            "{program:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        // The server refuses to run as root.
        if self.is_root {
            std::os::unix::process::CommandExt::uid(&mut command, NOBODY);
        }
        command.current_dir(self.folder.path());
        command
    }
}

fn programs() -> PathBuf {
    std::env::var_os("DSH_TEST_POSTGRES")
        .expect("DSH_TEST_POSTGRES is the folder of `initdb`")
        .into()
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let stop = ["-D", "data", "-m", "immediate", "-w", "stop"];
        self.command(&programs().join("pg_ctl")).args(stop).output().ok();
    }
}
