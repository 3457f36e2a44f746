use cordis::loader::dump;

use super::*;

fn composed(source: Source) -> Result<String, String> {
    let catalogue = catalogue(&Log::default());
    let rows = catalogue.compose(&source).map_err(|error| error.to_string())?;
    catalogue.check(&rows).map(|()| dump(&rows)).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_refused(source: Source, saying: &str) {
    let error = composed(source).unwrap_err();
    assert!(error.contains(saying), "{error:?} has no {saying:?}");
}

#[test]
fn a_mistake_is_shown_with_its_line_and_the_nearest_name() {
    for (text, saying) in [
        ("", "app: this is empty; for no rows, write `[]`"),
        ("name: db", "app:1: this must be a list of rows"),
        ("- name: db\n- name: [", "app:2: this is not YAML"),
        ("- db", "app:1: a row must be a map"),
        ("- id: a", "needs the `name`"),
        (
            "- name: db\n\n- name: User",
            "app:3: row `User#1` (User): there is no plugin `User`; the nearest is `user`",
        ),
        ("- name: db\n  confg: {}", "app:2: there is no field `confg`; the nearest is `config`"),
        (
            "- name: db\n  config:\n    numbre: 1",
            "app:3: row `db#1` (db): there is no config field `numbre`; the nearest is `number`",
        ),
        (
            "- name: db\n  config:\n    inner:\n    - retrys: !!js 1",
            "app:4: row `db#1` (db): there is no config field `retrys`",
        ),
        (
            "- name: db\n  config:\n    inner:\n    - {}\n    - retries: no",
            "app:5: row `db#1` (db): invalid config at `inner[1].retries`",
        ),
        ("- { name: cached, config: { a: 1 } }", "no config field `a`, nor any other"),
        ("- { name: db, inject: [bd] }", "no service `bd`; the nearest is `db`"),
        ("- { name: db, intercept: { db: {} } }", "`db` has no settings"),
        ("- { name: db, intercept: { cache: { retries: x } } }", "retries: invalid type"),
        ("- { name: db, isolate: [db] }", "`isolate` must be a map"),
        ("- { name: db, isolate: { db: !!js x } }", "works only in `config` and `disabled`"),
        ("- { name: db, disabled: yes }", "must be `true`, `false` or"),
        ("- { name: db, disabled: !js x }", "the tag `!js` can't be used"),
        ("- name: db\n  name: user", "app:2: `name` is given twice"),
        (
            "- { name: db, id: a }\n- group: true\n  config: [{ name: db, id: a }]",
            "app:3: the id `a` is taken by the row at app:1",
        ),
        ("- name: db\n---\n- name: db", "a second document"),
    ] {
        assert_refused(Source::text("app", text), saying);
    }
    for (patch, saying) in [
        ("- { id: bd, disabled: true }", "fix:1: there is no row `bd`; the nearest is `db`"),
        ("- { name: user }", "put new rows under `- insert:`"),
        ("- { id: db, name: user }", "can't rename"),
        ("- { id: db, insert: [] }", "`db` is not a group"),
        ("\n- { id: db, config: { x: 1 } }", "fix:2: row `db` (db)"),
    ] {
        assert_refused(Source::empty().bundle("base").patch("fix", patch), saying);
    }
    assert_refused(Source::empty().bundle("bass"), "no bundle `bass`; the nearest is `base`");
}

#[test]
fn bombs_are_refused() {
    let levels = (1..30).map(|at| format!("- &a{at} [*a{0}, *a{0}, *a{0}]\n", at - 1));
    assert_refused(
        Source::text("app", format!("- &a0 x\n{}", String::from_iter(levels))),
        "more than 128 MiB",
    );
    let deeper = (1..200).map(|at| format!("- &a{at} [*a{}]\n", at - 1));
    assert_refused(
        Source::text("app", format!("- &a0 x\n{}", String::from_iter(deeper))),
        "over 64 deep",
    );
    assert_refused(Source::text("app", "- ".repeat(100_000)), "over 64 deep");
    assert_refused(Source::text("app", "&a [*a]"), "inside what it names");
    let nest = (1..200)
        .map(|at| format!("- {{ id: g{}, insert: [{{ id: g{at}, group: true }}] }}\n", at - 1));
    assert_refused(
        Source::text("app", "- { id: g0, group: true }").patch("p", String::from_iter(nest)),
        "over 64 groups",
    );
}

#[test]
fn patches_apply_in_order_and_replace_whole_fields() {
    let first = "- insert: [{ id: all, group: true }]\n- { id: db, config: { number: 1, inner: [] }, inject: [cache] }";
    let second = "- id: all\n  insert: [{ name: user }, { name: user }]\n- { id: 'all/user#2', disabled: !!js 1 }\n- { id: db, name: db, config: { number: 2 } }";
    let source = Source::empty()
        .bundle("base")
        .patch("first", first)
        .patch("none", "# Nothing.\n")
        .patch("second", second);
    assert_eq!(
        composed(source).unwrap(),
        "- id: db  # bundle base:1\n  name: db\n  # first:2\n  inject:\n    - cache\n  # second:4\n  config:\n    number: 2\n\
         - id: all  # first:1\n  name: cordis:group\n  config:\n    - id: all/user#1  # second:2\n      name: user\n    \
         - id: all/user#2  # second:2\n      name: user\n      disabled: !!js \"1\"\n"
    );
    let replaced = Source::text(
        "app",
        "- { id: all, group: true, config: [{ id: old, name: db }] }",
    )
    .patch("a", "- { id: all, config: [{ id: new, name: db }] }\n- { id: new, disabled: true }");
    assert!(composed(replaced.clone()).is_ok());
    assert_refused(replaced.patch("b", "- { id: old, disabled: true }"), "no row `old`");
}

#[test]
fn every_way_to_write_a_row_gives_the_same() {
    let rows = |text: &str| Catalogue::new().compose(&Source::text("app", text)).unwrap();
    let clean =
        rows("- name: db\n  config:\n    a: !!js x\n    b: 16\n    c: |\n      one\n      two\n");
    for text in [
        "\u{feff}---\r\n\r\n- name: db # It.\r\n  disabled:\r\n  config:\r\n    b: 0x10\r\n    a: !!js 'x'\r\n    c: |\r\n      one\r\n      two\r\n",
        r#"[{"name": "db", "disabled": false, "config": {"a": {"__jsExpr": "x"}, "b": 16, "c": "one\ntwo\n"}}]"#,
        "- { name: db, config: { <<: { a: !!js x, b: 1 }, b: 16, c: \"one\\ntwo\\n\" } }",
    ] {
        assert_eq!(rows(text), clean, "{text}");
    }
    let odd = json!({ "": ["", "true", "1.5", 1.5, -1, "a: b", "x:", "#", "\u{1b}\u{85}\u{feff}é", null, [[]], {}], "nan": "inf" });
    let given = rows(&json!([{ "name": "db", "config": odd }]).to_string());
    assert_eq!((given[0].config(), &rows(&dump(&given))), (odd, &given));
}
