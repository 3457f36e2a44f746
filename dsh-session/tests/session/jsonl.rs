//! Session files as crashes, editors and other programs leave them.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use dsh_session::event::*;
use dsh_session::store::{Filter, StoreError};
use dsh_session::*;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::format::GOLDEN;
use crate::support::*;

struct Disk {
    world: World,
    /// That of the session `s`.
    file: PathBuf,
    folder: tempfile::TempDir,
}

impl Disk {
    async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let world = World::on(jsonl_store(folder.path())).await;
        Self { world, file: folder.path().join("s.jsonl"), folder }
    }

    async fn load(&self, bytes: impl AsRef<[u8]>) -> Result<Vec<Record>, StoreError> {
        fs::write(&self.file, bytes).unwrap();
        self.world.read("s").await.map(|log| records(&log))
    }

    /// Appends one record, and checks that the file then has `kept` and that one.
    async fn assert_goes_on_from(&self, kept: &[Record]) {
        let session = self.world.open("s").await.unwrap();
        let new = Record::clone(&session.append(note("new")).unwrap());
        session.close().await.unwrap();
        assert_eq!(records(&self.world.read("s").await.unwrap()), [kept, &[new]].concat());
    }

    /// The end of the file and a cursor into it must say what a whole read does.
    async fn assert_readers_agree(&self) {
        let (World { root, sessions }, s) = (&self.world, &id("s"));
        let (log, info) =
            (sessions.read(root, s).await.unwrap(), sessions.info(root, s).await.unwrap());
        assert_eq!((info.len, info.state), (log.len(), log.state()));
        let rest = sessions.read_from(root, s, log.len() / 2, usize::MAX).await.unwrap();
        assert!(rest.iter().eq(log.records_from(log.len() / 2)));
    }

    async fn listed(&self) -> Vec<String> {
        let headers = self.world.sessions.list(&self.world.root, Filter::all()).await.unwrap();
        let mut ids: Vec<_> =
            headers.sessions.iter().map(|info| info.header.id.to_string()).collect();
        ids.sort();
        ids
    }
}

fn lines() -> Vec<&'static str> {
    GOLDEN.lines().collect()
}

#[tokio::test]
async fn a_file_cut_at_any_byte_keeps_every_whole_record() {
    let (disk, text) = (Disk::new().await, lines().join("\n") + "\n");
    let all = disk.load(&text).await.unwrap();
    for cut in 0..text.len() {
        // A line that lacks only its break is whole.
        let whole = text.bytes().take(cut + 1).filter(|byte| *byte == b'\n').count();
        match (disk.load(&text.as_bytes()[..cut]).await, whole) {
            (Err(StoreError::NotFound(_)), 0) => {}
            (Ok(kept), 1..) => {
                assert_eq!(kept, all[..whole - 1], "cut at {cut}");
                if cut % 7 == 0 || text.as_bytes()[cut] == b'\n' {
                    disk.assert_readers_agree().await;
                }
            }
            (other, _) => panic!("cut at {cut}: {other:?}"),
        }
    }
}

#[tokio::test]
async fn a_torn_tail_stays_until_the_next_write_replaces_it() {
    let disk = Disk::new().await;
    let all = disk.load(GOLDEN).await.unwrap();
    for tail in ["{", "{\"seq\":34,\"time\":1,\"type\":\"user/mess", "\0\0\0\0"] {
        let text = format!("{GOLDEN}{tail}");
        assert_eq!(disk.load(&text).await.unwrap(), all);
        assert_eq!(disk.listed().await, ["s"]);
        disk.world.open("s").await.unwrap().close().await.unwrap();
        assert_eq!(fs::read_to_string(&disk.file).unwrap(), text);
        disk.assert_goes_on_from(&all).await;
    }
}

#[tokio::test]
async fn opening_reports_a_torn_record_with_its_place() {
    let (disk, reports) = (Disk::new().await, Arc::new(std::sync::Mutex::new(Vec::new())));
    let (sink, runtime) = (reports.clone(), disk.world.root.runtime().clone());
    let root = cordis::Root::builder(runtime)
        .on_report(move |it| sink.lock().unwrap().push(it.error.to_string()));
    let root = root.build();
    root.plugin(sessions);
    root.plugin(jsonl_store(disk.folder.path())).ready().await.unwrap();
    for tail in ["", "{\"seq\""] {
        fs::write(&disk.file, format!("{GOLDEN}{tail}")).unwrap();
        let session = root.get::<Sessions>().unwrap().open(&root, &id("s")).await.unwrap();
        assert_eq!(
            session.read(|log| log.torn().map(|torn| torn.bytes)).unwrap_or(0),
            tail.len() as u64
        );
    }
    let place = format!("{}:{}", disk.file.display(), lines().len() + 1);
    let expected = format!("{place}: the last record is torn, so its 6 bytes are left out");
    assert_eq!(*reports.lock().unwrap(), [expected]);
}

#[tokio::test]
async fn listing_reads_only_the_two_ends_of_a_file() {
    let disk = Disk::new().await;
    let mut lines = lines();
    lines[3] = "garbage";
    assert!(disk.load(lines.join("\n")).await.is_err());
    assert_eq!(disk.listed().await, ["s"]);
}

/// The session `s` of the golden file, and its fork `f` with six of its events.
async fn with_a_fork() -> Disk {
    let disk = Disk::new().await;
    disk.load(GOLDEN).await.unwrap();
    let mut header = SessionHeader::new(id("f"));
    header.owner = Some("ada".into());
    disk.world.sessions.fork(&disk.world.root, &id("s"), Some(5), header).await.unwrap();
    disk
}

#[tokio::test]
async fn a_source_that_was_moved_out_of_the_store_is_never_cut() {
    let disk = with_a_fork().await;
    let (World { root, sessions }, kept) = (&disk.world, disk.folder.path().join("kept.txt"));
    fs::rename(&disk.file, &kept).unwrap();
    assert_eq!(sessions.erase(root, &"bob".into()).await.unwrap(), 0);
    assert_eq!(fs::read_to_string(kept).unwrap(), GOLDEN);
    let link = fs::read_to_string(disk.folder.path().join("forks/f/6.jsonl")).unwrap();
    assert_eq!((link.lines().count(), disk.world.read("f").await.unwrap().len()), (7, 6));
}

#[tokio::test]
async fn deletion_trims_links_that_a_backup_made_copies_and_finishes_after_a_crash() {
    for crashed in [false, true] {
        let disk = with_a_fork().await;
        let link = disk.folder.path().join("forks/f/6.jsonl");
        fs::remove_file(&link).and_then(|()| fs::write(&link, GOLDEN)).unwrap();
        if crashed {
            fs::remove_file(&disk.file).unwrap();
        }
        let deleted = disk.world.sessions.delete(&disk.world.root, &id("s")).await;
        assert_eq!(
            (deleted.is_err(), fs::read_to_string(link).unwrap().lines().count()),
            (crashed, 7)
        );
    }
}

#[tokio::test]
async fn a_fork_without_its_links_says_what_is_missing() {
    let disk = with_a_fork().await;
    fs::remove_dir_all(disk.folder.path().join("forks")).unwrap();
    let error = disk.world.open("f").await.unwrap_err().to_string();
    assert!(error.contains("f.jsonl:1: the events that it shares with `s` are missing"), "{error}");
}

#[tokio::test]
async fn erasure_takes_copies_and_what_a_crash_left_and_fails_at_a_file_that_it_cannot_read() {
    let disk = with_a_fork().await;
    let (World { root, sessions }, path) = (&disk.world, |name| disk.folder.path().join(name));
    fs::write(path("f.jsonl"), "").unwrap();
    fs::write(path("copy.jsonl"), GOLDEN).unwrap();
    fs::write(path("half.draft"), &GOLDEN[..500]).unwrap();
    fs::write(path("newer.jsonl"), "{\"format\":\"dsh-session\",\"version\":2}\n").unwrap();
    assert!(matches!(
        sessions.erase(root, &"ada".into()).await,
        Err(StoreError::NewerFormat { .. })
    ));
    let left = String::from_utf8(testing::bytes_in(disk.folder.path()).unwrap()).unwrap();
    assert!(!left.contains("ada"), "{left}");
}

#[tokio::test]
async fn a_creation_that_was_cut_short_can_be_made_again() {
    let disk = Disk::new().await;
    fs::write(&disk.file, &GOLDEN[..30]).unwrap();
    assert_eq!(disk.listed().await, [""; 0]);
    disk.world.create("s").await.unwrap().close().await.unwrap();
    disk.assert_goes_on_from(&[]).await;
}

#[tokio::test]
async fn damage_in_the_middle_is_located_and_left_as_it_is() {
    let disk = Disk::new().await;
    let broken_rule = r#"{"seq":2,"time":0,"type":"step/end","data":{"turn":1,"step":1}}"#;
    let bad_data = r#"{"seq":2,"time":0,"type":"turn/start","data":{}}"#;
    for damage in ["garbage", &lines()[3][..40], lines()[2], lines()[4], broken_rule, bad_data] {
        let mut lines = lines();
        lines[3] = damage;
        let text = lines.join("\n");
        let errors = [disk.load(&text).await.unwrap_err(), disk.world.open("s").await.unwrap_err()];
        if damage == "garbage" {
            let cursor = disk.world.sessions.read_from(&disk.world.root, &id("s"), 9, 1).await;
            assert_eq!(cursor.unwrap_err().to_string(), errors[0].to_string());
        }
        for error in errors {
            let StoreError::Damaged { place, .. } = error else { panic!("{error}") };
            assert_eq!(place, format!("{}:4", disk.file.display()));
        }
        assert_eq!(fs::read_to_string(&disk.file).unwrap(), text);
    }
}

#[tokio::test]
async fn records_that_share_a_last_line_are_not_taken_for_a_torn_write() {
    let disk = Disk::new().await;
    for (between, why) in [("\r", "its lines end in CR alone"), (" ", "trailing characters")] {
        let text = lines().join(between);
        let error = disk.load(&text).await.unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
        assert!(matches!(disk.world.create("s").await, Err(StoreError::Damaged { .. })));
        assert_eq!(fs::read_to_string(&disk.file).unwrap(), text);
    }
}

#[tokio::test]
async fn a_newer_format_is_refused_as_such() {
    let disk = Disk::new().await;
    let error = disk.load("{\"format\":\"dsh-session\",\"version\":2}\n").await.unwrap_err();
    let why = "has format version 2, which is newer than this program; upgrade it";
    assert_eq!(error.to_string(), format!("{} {why}", disk.file.display()));
}

#[tokio::test]
async fn someone_elses_file_is_neither_listed_nor_overwritten() {
    let disk = Disk::new().await;
    disk.world.create("good").await.unwrap();
    for text in ["my notes", "my notes\n", "{\"a\":1}"] {
        assert!(matches!(disk.load(text).await, Err(StoreError::Damaged { .. })));
        assert!(matches!(disk.world.create("s").await, Err(StoreError::Damaged { .. })));
        assert_eq!(disk.listed().await, ["good"]);
        assert_eq!(fs::read_to_string(&disk.file).unwrap(), text);
    }
}

#[tokio::test]
async fn a_copied_file_never_passes_for_the_session_of_its_new_name() {
    let disk = Disk::new().await;
    fs::write(disk.folder.path().join("copy.jsonl"), GOLDEN).unwrap();
    let header = disk.world.sessions.info(&disk.world.root, &id("copy")).await;
    assert!(matches!(header, Err(StoreError::Damaged { .. })), "{header:?}");
    assert!(matches!(disk.world.open("copy").await, Err(StoreError::Damaged { .. })));
    assert_eq!(disk.listed().await, [""; 0]);
}

#[tokio::test]
async fn what_editors_do_to_a_file_is_harmless() {
    let disk = Disk::new().await;
    let all = disk.load(GOLDEN).await.unwrap();
    let edits = [
        format!("\u{feff}{GOLDEN}"),
        lines().join("\r\n") + "\r\n",
        format!("\n{}\n\n  ", lines().join("\n \n")),
        lines().join("\n"),
    ];
    for text in edits {
        assert_eq!(disk.load(&text).await.unwrap(), all);
        disk.assert_readers_agree().await;
        disk.assert_goes_on_from(&all).await;
        assert!(fs::read_to_string(&disk.file).unwrap().starts_with(&text));
    }
}

#[tokio::test]
async fn ids_that_differ_in_case_get_files_that_differ_in_more() {
    let disk = Disk::new().await;
    let longest = "Z".repeat(120);
    for name in ["Chat", &longest, "a:b", "chat"] {
        disk.world.create(name).await.unwrap();
    }
    assert_eq!(disk.listed().await, ["Chat", &longest, "a:b", "chat"]);
    for name in ["^chat.jsonl", "a^-b.jsonl", "chat.jsonl"] {
        assert!(disk.folder.path().join(name).is_file(), "{name}");
    }
}

#[cfg(unix)]
#[tokio::test]
async fn files_and_new_folders_are_private() {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::tempdir().unwrap();
    World::on(jsonl_store(folder.path().join("a/b"))).await.create("s").await.unwrap();
    let mode = |path| fs::metadata(folder.path().join(path)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["a", "a/b", "a/b/s.jsonl"].map(mode), [0o700, 0o700, 0o600]);
}

/// Offers `value` in each place that holds free JSON, checks that the session still loads, and
/// returns which places took it.
async fn places_that_take(value: Value) -> Vec<bool> {
    let disk = Disk::new().await;
    let mut tools = header();
    let (name, description) = Default::default();
    tools.tools.push(ToolSchema { name, description, parameters: value.clone() }.into());
    let opaque = Block::Opaque(Opaque { format: "x".into(), data: value.clone() });
    let values = Arc::new([("x".to_owned(), value.clone())].into());
    let outcome = ToolOutcome { meta: value.clone(), ..outcome("a") };
    let session = disk.world.create("s").await.unwrap();
    // A custom event stays text when it is loaded, so the log may take any that can be made.
    append(&session, in_step().into_iter().chain(LogEvent::custom(&Note(value.clone()))));
    let takes = |event| session.append(event).is_ok();
    let mut taken = vec![
        takes(header_event(tools)),
        takes(LogEvent::InboxAdded(InboxAdded { values, ..queued("a") })),
        takes(LogEvent::SideRequest(side(0..0, vec![assistant(vec![opaque.clone()])]))),
        takes(reply(assistant(vec![opaque]))),
    ];
    append(&session, [reply(calling(&["a"]))]);
    taken.push(takes(LogEvent::ToolOutcome(outcome.clone().into())));
    taken.push(takes(LogEvent::ToolResult(outcome.into())));
    session.close().await.unwrap();
    assert_eq!(records(&disk.world.read("s").await.unwrap()), records(&session.log()));

    let mut header = SessionHeader::new(id("p"));
    header.params = value;
    taken.push(disk.world.sessions.create(&disk.world.root, header).await.is_ok());
    assert_eq!(disk.world.read("p").await.is_ok(), taken[6]);
    taken
}

#[tokio::test]
async fn nesting_too_deep_to_load_is_refused_when_it_is_appended() {
    let nested = |levels| (0..levels).fold(json!(1), |inner, _| json!([inner]));
    assert_eq!(places_that_take(nested(100)).await, [true; 7]);
    assert_eq!(places_that_take(nested(101)).await, [false; 7]);
    assert_eq!(places_that_take(nested(200)).await, [false; 7]);
}

#[tokio::test]
async fn a_key_that_the_json_reader_reserves_is_refused_when_it_is_appended() {
    let value = json!([{ "$serde_json::private::RawValue": 1 }]);
    assert!(serde_json::from_str::<Value>(&value.to_string()).is_err());
    assert_eq!(places_that_take(value).await, [false; 7]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_mutated_file_loads_or_is_refused_but_never_panics_the_reader(
        edits in prop::collection::vec(
            (any::<Index>(), 0..4_usize, prop_oneof!["[0-9]{1,20}", "[\\[\\]{}\",:\n\\\\-]?", ".?"]),
            1..4,
        ),
    ) {
        let mut bytes = GOLDEN.as_bytes().to_vec();
        for (at, removed, inserted) in edits {
            let at = at.index(bytes.len() - removed);
            bytes.splice(at..at + removed, inserted.bytes());
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let errors = runtime.block_on(async {
            let (disk, s) = (Disk::new().await, id("s"));
            let (whole, World { root, sessions }) = (disk.load(bytes).await.err(), &disk.world);
            let cursor = sessions.read_from(root, &s, 30, 99).await.err();
            [whole, cursor, sessions.info(root, &s).await.err(), disk.world.open("s").await.err()]
        });
        // The store would report a panic on its blocking thread as `Other`.
        prop_assert!(!errors.iter().any(|it| matches!(it, Some(StoreError::Other(_)))), "{errors:?}");
    }
}
