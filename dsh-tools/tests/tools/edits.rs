use dsh_tools::files::WriteIntent;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::support::*;

fn edit(old: &str, new: &str) -> Value {
    json!({ "file_path": "f", "old_string": old, "new_string": new })
}

#[tokio::test]
async fn an_edit_needs_one_match_and_yields_a_diff() -> Result<()> {
    let files = MemoryFs::new().file("f", "one\naaa\ntwo\ntwo\n");
    let user = User::with_files(&files).await?;
    user.read("f").await;
    user.fails("edit", edit("two", "2"), "more than once, from line 3 to line 4").await;
    user.fails("edit", edit("aa", "b"), "more than once").await;
    user.fails("edit", edit("three", "3"), "is not in the file").await;
    user.fails("edit", edit("", "x"), "must not be empty").await;

    let Returned { result, meta, .. } = user.call("edit", edit("one", "$1")).await;
    let diff = "--- f\n+++ f\n@@ -1,4 +1,4 @@\n-one\n+$1\n aaa\n two\n two\n";
    assert_eq!((result.text(), meta), (diff.into(), json!({ "path": "f", "diff": diff })));
    user.ok(
        "edit",
        json!({ "file_path": "f", "old_string": "two", "new_string": "2", "replace_all": true }),
    )
    .await;
    assert_eq!(files.text("f").unwrap(), "$1\naaa\n2\n2\n");
    Ok(())
}

#[tokio::test]
async fn only_a_file_that_is_known_as_it_is_can_be_changed() -> Result<()> {
    let files = MemoryFs::new().file("f", "old");
    let (user, write) =
        (User::with_files(&files).await?, json!({ "file_path": "f", "content": "new" }));
    user.fails("edit", edit("old", "new"), "You have not read this file").await;
    user.fails("write", write.clone(), "You have not read this file").await;
    user.read("./src/../f").await;
    user.neighbour().await?.fails("write", write.clone(), "You have not read this file").await;
    let files = files.file("f", "old, by someone else");
    user.fails("edit", edit("old", "new"), "has changed since you read it").await;
    user.fails("write", write.clone(), "has changed since you read it").await;

    // What it knows is in its log, and is of the content alone.
    let (files, id) = (files.file("f", "old"), user.agent.id().clone());
    user.agent.dispose().await?;
    let user = User { agent: user.harness.agent(MODEL).open(id).await?, ..user };
    assert_eq!(user.ok("write", write).await, "Replaced f (1 line).");
    user.ok("edit", edit("new", "newer")).await;
    assert_eq!(files.text("f").unwrap(), "newer");
    Ok(())
}

#[tokio::test]
async fn a_listener_can_lift_that_rule_but_no_change_in_between_is_lost() -> Result<()> {
    let files = MemoryFs::new().file("f", "old").file("raced", "old");
    let (user, others) = (User::with_files(&files).await?, files.clone());
    user.harness.context().on(move |_: WriteIntent, _: Next<WriteIntent>| async move {
        drop(others.file("raced", "theirs"));
        Ok(())
    });
    user.ok("write", json!({ "file_path": "f", "content": "new" })).await;
    user.fails("write", json!({ "file_path": "raced", "content": "new" }), "has changed").await;
    assert_eq!([files.text("f").unwrap(), files.text("raced").unwrap()], ["new", "theirs"]);
    Ok(())
}

#[tokio::test]
async fn changes_keep_the_encoding_the_mark_and_the_line_ends() -> Result<()> {
    let savers: [fn(&str) -> Vec<u8>; 5] = [
        |text| text.into(),
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| {
            format!("\u{feff}{}", text.replace('\n', "\r\n"))
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect()
        },
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        |text| text.chars().map(|c| c as u8).collect(),
    ];
    for save in savers {
        let files = MemoryFs::new().file("f", save("le café\nest prêt\nvoilà"));
        let user = User::with_files(&files).await?;
        user.read("f").await;
        user.ok("edit", edit("café\nest", "thé\nvert\nest")).await;
        assert_eq!(files.bytes("f").unwrap(), save("le thé\nvert\nest prêt\nvoilà"));
        user.ok(
            "str_replace_editor",
            json!({ "command": "insert", "path": "f", "insert_line": 4, "new_str": "fin" }),
        )
        .await;
        assert_eq!(files.bytes("f").unwrap(), save("le thé\nvert\nest prêt\nvoilà\nfin"));
        user.ok("write", json!({ "file_path": "f", "content": "déjà\nété\n" })).await;
        assert_eq!(files.bytes("f").unwrap(), save("déjà\nété\n"));
    }
    Ok(())
}

#[tokio::test]
async fn what_an_edit_would_damage_is_refused() -> Result<()> {
    let cases = [
        (&b"caf\xe9 au lait"[..], "has no '→'"),
        (b"\xef\xbb\xbfau \xff", "bytes that an edit would change"),
        (b"au\0", "binary"),
    ];
    for (content, why) in cases {
        let files = MemoryFs::new().file("f", content);
        let user = User::with_files(&files).await?;
        user.read("f").await;
        user.fails("edit", edit("au", "→"), why).await;
        assert_eq!(files.bytes("f").unwrap(), content);
    }
    Ok(())
}

proptest! {
    #![proptest_config(Config { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn with_mixed_line_ends_all_around_an_edit_stays(
        before in "(a|é|\n|\r\n){0,8}", old in "(\n|\r\n)?X(a|\n|\r\n){0,3}", after in "(a|é|\n|\r\n){0,8}"
    ) {
        let files = MemoryFs::new().file("f", [&*before, &old, &after].concat());
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let user = User::with_files(&files).await.unwrap();
            user.read("f").await;
            user.ok("edit", edit(&old.replace("\r\n", "\n"), "Y")).await;
        });
        prop_assert_eq!(files.text("f").unwrap(), [&*before, "Y", &after].concat());
    }
}

#[tokio::test]
async fn the_editor_views_creates_and_replaces() -> Result<()> {
    let files = MemoryFs::new().file("a/b/c/deep", "").file(".hidden", "");
    let user = User::with_files(&files).await?;
    let editor = async |arguments| user.ok("str_replace_editor", arguments).await;
    let create = json!({ "command": "create", "path": "a/f", "file_text": "1\n2\n3\n" });
    editor(create.clone()).await;
    user.fails("str_replace_editor", create, "exists already").await;
    editor(json!({ "command": "str_replace", "path": "a/f", "old_str": "1\n" })).await;
    editor(json!({ "command": "insert", "path": "a/f", "insert_line": 0, "new_str": "0\n" })).await;
    assert_eq!(
        editor(json!({ "command": "view", "path": "a/f", "view_range": [2, -1] })).await,
        "2\t2\n3\t3\n"
    );
    assert_eq!(editor(json!({ "command": "view", "path": "/workspace" })).await, "a/\na/b/\na/f\n");
    user.fails(
        "str_replace_editor",
        json!({ "command": "view", "path": "a/f", "view_range": [3, 1] }),
        "view_range",
    )
    .await;
    Ok(())
}
