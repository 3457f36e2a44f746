//! Which files a hook's command runs, as far as its words tell.

use std::path::{Component, Path, PathBuf};

use super::runner::PROJECT;
use super::settings::Handler;

const ENDINGS: &str = "sh bash zsh fish py js mjs cjs ts mts cts rb pl php lua awk jq";
const INTERPRETERS: &str =
    ". source exec sh bash zsh dash python python3 node bun tsx ruby perl php";

/// From the workspace, or absolute, or with `~`. It need not exist.
struct Script {
    path: PathBuf,
    /// Otherwise it only looks like one, and may be what a linter reads.
    is_run: bool,
}

fn named_by(handler: &Handler) -> Vec<Script> {
    let tops = [
        format!("${{{PROJECT}}}"),
        format!("${{{PROJECT}:-.}}"),
        format!("${{{PROJECT}:-$PWD}}"),
        format!("${PROJECT}"),
        "$(git rev-parse --show-toplevel)".into(),
        "$PWD".into(),
    ];
    let plain = |text: &str| {
        tops.iter().fold(text.replace("$HOME", "~"), |text, top| text.replace(top, "."))
    };
    let mut found = Vec::new();
    match &handler.args {
        Some(args) => in_words(
            &Vec::from_iter([&handler.command].into_iter().chain(args).map(|it| plain(it))),
            &mut PathBuf::new(),
            &mut found,
        ),
        None => in_script(&plain(&handler.command), &mut PathBuf::new(), &mut found),
    }
    found
}

fn in_script(script: &str, folder: &mut PathBuf, found: &mut Vec<Script>) {
    let spaced = script.replace(['\n', ';', '|', '(', ')'], " ; ").replace("&&", " ; ");
    let words = shlex::split(&spaced)
        .unwrap_or_else(|| spaced.split_whitespace().map(String::from).collect());
    words.split(|it| it == ";").for_each(|command| in_words(command, folder, found));
}

fn in_words(words: &[String], folder: &mut PathBuf, found: &mut Vec<Script>) {
    let is_in = |list: &str, word: Option<&std::ffi::OsStr>| {
        list.split(' ').any(|it| word == Some(it.as_ref()))
    };
    let mut runs_next = false;
    for (at, word) in words.iter().enumerate() {
        let (path, before) = (Path::new(word), at.checked_sub(1).map(|it| &*words[it]));
        match before {
            Some("cd") => folder.push(path),
            Some("-c" | "-lc") => in_script(word, &mut folder.clone(), found),
            _ if word.starts_with('-') => continue,
            _ if word.contains(['$', '*', '=', '>', '<']) || word.len() > 1000 => {}
            _ => {
                let has_ending = is_in(ENDINGS, path.extension());
                let is_run = at == 0 && word.contains('/')
                    || runs_next && !matches!(before, Some("-m" | "-e" | "-p")) && word != "run"
                    || has_ending && words[..at].iter().any(|it| it == "run");
                let path = if word.starts_with('~') { path.into() } else { folder.join(path) };
                found.extend((is_run || has_ending).then_some(Script { path, is_run }));
            }
        }
        runs_next = is_in(INTERPRETERS, path.file_name().or(Some(path.as_os_str())));
    }
}

/// What an agent must not change: each script's folder, which has its helpers and any link to it, or else the script.
pub(super) fn to_protect(handler: &Handler, workspace: &Path) -> Vec<PathBuf> {
    let inside = |path: &Path| {
        PathBuf::from_iter(
            path.strip_prefix(workspace)
                .unwrap_or(path)
                .components()
                .filter(|it| *it != Component::CurDir),
        )
    };
    let is_own = |folder: &&Path| {
        !["", "~"].map(Path::new).contains(folder)
            && !workspace.starts_with(folder)
            && !folder.ends_with("..")
    };
    let mut all = Vec::new();
    for Script { path, is_run } in named_by(handler) {
        let path = inside(&path);
        all.extend(path.parent().filter(|_| is_run).filter(is_own).map(PathBuf::from));
        all.extend(path.file_name().is_some().then_some(path));
    }
    all
}
