//! A disk that fills up and is freed again: a small tmpfs, in a mount namespace of the test's own.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use dsh_core::prelude::*;
use dsh_core::session::ErrorCode;
use dsh_core::testing::{ScriptedModel, call, say};

use super::{CHILD_STORE, MODEL, child, store_at};

async fn fill_and_free(place: &str) -> Result<()> {
    let (filler, runs) = (Path::new(place).with_file_name("filler"), Arc::new(AtomicU32::new(0)));
    let (counted, to_fill) = (runs.clone(), filler.clone());
    let act =
        Tool::new("act", "", move |_: NoArgs| async move { Ok(counted.fetch_add(1, SeqCst)) });
    // The first reply is too long for what is left of any page.
    let model =
        ScriptedModel::new([say("x".repeat(50_000)).call("act", ""), call("act", ""), say("done")]);
    let harness = Harness::builder().plugin(model).store(store_at(place)).start().await?;
    let agent = harness.agent(MODEL).tool(act).open("a").await?;
    let filling = harness.context().on(move |_: PreExecute| async move {
        std::fs::File::create(to_fill)?.write_all(&vec![1; 8 << 20]).unwrap_err();
        Ok(Verdict::Allow)
    });
    let failure = agent.run("one").await.unwrap_err();
    assert_eq!((&failure.code, runs.load(SeqCst)), (&ErrorCode::Store, 0));
    assert!(
        failure.message.contains("No space left") || failure.message.contains("is full"),
        "{failure}"
    );

    filling.dispose().await?;
    std::fs::remove_file(filler)?;
    assert_eq!((agent.run("two").await?.text(), runs.load(SeqCst)), ("done".into(), 1));
    assert!(harness.read_session("a").await?.records().eq(agent.log().await?.records()));
    Ok(())
}

#[tokio::test]
#[ignore = "needs Linux with user namespaces"]
async fn a_full_disk_fails_the_turn_before_its_tool_and_the_session_then_goes_on() -> Result<()> {
    if let Ok(place) = std::env::var(CHILD_STORE) {
        return fill_and_free(&place).await;
    }
    let folder = tempfile::tempdir()?;
    let folder = folder.path().to_str().unwrap();
    let mount = r#"mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@""#;
    for store in ["sessions", "sessions.db"] {
        let wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, folder];
        let output = child(&format!("{folder}/{store}"), &wrapper).output().await?;
        assert!(
            String::from_utf8_lossy(&output.stdout).contains("1 passed"),
            "{store}: {output:?}"
        );
    }
    Ok(())
}
