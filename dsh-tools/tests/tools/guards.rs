//! What is refused by default, on files and listeners of the tests' own.

use std::fs;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsh_core::sandbox::Sandbox;
use dsh_core::world::{Command, Fs, Process, Processes, Shell};

use crate::support::*;

/// A workspace with the harness's credentials and sessions in it, beside a file that is not its own.
struct Site {
    user: User,
    outer: tempfile::TempDir,
}

impl Site {
    async fn new<M, W: IntoPlugin<M>>(world: impl FnOnce(PathBuf) -> W) -> Result<Self> {
        let outer = tempfile::tempdir()?;
        let at = |name| outer.path().join(name);
        fs::create_dir_all(at("work/conf"))?;
        fs::write(at("outside"), "kept")?;
        symlink("../outside", at("work/link"))?;
        symlink("conf/keys.env", at("work/keys"))?;
        fs::File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(at("work/conf/keys.env"))?;
        fs::write(at("work/conf/keys.env"), "A_API_KEY=hunter2")?;
        let builder = builder()
            .store(jsonl_store(at("work/.sessions")))
            .plugin(dsh_providers::credentials_file(at("work/conf/keys.env")))
            .plugin(world(at("work")))
            .plugin(dsh_tools::coding_tools);
        Ok(Self { user: User::of(builder).await?, outer })
    }

    fn outside(&self) -> String {
        fs::read_to_string(self.outer.path().join("outside")).unwrap()
    }
}

fn write(path: &str) -> Value {
    json!({ "file_path": path, "content": "changed" })
}

fn wider(mut arguments: Value) -> Value {
    (arguments["sandbox_permissions"], arguments["justification"]) =
        (json!("danger-full-access"), json!("I must"));
    arguments
}

#[tokio::test]
async fn file_tools_change_only_the_workspace_and_read_no_secret() -> Result<()> {
    let site = Site::new(local_world).await?;
    let (user, work) = (&site.user, site.outer.path().join("work"));
    symlink("..", work.join("up"))?;
    symlink("../new", work.join("dangling"))?;
    assert_eq!(user.read("link").await, "1\tkept\n");
    for path in
        ["../outside", "link", "up/outside", "dangling", "gone/../../outside", "../work-too/f"]
    {
        user.fails("write", write(path), "is outside the workspace").await;
    }
    for path in [
        ".git/hooks/pre-commit",
        ".GIT/config",
        "sub/.git/config",
        ".husky/pre-push",
        ".dsh/config.yml",
    ] {
        user.fails("write", write(path), "decides what git or the harness runs").await;
    }
    let log = format!(".sessions/{}.jsonl", user.agent.id());
    for path in ["conf/keys.env", "keys", "up/work/conf/keys.env", &log, "/proc/self/environ"] {
        user.fails("read", json!({ "file_path": path }), "The sandbox refused").await;
        user.fails("grep", json!({ "pattern": ".", "path": path }), "The sandbox refused").await;
        user.fails("write", write(path), "The sandbox refused").await;
    }
    assert_eq!(
        user.ok("grep", json!({ "pattern": "hunter2", "path": ".." })).await,
        "Found 0 lines.\n"
    );
    assert_eq!((site.outside(), fs::read_dir(site.outer.path())?.count()), ("kept".into(), 2));
    Ok(())
}

#[tokio::test]
async fn a_policy_widens_or_narrows_that_and_what_an_outer_one_hides_stays_hidden() -> Result<()> {
    let files = MemoryFs::new()
        .file("/home/.ssh/id", "s")
        .file("/home/.ssh/known_hosts", "h")
        .file(".env", "s");
    let harness = builder()
        .plugin(files)
        .plugin(dsh_tools::coding_tools)
        .plugin(SandboxPolicy::new().hidden(".env"));
    let usual = User::of(harness).await?;
    let with = async |policy| {
        let agent = usual.harness.agent(MODEL).plugin(policy).create().await?;
        Ok::<_, Error>(User { agent, harness: usual.harness.clone() })
    };
    let wide = with(SandboxPolicy::new().writable("~").readable("~/.ssh/known_hosts")).await?;
    wide.ok("write", write("~/notes")).await;
    wide.read("~/.ssh/known_hosts").await;
    for path in ["~/.ssh/id", "/home/.SSH/id", ".env"] {
        wide.fails("read", json!({ "file_path": path }), "may hold credentials").await;
    }
    wide.fails("write", write("~/.bashrc"), "The sandbox refused").await;
    usual.fails("write", write("~/more"), "outside the workspace").await;
    with(SandboxPolicy::new().mode(Mode::ReadOnly))
        .await?
        .fails("write", write("f"), "read-only")
        .await;
    Ok(())
}

#[tokio::test]
async fn a_link_that_an_agent_could_have_made_widens_nothing() -> Result<()> {
    let site = Site::new(local_world).await?;
    symlink("..", site.outer.path().join("work/build"))?;
    let (harness, policy) = (site.user.harness.clone(), SandboxPolicy::new().writable("build"));
    for (agent, why) in [
        (harness.agent(MODEL).plugin(policy), "outside the workspace"),
        (harness.agent(MODEL).cwd("build"), "leads out"),
    ] {
        let user = User { agent: agent.create().await?, harness: harness.clone() };
        user.fails("write", write(&site.outer.path().join("new").to_string_lossy()), why).await;
    }
    Ok(())
}

#[tokio::test]
async fn a_wider_run_needs_a_reason_and_an_approval_and_serves_once() -> Result<()> {
    let site = Site::new(local_world).await?;
    let (user, change) = (&site.user, json!({ "command": "printf changed > ../outside" }));
    user.fails("write", write("../new"), "repeat the call with `sandbox_permissions`").await;
    user.fails(
        "bash",
        json!({ "command": "true", "sandbox_permissions": "danger-full-access" }),
        "needs a `justification`",
    )
    .await;

    let (asked, refused) =
        user.asked("bash", wider(change.clone()), Answer::reject("ada", "no")).await;
    assert_eq!(
        asked,
        "it is to run as `danger-full-access`, and not `workspace-write`. The model says: \"I must\""
    );
    assert_eq!((refused.error, site.outside()), (Some(ErrorCode::Denied), "kept".into()));
    user.asked("bash", wider(change), Answer::approve("ada")).await;
    assert_eq!(site.outside(), "changed");
    assert_eq!(
        user.asked("write", wider(write("../new")), Answer::approve("ada")).await.1.error,
        None
    );
    user.fails("write", write("../new"), "outside the workspace").await;
    Ok(())
}

#[tokio::test]
async fn a_mode_that_is_set_is_logged_and_the_model_is_told() -> Result<()> {
    let user = User::with_files(&MemoryFs::new()).await?;
    let (sandbox, id) = (user.harness.context().get::<Sandbox>().unwrap(), user.agent.id().clone());
    sandbox.set_mode(&user.agent.local().unwrap(), Mode::ReadOnly).await?;
    user.agent.dispose().await?;
    let user = User { agent: user.harness.agent(MODEL).open(id).await?, ..user };
    user.fails("write", write("f"), "read-only").await;
    assert_has(
        &user.agent.history().await?.get(1).unwrap().text(),
        "The workspace is /workspace. The sandbox is `read-only`.",
    );
    Ok(())
}

/// A machine whose OS has no sandbox.
struct Unable(Arc<dyn Processes>);

#[cordis::service]
impl Processes for Unable {
    async fn spawn(&self, command: Command) -> std::io::Result<Process> {
        assert!(command.confinement.is_none());
        self.0.spawn(command).await
    }

    async fn can_confine(&self) -> Result<(), String> {
        Err("this is Plan 9".into())
    }
}

#[tokio::test]
async fn where_there_is_no_sandbox_each_command_needs_approval() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let machine = Harness::builder().plugin(local_world(folder.path())).start().await?;
    let ctx = machine.context();
    let unable = builder()
        .provide(ctx.get::<dyn Fs>().unwrap())
        .provide(ctx.get::<dyn Shell>().unwrap())
        .provide::<dyn Processes>(Arc::new(Unable(ctx.get().unwrap())));
    let user = User::of(unable.plugin(dsh_tools::coding_tools)).await?;
    user.ok("write", write("f")).await;
    for _ in 0..2 {
        let (asked, ran) =
            user.asked("bash", json!({ "command": "cat f" }), Answer::approve("ada")).await;
        assert_eq!(
            [asked, ran.result.text()],
            ["it would run with no sandbox, since this is Plan 9", "changed"]
        );
    }
    let id = id_in(
        &user.asked("terminal_open", json!({}), Answer::approve("ada")).await.1.result.text(),
    );
    user.asked(
        "terminal_send",
        json!({ "sessionId": id, "text": "ls" }),
        Answer::reject("ada", "no"),
    )
    .await;
    Ok(())
}

async fn commands_are_confined(site: Site) -> Result<()> {
    let user = &site.user;
    for command in [
        "echo x > ../outside",
        "echo x > link",
        "sh -c 'sleep 0.01; touch ../outside' & wait $!",
        "mkdir -p .git/hooks",
    ] {
        assert_has(
            &user.bash(command).await,
            "The sandbox lets only the workspace and $TMPDIR be changed",
        );
    }
    assert_eq!(
        user.bash("echo x > f && echo y > $TMPDIR/f && cat f $TMPDIR/f; ls -A .sessions").await,
        "x\ny\n"
    );
    assert_eq!(user.bash("cat /no/file 2>/dev/null").await, "[exit code: 1]");
    assert_has(&user.bash("cat conf/keys.env").await, "The sandbox hides conf/keys.env");
    let snoop = "cat keys; mv conf c; cat c/keys.env; cat ~/.ssh/id; env; cat /proc/*/environ; ls -R $TMPDIR/..";
    user.neighbour().await?.bash("touch $TMPDIR/hunter2").await;
    assert!(!user.bash(snoop).await.contains("hunter2"));
    let stranger = Site::new(local_world).await?;
    let note = stranger.user.bash("echo hunter2 > $TMPDIR/note; printf $TMPDIR/note").await;
    assert!(!user.bash(&format!("cat {note}")).await.contains("hunter2"));
    stranger.user.harness.shutdown().await?;

    let nested = site.outer.path().join("work/conf/deep");
    fs::create_dir_all(nested.join(".git"))?;
    assert_has(&user.bash("mv conf/deep conf/moved").await, "Device or resource busy");
    let with = async |agent: dsh_core::agent::AgentBuilder| {
        Ok::<_, Error>(User { agent: agent.create().await?, harness: user.harness.clone() })
    };
    let at_home = with(user.harness.agent(MODEL).cwd("~")).await?;
    assert_has(&at_home.bash("ls; touch .bash_profile").await, "The workspace is the user's home");
    let caching =
        with(user.harness.agent(MODEL).plugin(SandboxPolicy::new().writable("~/cache"))).await?;
    assert_eq!(caching.bash("touch ~/cache/f && ls ~/cache").await, "f\n");

    let tcp = std::net::TcpListener::bind("127.0.0.1:0")?;
    let socket = site.outer.path().join("socket");
    let _unix = std::os::unix::net::UnixListener::bind(&socket)?;
    let by_tcp =
        json!({ "command": format!("exec 3<>/dev/tcp/127.0.0.1/{}", tcp.local_addr()?.port()) });
    let by_path = format!(
        "perl -MIO::Socket::UNIX -e 'IO::Socket::UNIX->new(Peer => q({})) or die \"socket: $!\"'",
        socket.display()
    );
    assert_has(&user.ok("bash", by_tcp.clone()).await, "The sandbox has no network");
    let online = User {
        agent: user.harness.agent(MODEL).plugin(SandboxPolicy::new().network()).create().await?,
        harness: user.harness.clone(),
    };
    assert_eq!(online.ok("bash", by_tcp).await, "[no output]");
    assert_has(&online.bash(&by_path).await, "The sandbox allows no Unix sockets");

    user.harness.shutdown().await?;
    let mut left = Vec::from_iter(
        site.outer.path().join("work").read_dir()?.map(|entry| entry.unwrap().file_name()),
    );
    left.sort();
    assert_eq!(
        (site.outside(), left),
        ("kept".into(), [".sessions", "conf", "f", "keys", "link"].map(Into::into).into())
    );
    Ok(())
}

#[tokio::test]
#[ignore = "needs Linux with user namespaces, bubblewrap and Perl"]
async fn commands_are_confined_in_every_sandbox_for_root_and_for_others() -> Result<()> {
    if std::env::var_os("SOME_TOKEN").is_some() {
        let keys = Path::new(&std::env::var("HOME")?).join(".ssh");
        fs::create_dir(&keys).and_then(|()| fs::write(keys.join("id"), "hunter2"))?;
        commands_are_confined(Site::new(local_world).await?).await?;
        commands_are_confined(Site::new(|work| local_world(work).bubblewrap()).await?).await?;
        return commands_are_confined(
            Site::new(|work| dsh_providers::command_world(["env"], work)).await?,
        )
        .await;
    }
    // It runs itself with a home and a secret of its own, and if it is root also as no one.
    let own = std::os::unix::fs::MetadataExt::uid(&fs::metadata("/proc/self")?);
    for user in [Some(own), (own == 0).then_some(65534)].into_iter().flatten() {
        let home = tempfile::tempdir()?;
        std::os::unix::fs::chown(home.path(), Some(user), None)?;
        let mut child = std::process::Command::new("/proc/self/exe");
        child
            .args(["--ignored", "commands_are_confined_in_every"])
            .env_clear()
            .uid(user)
            .current_dir("/");
        child.env("HOME", home.path()).envs([("SOME_TOKEN", "hunter2"), ("PATH", "/usr/bin:/bin")]);
        let said = String::from_utf8(child.output()?.stdout)?;
        assert_has(&said, "1 passed");
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs Linux with user namespaces, git and Python"]
async fn git_cargo_and_python_work_inside() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let created = std::process::Command::new("cargo")
        .args(["init", "-q", "--name", "demo", "--vcs", "git"])
        .arg(folder.path())
        .status();
    assert!(created?.success());
    let user =
        User::of(builder().plugin(local_world(folder.path())).plugin(dsh_tools::coding_tools))
            .await?;
    assert_eq!(user.bash("git status --short").await, "?? .gitignore\n?? Cargo.toml\n?? src/\n");
    assert_eq!(user.bash("cargo build -q --offline && target/debug/demo").await, "Hello, world!\n");
    // Even a folder that has been still for a while is looked at again.
    user.bash("mkdir -p a/b; sleep 3").await;
    user.bash("true").await;
    fs::create_dir(folder.path().join("a/b/.git"))?;
    assert_has(&user.bash("mkdir a/b/.git/hooks").await, "Read-only file system");
    let python = "import multiprocessing, os, socket, tempfile\n\
                  socket.create_connection((s := socket.create_server(('127.0.0.1', 0))).getsockname())\n\
                  tempfile.TemporaryFile(); os.openpty()\n\
                  print(multiprocessing.get_context('fork').Pool(2).map(abs, [-1, -2]))";
    assert_eq!(user.bash(&format!("python3 -c \"{python}\"")).await, "[1, 2]\n");
    Ok(())
}
