use cordis::FiberState;

use super::*;

const PAIR: &str = "- { id: user, name: user }\n- { id: db, name: db, config: { number: 1 } }\n";

#[tokio::test]
async fn only_a_changed_row_and_its_dependents_restart_the_old_before_the_new() {
    let app = App::new();
    let with =
        |number| format!("{PAIR}- {{ id: made, name: made, config: {{ number: {number} }} }}");
    assert_eq!(sorted(app.load(&with(1)).await), ["+db 1", "+made 1", "+user 1"]);
    assert_eq!(app.load(&format!("# The same.\n{}", with(1))).await, NOTHING);
    assert_eq!(app.load(&with(2)).await, ["-made 1", "+made 2"]);
    let db = app.loader.fiber("db");
    assert_eq!(
        app.load(&with(2).replace("number: 1", "number: 3")).await,
        ["-user 1", "-db 1", "+db 3", "+user 3"]
    );
    assert_eq!(app.loader.fiber("db"), db);
}

#[tokio::test]
async fn a_failure_restores_the_earlier_rows_and_names_its_own() {
    let app = App::new();
    app.load(PAIR).await;
    let rows = app.loader.rows();
    let error = app.try_load("- { id: user, name: user, config: { number: 6 } }\n- { id: other, name: db, config: { number: 7 } }").await;
    assert_eq!(error.unwrap_err().to_string(), "app:1: row `user` (user) did not start: unlucky");
    assert_eq!(app.log.take(), ["-user 1", "-db 1", "+other 7", "-other 7", "+db 1", "+user 1"]);
    assert!(app.try_load(&format!("{PAIR}- name: dbb")).await.is_err());
    assert_eq!((app.log.take().len(), app.loader.rows()), (0, rows));
}

#[tokio::test]
async fn a_rollback_that_fails_says_so_and_the_next_update_mends_it() {
    let app = App::new();
    app.load(PAIR).await;
    let root = app.root.clone();
    app.root.on(move |event: &cordis::Lifecycle| {
        if let cordis::Lifecycle::Changed { to: FiberState::Failed, .. } = event {
            root.provide(Arc::new(Db(0))).ok();
        }
    });
    let error = app.try_load("- { name: made, config: { number: 13 } }").await.unwrap_err();
    assert!(error.to_string().contains("could not be restored:\napp:2: row `db` (db)"), "{error}");
    assert!(app.loader.settled().await.is_err());
    app.load("- { id: user, name: user }").await;
    assert!(app.loader.settled().await.is_ok());
}

#[tokio::test]
async fn two_rows_can_trade_a_name() {
    let app = App::new();
    let rows = |a, b| {
        format!(
            "- {{ id: a, name: claim, config: {{ number: {a} }} }}\n- {{ id: b, name: claim, config: {{ number: {b} }} }}"
        )
    };
    app.load(&rows(1, 2)).await;
    assert_eq!(sorted(app.load(&rows(2, 1)).await), ["+a 2", "+b 1", "-a 1", "-b 2"]);
}

#[tokio::test]
async fn a_group_keeps_running_while_its_rows_change_or_it_is_disabled() {
    let app = App::new();
    let group = |disabled, rows| {
        format!("- {{ id: all, group: true, disabled: {disabled}, config: [{rows}] }}")
    };
    app.load(&group("false", "{ id: a, name: made }")).await;
    let fiber = app.loader.fiber("all").unwrap();
    assert_eq!(
        app.load(&group("!!js '0'", "{ id: b, name: db }, { id: a, name: made }")).await,
        ["+b 0"]
    );
    assert_eq!(
        sorted(app.load(&group("!!js '1'", "{ id: a, name: made }")).await),
        ["-a 0", "-b 0"]
    );
    assert_eq!((fiber.state(), app.loader.fiber("a")), (FiberState::Active, None));
}

#[tokio::test]
async fn rows_are_isolated_and_intercepted() {
    let app = App::new();
    let text = "
- { id: outer, name: db, config: { number: 1 } }
- { id: labelled, name: db, isolate: { db: x }, config: { number: 2 } }
- { id: a, name: user }
- { id: b, name: user, isolate: { db: x } }
- { id: c, name: user, isolate: { db: true } }
- group: true
  intercept: { cache: { retries: 5, seconds: 20 } }
  config: [{ id: d, name: cached, intercept: { cache: { seconds: 30 } } }]";
    assert_eq!(sorted(app.load(text).await), ["+a 1", "+b 2", "+d 35", "+labelled 2", "+outer 1"]);
    let [(row, why)] = &app.loader.pending()[..] else { panic!("one row is to wait") };
    assert_eq!((row.id(), row.place().line), ("c", 6));
    assert!(why.to_string().contains("it needs `db`"), "{why}");
    assert_eq!(app.load(&text.replace("db: true", "db: x")).await, ["+c 2"]);
}

#[tokio::test]
async fn an_expression_is_evaluated_before_each_load() {
    let app = App::new();
    let text = "- { id: db, name: db, config: { number: 1 } }\n- { name: made, inject: [db], config: { number: !!js db } }";
    assert_eq!(app.load(text).await, ["+db 1", "+made 1"]);
    assert_eq!(app.load(&text.replace("1", "2")).await, ["-made 1", "-db 1", "+db 2", "+made 2"]);
    let error = app.try_load(&text.replace("inject: [db],", "")).await.unwrap_err().to_string();
    assert!(error.starts_with("app:2: row `made#1` (made) did not start: `db` failed"), "{error}");

    let misspelt = app.try_load(r#"- { name: made, config: !!js '{"numbr": 1}' }"#).await;
    assert!(misspelt.unwrap_err().to_string().contains("no config field `numbr`"));
    app.load("- { name: 'cordis:include', disabled: !!js 1, config: { path: missing.yml } }").await;

    let plain = Catalogue::new().plugin("a", |_: Context| async { Ok(()) });
    let error = Loader::new(&app.root, plain)
        .unwrap()
        .load(Source::text("app", "- { name: a, disabled: !!js x }"))
        .await;
    assert!(error.unwrap_err().to_string().contains("needs an evaluator"));
}

#[tokio::test]
async fn updates_run_in_order_whether_or_not_they_are_awaited() {
    let app = App::new();
    drop(
        app.loader.load(
            Source::empty()
                .bundle("base")
                .patch("last", "- insert: [{ id: z, name: made, inject: [loaded] }]"),
        ),
    );
    for number in [13, 2] {
        drop(app.loader.edit(move |it| {
            it.patch("code", format!("- {{ id: db, config: {{ number: {number} }} }}"))
        }));
    }
    app.loader.settled().await.unwrap();
    let log = app.log.take();
    assert_eq!((&*log[0], log.last().unwrap().as_str()), ("+db 0", "+db 2"));
    assert!(log.contains(&"+z 0".into()));

    let update = app.loader.edit(|it| it.patch("code", "- { id: db, config: { number: 3 } }"));
    app.loader.dispose().await.unwrap();
    assert!(update.await.unwrap_err().to_string().contains("disposed"));
    assert_eq!(app.root.fiber().inspect().fibers.len(), 1);
}

#[tokio::test]
async fn a_row_that_ends_itself_stays_ended_until_it_changes() {
    let app = App::new();
    app.load("- { id: q, name: quitter }").await;
    let first = app.loader.fiber("q");
    app.load("- { id: q, name: quitter }\n- name: db").await;
    assert_eq!(app.loader.fiber("q"), first);
    app.load("- { id: q, name: quitter, config: {} }").await;
    assert_ne!(app.loader.fiber("q"), first);
}

#[tokio::test]
async fn code_creates_updates_moves_and_removes_rows() -> Result<()> {
    let app = App::new();
    app.load("[{ id: db, name: db }, { id: apart, group: true, isolate: { db: true } }]").await;
    let edit =
        async |change: fn(Source) -> Source| app.loader.edit(change).await.map(|()| app.log.take());
    assert_eq!(edit(|it| it.create_row("a", None, json!({ "name": "user" }))).await?, ["+a 0"]);
    assert_eq!(
        edit(|it| it.update_row("a", json!({ "config": { "number": 2 } }))).await?,
        ["-a 0", "+a 2"]
    );
    assert_eq!(edit(|it| it.update_row("a", json!({ "disabled": false }))).await?, NOTHING);
    assert_eq!(edit(|it| it.move_row("a", Some("apart"))).await?, ["-a 2"]);
    assert_eq!(edit(|it| it.move_row("db", Some("apart"))).await?, ["-db 0", "+db 0", "+a 2"]);

    type Change = fn(Source) -> Source;
    let refusals: [(Change, _); 6] = [
        (|it| it.remove_row("bd"), "code: there is no row `bd`; the nearest is `db`"),
        (|it| it.move_row("apart", Some("apart")), "there is no row `apart`"),
        (|it| it.move_row("a", Some("db")), "`db` is not a group"),
        (|it| it.create_row("a", None, json!({ "name": "db" })), "the id `a` is taken"),
        (|it| it.update_row("a", json!(3)), "must be a map"),
        (|it| it.update_row("a", json!({ "config": { "number": 13 } })), "unlucky"),
    ];
    for (change, saying) in refusals {
        let error = edit(change).await.unwrap_err().to_string();
        assert!(error.contains(saying), "{error}");
    }
    assert_eq!(app.log.take(), ["-a 2", "+a 2"]);
    assert_eq!(edit(|it| it.remove_row("a")).await?, ["-a 2"]);
    assert_eq!(edit(|it| it.remove_row("apart")).await?, ["-db 0"]);
    assert!(app.loader.rows().is_empty());

    let passing = |it: Source, _| {
        it.create_row("b", None, json!({ "name": "db" })).update_row("b", json!({})).remove_row("b")
    };
    assert_eq!(
        format!("{:?}", (0..100).fold(Source::empty(), passing)),
        format!("{:?}", Source::empty())
    );
    Ok(())
}
