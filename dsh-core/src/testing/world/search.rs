use cordis::Result;

use super::{Files, same};
use crate::world::Search;

impl Files<'_> {
    /// Each file that is found, or `file:number:text` for each line.
    async fn find(&self, search: Search) -> Result<Vec<String>> {
        let (by_time, mut found) = (search.pattern.is_none(), Vec::new());
        for file in self.fs.search(search).await?.files {
            let name = file.path.strip_prefix(&self.folder)?.display();
            found.extend(by_time.then(|| name.to_string()));
            found.extend(
                file.lines.iter().map(|line| format!("{name}:{}:{}", line.number, line.text)),
            );
        }
        if by_time {
            found.sort_unstable();
        }
        Ok(found)
    }
}

pub(super) async fn globs_match_names_and_paths(it: &Files<'_>) -> Result<()> {
    for name in ["a.rs", ".hidden/b.rs", "src/c.rs", "src/in/d.rs", "src/e.md", "skip/f.rs"] {
        it.put(name, "").await?;
    }
    let find =
        |glob| it.find(Search { skip: vec![it.at("skip")], ..Search::new(&it.folder).glob(glob) });
    same(find("*.rs").await?, [".hidden/b.rs", "a.rs", "src/c.rs", "src/in/d.rs"])?;
    same(find("./*.rs").await?, ["a.rs"])?;
    same(find("src/*.{rs,md}").await?, ["src/c.rs", "src/e.md"])?;
    same(find("src/**/*.rs").await?, ["src/c.rs", "src/in/d.rs"])
}

pub(super) async fn patterns_find_lines_in_text_files(it: &Files<'_>) -> Result<()> {
    it.put("bom", "\u{feff}needle\r\nno\r\na needle\r\n").await?;
    it.put("binary", "needle\n\0").await?;
    it.put("last", "\n\nNEEDLE 7").await?;
    it.put("long", format!("{0}needle{0}", "é".repeat(5000))).await?;
    it.put("wide", Vec::from_iter("\u{feff}x\nneedle\n".encode_utf16().flat_map(u16::to_le_bytes)))
        .await?;
    let find = |pattern| it.find(Search::new(&it.folder).pattern(pattern));
    same(find("^needle$").await?, ["bom:1:needle", "wide:2:needle"])?;
    same(find("(?i)needle 7").await?, ["last:3:NEEDLE 7"])?;
    same(find(r"\d").await?, ["last:3:NEEDLE 7"])?;
    same(
        it.find(Search::new(it.at("bom")).pattern("needle")).await?,
        ["bom:1:needle", "bom:3:a needle"],
    )?;
    let long = find("éneedle").await?.concat();
    same((long.len() < Search::MAX_LINE_BYTES + 20, long.contains("éneedleé")), (true, true))
}

pub(super) async fn ignore_files_are_heeded(it: &Files<'_>) -> Result<()> {
    let files = [
        (".gitignore", "*\n!repo/\n"),
        ("repo/.git/HEAD", "ref: refs/heads/main"),
        ("repo/.git/info/exclude", "mine.txt"),
        ("repo/.git/note.txt", ""),
        ("repo/.gitignore", "\u{feff}/build\r\n\r\n# logs\r\nlog*\r\n"),
        ("repo/build/a.txt", ""),
        ("repo/mine.txt", ""),
        ("repo/src/.ignore", "!log-kept.txt\nb.txt"),
        ("repo/src/b.txt", ""),
        ("repo/src/build/c.txt", ""),
        ("repo/src/log-kept.txt", ""),
        ("repo/src/log.txt", ""),
    ];
    for (name, text) in files {
        it.put(name, text).await?;
    }
    for root in [it.folder.clone(), it.at("repo"), it.at("repo/src")] {
        same(
            it.find(Search::new(root).glob("*.txt")).await?,
            ["repo/src/build/c.txt", "repo/src/log-kept.txt"],
        )?;
    }
    // One who names an ignored folder means it.
    same(it.find(Search::new(it.at("repo/build"))).await?, ["repo/build/a.txt"])
}

pub(super) async fn limits_keep_the_first_and_count_all(it: &Files<'_>) -> Result<()> {
    for name in ["g", "c", "a", "f", "b", "e", "d"] {
        it.put(name, "x\nx\n").await?;
    }
    let lines = Search::new(&it.folder).pattern("x").limit(3);
    same(it.fs.search(lines.clone()).await?.total, 14)?;
    same(it.find(lines).await?, ["a:1:x", "a:2:x", "b:1:x"])?;

    let all = it.fs.search(Search::new(&it.folder)).await?.files;
    same(all.is_sorted_by(|a, b| a.modified >= b.modified), true)?;
    let first = it.fs.search(Search::new(&it.folder).limit(2)).await?;
    same((first.total, &first.files[..]), (7, &all[..2]))
}
