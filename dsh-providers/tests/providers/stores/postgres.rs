use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use dsh_core::prelude::*;
use dsh_core::session::store::{SessionStore, StoreError};
use dsh_core::session::testing::check_store;
use dsh_core::session::{ErrorCode, SessionHeader, SessionState};
use dsh_providers::postgres_store;
use futures_util::future::{try_join, try_join_all};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::cluster::Cluster;
use super::{CHILD_STORE, MODEL, acting, child, runtime, store_at};

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in DSH_TEST_POSTGRES"]
async fn it_conforms_whatever_the_servers_isolation_level() -> Result<()> {
    let cluster = Cluster::start();
    cluster.sql("ALTER DATABASE postgres SET default_transaction_isolation = serializable");
    let options = postgres_store(cluster.url()).pool_size(2);
    // All of them migrate the new database at once.
    let mut stores = try_join_all([(); 8].map(|()| options.connect())).await?;
    let (one, other) = (stores.remove(0), stores.remove(0));
    check_store(runtime(), one, other, async || Ok(cluster.dump().into())).await;

    cluster.sql("CREATE ROLE app LOGIN; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO app");
    let limited = postgres_store(cluster.url().replace("test@", "app@")).connect().await?;
    limited.create(SessionHeader::new("by-app".parse()?).into()).await?;
    cluster.sql("INSERT INTO dsh_schema VALUES (99)");
    assert!(matches!(options.connect().await, Err(StoreError::NewerFormat { version: 99, .. })));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL's programs in DSH_TEST_POSTGRES"]
async fn deletions_that_race_with_each_other_and_with_forks_lose_and_leave_nothing() -> Result<()> {
    let cluster = Cluster::start();
    let harness =
        Harness::builder().plugin(acting()).store(store_at(&cluster.url())).start().await?;
    for _ in 0..30 {
        let source = harness.agent(MODEL).open("a").await?;
        source.run("go").await?;
        harness.agent(MODEL).fork("a").open("b").await?.dispose().await?;
        source.dispose().await?;
        let deletions = try_join(harness.delete_session("a"), harness.delete_session("b"));
        let (fork, deleted) = tokio::join!(harness.agent(MODEL).fork("b").open("c"), deletions);
        deleted?;
        if let Ok(fork) = fork {
            fork.dispose().await?;
            assert_eq!(harness.read_session("c").await?.history().len(), 4);
            harness.delete_session("c").await?;
        }
        assert_eq!(cluster.sql("SELECT count(*) FROM dsh_events"), "0\n");
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in DSH_TEST_POSTGRES, and openssl"]
async fn tls_checks_the_authority_and_the_host_name() -> Result<()> {
    let cluster = Cluster::start();
    let required = format!("{}?sslmode=verify-full", cluster.url());
    let refusal =
        async |options: dsh_providers::Postgres| options.connect().await.unwrap_err().to_string();
    let key = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    let server = "-subj /CN=localhost -CA ca.pem -CAkey ca.key -keyout data/server.key -out data/server.crt \
                  -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE";
    let commands = [
        "-subj /CN=ca -keyout ca.key -out ca.pem",
        "-subj /CN=other -keyout other.key -out other.pem",
        server,
    ];
    for command in commands {
        let words: Vec<_> = key.split(' ').chain(command.split_whitespace()).collect();
        cluster.run("openssl".as_ref(), &words);
    }
    let trusting = |url: &str, file| postgres_store(url).ca_file(cluster.path(file));
    assert!(refusal(trusting(&required, "ca.pem")).await.contains("does not support TLS"));
    cluster.down();
    cluster.up("-c ssl=on");

    let pem = std::fs::read_to_string(cluster.path("ca.pem"))?;
    std::fs::write(
        cluster.path("saved.pem"),
        format!("\u{feff}{}\r\n", pem.replace('\n', "\r\n")),
    )?;
    let _store = trusting(&required, "saved.pem").connect().await?;
    let encrypted = "SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'dsh'";
    assert_eq!(cluster.sql(encrypted), "t\n");
    let by_address = required.replace("localhost", "127.0.0.1");
    for options in [
        postgres_store(&required),
        trusting(&required, "other.pem"),
        trusting(&by_address, "ca.pem"),
    ] {
        let error = refusal(options).await;
        assert!(error.contains("invalid peer certificate"), "{error}");
    }
    assert!(refusal(trusting(&required, "ca.key")).await.contains("ca.key: it has no certificate"));
    Ok(())
}

#[tokio::test]
async fn no_error_or_debug_output_shows_the_password() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    for url in [
        format!("postgres://ada:hunter2@{closed}/app"),
        "postgres://ada:pass?hunter2=1@".into(),
        "hunter2=1".into(),
    ] {
        let options = postgres_store(url);
        let shown = format!("{options:?} {:?}", options.connect().await.unwrap_err());
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL's programs in DSH_TEST_POSTGRES"]
async fn a_lost_database_fails_the_turn_before_its_tool_and_the_session_then_goes_on() -> Result<()>
{
    let (cluster, runs) = (Arc::new(Cluster::start()), Arc::new(AtomicU32::new(0)));
    let counted = runs.clone();
    let act =
        Tool::new("act", "", move |_: NoArgs| async move { Ok(counted.fetch_add(1, SeqCst)) });
    let harness =
        Harness::builder().plugin(acting()).store(store_at(&cluster.url())).start().await?;
    let agent = harness.agent(MODEL).tool(act).open("a").await?;
    let server = cluster.clone();
    let outage = harness.context().on(move |_: PreExecute| async move {
        server.down();
        Ok(Verdict::Allow)
    });
    assert_eq!(agent.run("one").await.unwrap_err().code, ErrorCode::Store);
    assert_eq!(runs.load(SeqCst), 0);
    outage.dispose().await?;

    cluster.up("");
    assert_eq!(agent.run("two").await?.text(), "0");
    assert!(harness.read_session("a").await?.records().eq(agent.log().await?.records()));
    let other = postgres_store(cluster.url()).connect().await?;
    assert!(matches!(other.writer("a".parse()?).await, Err(StoreError::Locked(_))));
    Ok(())
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in DSH_TEST_POSTGRES"]
async fn a_connection_that_goes_silent_is_not_used_again() -> Result<()> {
    let cluster = Cluster::start();
    let store = postgres_store(cluster.url())
        .pool_size(1)
        .timeout(Duration::from_secs(1))
        .connect()
        .await?;
    let pooled =
        "SELECT pid FROM pg_stat_activity WHERE application_name = 'dsh' AND query = 'COMMIT'";
    let backend = cluster.sql(pooled);
    let signal = |name| cluster.run("sh".as_ref(), &["-c", &format!("kill -{name} {backend}")]);
    signal("STOP");
    let (first, second) = (store.info("a".parse()?).await, store.info("a".parse()?).await);
    signal("CONT");
    assert!(first.unwrap_err().to_string().contains("did not answer within 1s"));
    assert!(matches!(second, Err(StoreError::NotFound(_))), "{second:?}");
    Ok(())
}

/// Stops its own process between a call's approval by the policies and its dispatch.
async fn freeze_before_a_tool(url: &str) -> Result<()> {
    let act = Tool::new("act", "", |_: NoArgs| async {
        println!("the frozen process acted");
        Ok("done")
    });
    let harness = Harness::builder().plugin(acting()).store(store_at(url)).start().await?;
    harness.context().on(|_: PreExecute| async {
        println!("freezing");
        std::process::Command::new("sh").args(["-c", "kill -STOP $PPID; sleep 1"]).status()?;
        Ok(Verdict::Allow)
    });
    let outcome = harness.agent(MODEL).tool(act).open("a").await?.run("go").await;
    println!("{}", outcome.unwrap_err());
    Ok(())
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in DSH_TEST_POSTGRES"]
async fn a_frozen_writer_loses_its_session_and_is_fenced_off_when_it_thaws() -> Result<()> {
    if let Ok(url) = std::env::var(CHILD_STORE) {
        return freeze_before_a_tool(&url).await;
    }
    let cluster = Cluster::start();
    let mut frozen = child(&cluster.url(), &[]).spawn()?;
    let mut lines = BufReader::new(frozen.stdout.take().unwrap()).lines();
    while lines.next_line().await?.unwrap() != "freezing" {}

    let harness =
        Harness::builder().plugin(acting()).store(store_at(&cluster.url())).start().await?;
    let act = Tool::new("act", "", |_: NoArgs| async { Ok("taken over") });
    let agent = loop {
        match harness.agent(MODEL).tool(act.clone()).open("a").await {
            Err(dsh_core::SetupError::Store(StoreError::Locked(_))) => {
                tokio::time::sleep(Duration::from_millis(50)).await
            }
            opened => break opened?,
        }
    };
    assert_eq!(agent.proceed().await?.text(), "taken over");
    // This process's heartbeat keeps its own session for longer than a lease.
    tokio::time::sleep(Duration::from_secs(3)).await;
    let other = postgres_store(cluster.url()).connect().await?;
    assert!(matches!(other.writer("a".parse()?).await, Err(StoreError::Locked(_))));

    std::process::Command::new("sh")
        .arg("-c")
        .arg(format!("kill -CONT {}", frozen.id().unwrap()))
        .status()?;
    let mut said = String::new();
    tokio::io::AsyncReadExt::read_to_string(lines.get_mut(), &mut said).await?;
    assert!(said.contains("another process has taken over") && !said.contains("acted"), "{said}");
    let stored = harness.read_session("a").await?;
    assert!(
        stored.records().eq(agent.log().await?.records()) && stored.state() == SessionState::Idle
    );
    Ok(())
}
