use std::io::Write;

use crate::support::*;

#[tokio::test]
async fn a_file_reads_the_same_however_it_was_saved() -> Result<()> {
    let wide = |to: fn(u16) -> [u8; 2]| {
        Vec::from_iter("\u{feff}café\r\n\r\nthé".encode_utf16().flat_map(to))
    };
    let files = MemoryFs::new()
        .file("plain", "café\n\nthé\n")
        .file("windows", "\u{feff}café\r\n\r\nthé")
        .file("little", wide(u16::to_le_bytes))
        .file("big", wide(u16::to_be_bytes))
        .file("latin", *b"caf\xe9\n\nth\xe9\n");
    let user = User::with_files(&files).await?;
    for name in ["plain", "windows", "little", "big", "latin"] {
        assert_eq!(
            user.read(name).await.split('[').next(),
            Some("1\tcafé\n2\t\n3\tthé\n"),
            "{name}"
        );
    }
    assert_has(&user.read("latin").await, "The file is in windows-1252");
    Ok(())
}

#[tokio::test]
async fn pages_end_at_each_limit_and_say_how_to_go_on() -> Result<()> {
    let files = MemoryFs::new()
        .file("many", String::from_iter((1..=2500).map(|number| format!("{number}\n"))))
        .file("wide", format!("{}\n", "é".repeat(3000)).repeat(30))
        .file("empty", "");
    let user = User::with_files(&files).await?;
    assert!(
        user.read("many")
            .await
            .ends_with("2000\t2000\n[The file has 2500 lines. To read on, start at line 2001.]")
    );
    assert_eq!(
        user.ok("read", json!({ "file_path": "many", "offset": 2499, "limit": u64::MAX })).await,
        "2499\t2499\n2500\t2500\n"
    );
    user.fails("read", json!({ "file_path": "many", "offset": u64::MAX }), "only 2500 lines").await;
    let wide = user.read("wide").await;
    assert!(wide.starts_with(&format!("1\t{}… [the line goes on]\n2\t", "é".repeat(2000))));
    assert!(wide.len() < 52_000 && wide.ends_with("start at line 13.]"));
    assert_eq!(user.read("empty").await, "[The file is empty.]");
    user.fails("read", json!({ "file_path": "." }), "is a folder").await;
    user.fails("read", json!({ "file_path": "gone" }), "There is no file gone").await;
    user.fails("read", json!({ "file_path": "a\0b" }), "no NUL").await;
    Ok(())
}

#[tokio::test]
async fn devices_pipes_and_huge_files_get_an_answer() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let huge = |name, start: String| {
        let mut file = std::fs::File::create(folder.path().join(name))?;
        file.write_all(start.as_bytes()).and_then(|()| file.set_len(10_000_000_000))
    };
    huge("zeros", String::new())?;
    huge("log", "a line of a log\n".repeat(200_000))?;
    huge("one-line", "x".repeat(2 << 20))?;
    let user = User::of(unconfined(folder.path()).plugin(dsh_tools::coding_tools)).await?;
    user.bash("mkfifo pipe").await;

    assert_has(&user.read("zeros").await, "zeros is a binary file of 10000000000 bytes");
    let far = user.ok("read", json!({ "file_path": "log", "offset": 150_000, "limit": 1 })).await;
    assert_eq!(
        far,
        "150000\ta line of a log\n[The file has 10000000000 bytes. To read on, start at line 150001.]"
    );
    assert_has(&user.read("one-line").await, "x… [the line goes on]");
    user.fails(
        "edit",
        json!({ "file_path": "log", "old_string": "a", "new_string": "b" }),
        "more than 16 MiB",
    )
    .await;
    for path in ["pipe", "/dev/zero"] {
        user.fails("read", json!({ "file_path": path }), "a device, a pipe or a socket").await;
        user.fails(
            "write",
            json!({ "file_path": path, "content": "" }),
            "a device, a pipe or a socket",
        )
        .await;
    }
    assert_has(&user.ok("grep", json!({ "pattern": "nowhere" })).await, "Found 0 lines");
    Ok(())
}

#[tokio::test]
async fn searches_show_the_first_and_keep_the_rest() -> Result<()> {
    let files = (0..130).fold(MemoryFs::new(), |files, number| {
        files.file(format!("src/{number:03}.rs"), "fn a() {}\nfn b() {}\n")
    });
    let user =
        User::with_files(&files.file("README.md", "fn\n").file("/elsewhere/x.rs", "")).await?;
    let found = user.call("glob", json!({ "pattern": "*.rs" })).await.result;
    assert!(found.text().starts_with("Found 130 files.\nsrc/129.rs\n"));
    assert_has(&found.text(), "src/030.rs\n\n[330 bytes left out]");
    let rest = user
        .ok("read_output", json!({ "call": found.tool_call_id, "offset": 17 + 100 * 11 }))
        .await;
    assert!(rest.starts_with("src/029.rs\n"), "{rest}");

    let lines = user.ok("grep", json!({ "pattern": r"fn \w", "include": "00[01].rs" })).await;
    assert_eq!(
        lines,
        "Found 4 lines.\nsrc/000.rs\n  1: fn a() {}\n  2: fn b() {}\nsrc/001.rs\n  1: fn a() {}\n  2: fn b() {}\n"
    );
    assert_has(
        &user.ok("grep", json!({ "pattern": "fn", "path": "src" })).await,
        "src/124.rs\n  1: fn a() {}\n  2: fn b() {}\n\n[",
    );
    for pattern in ["/elsewhere/*.rs", "../elsewhere/**/x.rs"] {
        assert_eq!(
            user.ok("glob", json!({ "pattern": pattern })).await,
            "Found 1 file.\n/elsewhere/x.rs\n"
        );
    }
    user.fails("grep", json!({ "pattern": "fn(" }), "the pattern is not valid").await;
    user.fails(
        "glob",
        json!({ "pattern": "{a,".repeat(300) + &"}".repeat(300) }),
        "the glob is not valid",
    )
    .await;
    Ok(())
}

#[tokio::test]
async fn a_search_finds_what_is_named_and_refuses_what_it_would_misread() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (name, text) in [
        (".git/HEAD", "ref: refs/heads/main"),
        (".gitignore", "dist"),
        ("app/dist/out.js", "needle"),
        ("app/data.bin", "\0\nneedle\n"),
    ] {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).and(std::fs::write(path, text))?;
    }
    // As a sandbox makes it.
    std::fs::create_dir(folder.path().join("app/.git"))?;
    let user =
        User::of(unconfined(&folder.path().join("app")).plugin(dsh_tools::coding_tools)).await?;
    assert_eq!(user.ok("grep", json!({ "pattern": "needle" })).await, "Found 0 lines.\n");
    assert_has(
        &user.ok("grep", json!({ "pattern": "needle", "path": "data.bin" })).await,
        "2: needle",
    );
    assert_eq!(
        user.ok("glob", json!({ "pattern": "dist/*.js" })).await,
        "Found 1 file.\ndist/out.js\n"
    );
    for include in ["!*.py", "*.rs, *.py"] {
        user.fails("grep", json!({ "pattern": "x", "include": include }), "Give one glob").await;
    }
    Ok(())
}

#[tokio::test]
async fn one_bad_byte_does_not_change_the_encoding() -> Result<()> {
    let files = MemoryFs::new().file("f", ["café — ".as_bytes(), b"\xff"].concat());
    let user = User::with_files(&files).await?;
    assert_has(&user.read("f").await, "café — \u{fffd}");
    let edit = json!({ "file_path": "f", "old_string": "café", "new_string": "thé" });
    user.fails("edit", edit, "bytes that an edit would change").await;
    user.fails("write", json!({ "file_path": "new/", "content": "" }), "names a folder").await;
    Ok(())
}
