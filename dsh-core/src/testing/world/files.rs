use std::io::ErrorKind::{InvalidInput, NotADirectory, NotFound};

use cordis::Result;
use futures_util::future::try_join_all;

use super::{Files, World, kind_of, same};
use crate::world::{Entry, Expect, Kind, Search};

pub(super) async fn what_is_written_is_read_back(it: &Files<'_>) -> Result<()> {
    let (path, bytes) = (it.at("a/b/data"), Vec::from_iter((0..=255).cycle().take(1_000_000)));
    let version = it.fs.write(&path, bytes.clone(), Expect::Nothing).await?;
    let found = it.fs.stat(&path).await?.ok_or("it is missing")?;
    same((found.kind, found.len, Some(found.version)), (Kind::File, 1_000_000, version))?;
    same(it.fs.read(&path, 0..u64::MAX).await? == bytes, true)?;
    for (range, expected) in [
        (255..258, &[255, 0, 1][..]),
        (999_999..2_000_000, &[63]),
        (1 << 40..1 << 41, &[]),
        (5..5, &[]),
    ] {
        same(it.fs.read(&path, range).await?, expected)?;
    }
    same(it.fs.list(&it.at("a")).await?, [Entry { name: "b".into(), kind: Kind::Folder }])?;
    same(it.fs.resolve(vec![it.at("a/./x/../b//data"), "/..".into()]).await?, [path, "/".into()])?;
    it.fs.remove(&it.at("a")).await?;
    it.fs.remove(&it.at("a/b")).await?;
    same(it.names().await?.len(), 0)
}

pub(super) async fn a_write_replaces_only_what_it_expects(it: &Files<'_>) -> Result<()> {
    let write =
        async |name, text: &str, expect| it.fs.write(&it.at(name), text.into(), expect).await;
    let first = write("f", "one", Expect::Nothing).await?.ok_or("a new file was refused")?;
    same(write("f", "new", Expect::Nothing).await?, None)?;
    same(write("f", "two", Expect::Version(first.clone())).await?.is_some(), true)?;
    for name in ["f", "gone", "gone/f"] {
        same(write(name, "old", Expect::Version(first.clone())).await?, None)?;
    }
    same((it.text("f").await?, it.names().await?), ("two".into(), vec!["f".into()]))
}

pub(super) async fn of_many_writes_at_once_one_succeeds(it: &Files<'_>) -> Result<()> {
    let path = it.at("f");
    let writes = (0..6).map(|number| it.fs.write(&path, vec![number; 1000], Expect::Nothing));
    same(try_join_all(writes).await?.into_iter().flatten().count(), 1)?;
    same(it.names().await?, ["f"])
}

pub(super) async fn any_name_is_just_a_name(it: &Files<'_>) -> Result<()> {
    let mut names = ["-rf", " a  b ", "it's \"$(x)\" `y` \\n %s *", "two\nlines\n", "\u{1f980}"];
    names.sort_unstable();
    for name in names {
        let inner = format!("{name}/{name}");
        it.put(&inner, name).await?;
        same(it.fs.resolve(vec![it.at(&inner)]).await?, [it.at(&inner)])?;
        same(it.text(&inner).await?, name)?;
    }
    same(it.names().await?, names)?;
    let found = it.fs.search(Search::new(&it.folder).pattern("rf|a  b|%s|two|\u{1f980}")).await?;
    same(
        Vec::from_iter(found.files.into_iter().map(|file| file.path)),
        names.map(|name| it.at(name).join(name)),
    )
}

pub(super) async fn errors_have_their_kinds(it: &Files<'_>) -> Result<()> {
    it.put("file", "").await?;
    for name in ["gone", "gone/f", "file/f"] {
        same(it.fs.stat(&it.at(name)).await?, None)?;
    }
    same(kind_of(it.fs.read(&it.at("gone"), 0..1).await), Some(NotFound))?;
    same(kind_of(it.fs.read(&it.folder, 0..1).await), Some(InvalidInput))?;
    same(kind_of(it.fs.list(&it.at("gone")).await), Some(NotFound))?;
    same(kind_of(it.fs.list(&it.at("file")).await), Some(NotADirectory))?;
    same(kind_of(it.fs.write(&it.folder, Vec::new(), Expect::Anything).await), Some(InvalidInput))?;
    same(
        kind_of(it.fs.write(&it.at("file/f"), Vec::new(), Expect::Anything).await),
        Some(NotADirectory),
    )?;
    same(kind_of(it.fs.search(Search::new(it.at("gone"))).await), Some(NotFound))?;
    same(kind_of(it.fs.search(Search::new(&it.folder).pattern("(")).await), Some(InvalidInput))?;
    same(kind_of(it.fs.search(Search::new(&it.folder).glob("[")).await), Some(InvalidInput))
}

pub(super) async fn links_are_followed_only_by_resolve(it: &World<'_>) -> Result<()> {
    it.put("real/deep/file", "text").await?;
    it.run("ln -s real/deep near; ln -s \"$PWD/near/file\" far; ln -s new dangling; ln -s loop loop; mkfifo pipe").await?;
    let links = ["near/../x", "far", "dangling", "loop"].map(|name| it.at(name));
    same(
        it.fs.resolve(links.into()).await?,
        ["real/x", "real/deep/file", "new", "loop"].map(|name| it.at(name)),
    )?;
    for name in ["near/file", "far", "pipe"] {
        let path = it.at(name);
        same((name, kind_of(it.fs.read(&path, 0..9).await)), (name, Some(InvalidInput)))?;
        same(
            (name, kind_of(it.fs.write(&path, Vec::new(), Expect::Anything).await)),
            (name, Some(InvalidInput)),
        )?;
    }
    same(kind_of(it.fs.create_folder(&it.at("near/new")).await), Some(InvalidInput))?;
    same(it.fs.stat(&it.at("far")).await?.map(|it| it.kind), Some(Kind::Link))?;
    same(it.fs.stat(&it.at("pipe")).await?.map(|it| it.kind), Some(Kind::Other))?;
    same(it.fs.search(Search::new(&it.folder).pattern("text")).await?.total, 1)?;
    it.fs.remove(&it.at("near")).await?;
    same(it.run("ls real/deep; cat far 2>/dev/null || cat real/deep/file").await?, "file\ntext")
}

pub(super) async fn a_write_keeps_permissions(it: &World<'_>) -> Result<()> {
    it.run("echo old > script; chmod 750 script; : > usual; mkdir -p shut/in; : > shut/in/f; chmod 500 shut/in").await?;
    let before = it.fs.stat(&it.at("script")).await?.ok_or("it is missing")?.version;
    it.run("echo another >> script").await?;
    same(it.fs.write(&it.at("script"), Vec::new(), Expect::Version(before)).await?, None)?;
    it.put("script", "new").await?;
    it.put("new", "").await?;
    it.fs.remove(&it.at("shut")).await?;
    let modes = it.run("ls -l script new usual | cut -c1-10").await?;
    let [new, script, usual] = Vec::from_iter(modes.lines())[..] else {
        return same(modes, "three modes");
    };
    same((script, new), ("-rwxr-x---", usual))
}
