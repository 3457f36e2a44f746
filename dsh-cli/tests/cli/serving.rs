//! `dsh serve` and `dsh acp`, with real clients.

use std::path::Path;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::*;

/// Runs a script of `clients`, in a folder where it finds its packages.
async fn client(script: &str) -> Result<()> {
    let (folder, own) =
        (tempfile::tempdir()?, Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/clients"));
    std::os::unix::fs::symlink(
        std::env::var("DSH_TEST_NODE_MODULES")?,
        folder.path().join("node_modules"),
    )?;
    for name in [script, "support.mts"] {
        std::fs::copy(own.join(name), folder.path().join(name))?;
    }
    let dsh = std::env::var("DSH").unwrap_or(DSH.into());
    let mut node = tokio::process::Command::new("node")
        .arg(script)
        .current_dir(&folder)
        .env("DSH", dsh)
        .kill_on_drop(true)
        .spawn()?;
    assert!(tokio::time::timeout(Duration::from_secs(300), node.wait()).await??.success());
    Ok(())
}

#[tokio::test]
#[ignore = "needs Node, Playwright and Chromium"]
async fn the_web_ui_works_in_a_browser() -> Result<()> {
    client("browser.mts").await
}

#[tokio::test]
#[ignore = "needs Node and the ACP SDK"]
async fn an_editor_drives_it_over_acp() -> Result<()> {
    client("editor.mts").await
}

#[tokio::test]
async fn it_prints_its_address_with_a_private_token_and_says_what_keeps_it_from_starting()
-> Result<()> {
    let user = User::new().await;
    let address = async || {
        let mut server = user.command(&["serve", "--port", "0"]).spawn()?;
        let line =
            BufReader::new(server.stdout.take().unwrap()).lines().next_line().await?.unwrap();
        let (port, token) =
            line.strip_prefix("http://127.0.0.1:").unwrap().split_once("/?token=").unwrap();
        Ok::<_, Error>((server, port.to_owned(), token.to_owned()))
    };
    let (_server, port, token) = address().await?;
    assert_eq!(
        (
            token.len(),
            std::os::unix::fs::MetadataExt::mode(&user.at("home/token").metadata()?) & 0o777
        ),
        (64, 0o600)
    );
    user.dsh(&["serve", "--port", &port]).await.fails(2, "choose another `--port`");
    user.dsh(&["serve", "--port", "0", "--preset", "nope"]).await.fails(2, "no preset `nope`");
    user.write("home/token", "\u{feff}0123456789abcdef\r\n");
    assert_eq!(address().await?.2, "0123456789abcdef");
    user.write("home/patch.yml", "- { id: server, config: { presets: [minimal] } }");
    user.run(&["Hi"]).await.ok();
    user.write("home/token", "short");
    user.dsh(&["serve", "--port", "0"]).await.fails(2, "delete it for a new token");
    Ok(())
}
