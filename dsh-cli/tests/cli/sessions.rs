use crate::support::*;

#[tokio::test]
async fn a_session_is_shown_searched_forked_replayed_moved_and_deleted() {
    let user = User::new().await;
    let sessions = async |args: &[&str]| user.dsh(&[&["sessions"], args].concat()).await;
    let json =
        async |args: &[&str]| serde_json::from_str::<Value>(&sessions(args).await.ok()).unwrap();
    for prompt in ["Green tea", r#"call glob {"pattern":"*"}"#] {
        user.run(&["-s", "one", prompt]).await.ok();
    }
    assert!(sessions(&["list"]).await.ok().starts_with("one\tidle\tstandard\t"));
    let shown = sessions(&["show", "one"]).await.ok();
    assert_has(&shown, "model, step 2\n  ● glob");
    assert!(shown.ends_with("30 tokens in, 6 out\n"), "{shown}");
    let first = json(&["show", "one", "--step", "1"]).await.to_string();
    assert!(
        first.contains("software engineer")
            && first.contains("Green tea")
            && !first.contains("Heard"),
        "{first}"
    );
    sessions(&["show", "one", "--step", "4"]).await.fails(2, "it has 3");
    assert_eq!(sessions(&["search", "GREEN"]).await.ok().lines().count(), 2);

    let (messages, fork) =
        (json(&["messages", "one"]).await, sessions(&["fork", "one"]).await.ok());
    assert_eq!(messages[0]["content"], json!([{ "type": "text", "text": "Green tea" }]));
    assert_eq!(json(&["messages", fork.trim()]).await, messages);
    assert_eq!(user.run(&["-s", fork.trim(), "More"]).await.ok(), "Heard: More\n");

    assert_has(&sessions(&["replay", "one"]).await.ok(), "replays");
    user.write("project/other.yml", "- { id: headless, disabled: true }");
    sessions(&["replay", "one", "--patch", "other.yml"]).await.fails(1, "No one can reply");

    sessions(&["export", "one", "one.jsonl"]).await.ok();
    sessions(&["export", "one", "one.jsonl"]).await.fails(2, "exists already");
    sessions(&["delete", "one"]).await.ok();
    sessions(&["messages", "one"]).await.fails(1, "one");
    let imported = sessions(&["import", "one.jsonl"]).await.ok();
    assert_eq!(json(&["messages", imported.trim()]).await, messages);
    let twin = ["import", "one.jsonl", "--id", "twin", "--preset", "minimal"];
    assert_eq!(sessions(&twin).await.ok(), "twin\n");
    user.run(&["-s", "twin", "Hi"]).await.ok();
    assert_has(&sessions(&["show", "twin", "--step", "4"]).await.ok(), "str_replace_editor");
    sessions(&["delete", "twin"]).await.ok();
    sessions(&["import", "other.yml"]).await.fails(1, "can't be imported");
    assert_eq!(sessions(&["verify"]).await.ok().matches("\tok\t").count(), 2);

    let file = user.at("home/sessions").join(format!("{}.jsonl", imported.trim()));
    std::fs::write(
        &file,
        std::fs::read_to_string(&file).unwrap().replacen("step/start", "step/end", 1),
    )
    .unwrap();
    sessions(&["verify"]).await.fails(1, "1 of 2 did not verify");
}
