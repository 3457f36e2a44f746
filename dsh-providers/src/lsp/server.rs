//! One running language server: keeping it up to date, and asking it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use dsh_core::cordis::{Context, Result};
use dsh_core::lsp::{Diagnostic, Place, Relation, Severity};
use dsh_core::sandbox::{Confinement, Workspace};
use dsh_core::world::{Fs, Search, Version};
use reqwest::Url;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::LanguageServer;
use super::connection::Connection;

const MAX_FILE_BYTES: u64 = 8 << 20;
const MAX_WATCHED: usize = 200_000;
const TSSERVER: &str = "typescript.tsserverRequest";

/// The protocol has no word for "ready", or for "those were all the diagnostics". Silence has to do.
const QUIET_AFTER_CHANGE: Duration = Duration::from_millis(300);
const QUIET_AFTER_DIAGNOSTICS: Duration = Duration::from_millis(1500);
const PATIENCE: Duration = Duration::from_secs(45);

pub(super) struct Server {
    connection: Connection,
    /// What it was started in.
    sandbox: (Weak<dyn Fs>, Option<Confinement>),
    capabilities: Value,
    /// The workspace's files, as it last heard of them.
    files: HashMap<PathBuf, Option<SystemTime>>,
    open_version: Option<Version>,
}

fn uri(path: &Path) -> String {
    Url::from_file_path(path).map(String::from).unwrap_or_default()
}

pub(super) fn path(uri: &Value) -> Option<PathBuf> {
    Url::parse(uri.as_str()?).ok().filter(|url| url.scheme() == "file")?.to_file_path().ok()
}

fn place(file: PathBuf, range: &Value) -> Option<Place> {
    let from_one = |name| u32::try_from(range["start"][name].as_u64()?).ok()?.checked_add(1);
    Some(Place { file, line: from_one("line")?, column: from_one("character")? })
}

/// What is a list, one item, or nothing.
fn items(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        one => std::slice::from_ref(one),
    }
}

async fn files_of(workspace: &Workspace) -> Result<HashMap<PathBuf, Option<SystemTime>>> {
    let found = workspace.search(Search::new(workspace.root()).limit(MAX_WATCHED)).await?;
    Ok(found.files.into_iter().map(|file| (file.path, file.modified)).collect())
}

impl Server {
    pub(super) async fn start(
        ctx: &Context,
        workspace: &Workspace,
        known: &LanguageServer,
    ) -> Result<Self> {
        let (files, process) =
            (files_of(workspace).await?, workspace.spawn(known.command.clone()).await?);
        let mut connection = Connection::new(ctx, known.command.program.clone(), process)?;
        let root = uri(workspace.root());
        let hello = json!({
            // Ours means nothing in a sandbox, or on another machine.
            "processId": null,
            "clientInfo": { "name": "dsh" },
            "rootUri": root,
            "workspaceFolders": [{ "uri": root, "name": "workspace" }],
            "initializationOptions": known.options,
            "capabilities": {
                "window": { "workDoneProgress": true },
                "workspace": { "didChangeWatchedFiles": { "dynamicRegistration": true } },
                "textDocument": {
                    "hover": { "contentFormat": ["markdown", "plaintext"] },
                    "publishDiagnostics": { "versionSupport": true },
                    "diagnostic": {},
                },
            },
        });
        let answer = connection.request("initialize", &hello).await?;
        let answer = answer
            .map_err(|error| format!("the language server did not start: {}", error["message"]))?;
        connection.notify("initialized", json!({}));
        let sandbox = (Arc::downgrade(workspace.fs()), workspace.confinement().cloned());
        Ok(Self {
            connection,
            sandbox,
            capabilities: answer["capabilities"].clone(),
            files,
            open_version: None,
        })
    }

    pub(super) fn serves(&self, workspace: &Workspace) -> bool {
        self.connection.state.borrow().ended.is_none()
            && self.sandbox.0.ptr_eq(&Arc::downgrade(workspace.fs()))
            && self.sandbox.1.as_ref() == workspace.confinement()
    }

    /// Tells it what has changed on disk, and makes `file` the one that is open.
    pub(super) async fn catch_up(
        &mut self,
        workspace: &Workspace,
        file: &Path,
        language: &str,
    ) -> Result<()> {
        let (files, found) = (files_of(workspace).await?, workspace.fs().stat(file).await?);
        let found =
            found.ok_or_else(|| format!("There is no file {}.", workspace.display(file)))?;
        if found.len > MAX_FILE_BYTES {
            return Err(
                "The file has more than 8 MiB, which is too much for a language server.".into()
            );
        }
        let open = self.connection.state.borrow().open.clone();
        let is_open = open.as_ref().is_some_and(|(open, _)| open == file);
        if is_open && files == self.files && self.open_version.as_ref() == Some(&found.version) {
            return Ok(());
        }
        let bytes = workspace.fs().read(file, 0..MAX_FILE_BYTES).await?;

        let (created, changed, deleted) = (1, 2, 3);
        let newer = files.iter().filter(|(path, time)| self.files.get(*path) != Some(time));
        let newer = newer
            .map(|(path, _)| (path, if self.files.contains_key(path) { changed } else { created }));
        let gone =
            self.files.keys().filter(|path| !files.contains_key(*path)).map(|path| (path, deleted));
        let changes = Vec::from_iter(
            newer.chain(gone).map(|(path, kind)| json!({ "uri": uri(path), "type": kind })),
        );
        if !changes.is_empty() {
            self.connection
                .notify("workspace/didChangeWatchedFiles", json!({ "changes": changes }));
        }
        (self.files, self.open_version) = (files, Some(found.version));

        let version = open.as_ref().map_or(1, |(_, version)| version + 1);
        self.connection.state.send_modify(|state| {
            (state.open, state.diagnostics, state.stirred) =
                (Some((file.into(), version)), None, Some(Instant::now()));
        });
        let text = String::from_utf8_lossy(&bytes);
        let text = text.trim_start_matches('\u{feff}');
        let opened =
            json!({ "uri": uri(file), "languageId": language, "version": version, "text": text });
        let mut steps = vec![("textDocument/didOpen", opened)];
        // Some servers unload a project that has no open file, so the old one closes last if it can.
        if let Some((old, _)) = open {
            steps.insert(
                usize::from(!is_open),
                ("textDocument/didClose", json!({ "uri": uri(&old) })),
            );
        }
        for (method, document) in steps {
            self.connection.notify(method, json!({ "textDocument": document }));
        }
        Ok(())
    }

    /// Waits until it has been `quiet` for this long, and has no work under way.
    async fn settle(&self, quiet: Duration) -> Result<()> {
        loop {
            let stirred = self.connection.state.borrow().stirred;
            sleep_until(stirred.map_or_else(Instant::now, |stirred| stirred + quiet)).await;
            self.connection.until(|state| state.busy.is_empty()).await?;
            if self.connection.state.borrow().stirred == stirred {
                return Ok(());
            }
        }
    }

    async fn patiently(&self, wait: impl Future<Output = Result<()>>) -> Result<()> {
        if let Ok(done) = timeout(PATIENCE, wait).await {
            return done;
        }
        let mut names = Vec::new();
        // Some show an error as work that never ends. That must not hold up the next question.
        self.connection.state.send_modify(|state| {
            names.extend(state.busy.values().map(|(name, _)| name.clone()));
            state.busy.retain(|_, (_, heard)| heard.elapsed() < PATIENCE / 2);
        });
        Err(match &*names {
            [] => "The language server has said nothing final of this file. Some are silent if it has no problem.".into(),
            _ => format!("The language server is still at work on {names:?}; ask again.").into(),
        })
    }

    /// An answer that is given while it loads may lack most of the project, so it is asked again.
    async fn ask(&mut self, method: &str, params: Value) -> Result<Value> {
        let (content_modified, server_cancelled, no_such_method) = (-32801, -32802, -32601);
        let mut tries = 0..5;
        loop {
            self.patiently(self.settle(QUIET_AFTER_CHANGE)).await?;
            let (begun, last_try) = (self.connection.state.borrow().begun, tries.next().is_none());
            let answer = self.connection.request(method, &params).await?;
            // Some report each search as work of its own, but have ended that by now.
            let loading = {
                let state = self.connection.state.borrow();
                state.begun > begun && (!state.busy.is_empty() || tries.start == 1)
            };
            match answer.map_err(|error| (error["code"].as_i64().unwrap_or(0), error)) {
                Ok(result) if !loading || last_try => return Ok(result),
                Ok(_) => {}
                Err((code, _))
                    if (code == content_modified || code == server_cancelled) && !last_try =>
                {
                    sleep(QUIET_AFTER_CHANGE).await;
                }
                Err((code, _)) if code == no_such_method => {
                    return Err("This language server can't answer that.".into());
                }
                Err((_, error)) => {
                    return Err(format!("The language server failed: {}", error["message"]).into());
                }
            }
        }
    }

    async fn ask_at(&mut self, method: &str, at: &Place) -> Result<Value> {
        let position =
            json!({ "line": at.line.saturating_sub(1), "character": at.column.saturating_sub(1) });
        let mut params = json!({ "textDocument": { "uri": uri(&at.file) }, "position": position });
        if method == "references" {
            params["context"] = json!({ "includeDeclaration": true });
        }
        self.ask(&format!("textDocument/{method}"), params).await
    }

    pub(super) async fn find(&mut self, relation: Relation, at: &Place) -> Result<Vec<Place>> {
        let method = match relation {
            Relation::Definition => "definition",
            Relation::Reference => "references",
            Relation::Implementation => "implementation",
        };
        // What is in an archive has an address of another kind.
        let name = |uri: &Value| path(uri).or_else(|| Some(uri.as_str()?.into()));
        let read = |found: &Value| match found.get("targetUri") {
            Some(target) => place(name(target)?, &found["targetSelectionRange"]),
            None => place(name(&found["uri"])?, &found["range"]),
        };
        Ok(items(&self.ask_at(method, at).await?).iter().filter_map(read).collect())
    }

    pub(super) async fn hover(&mut self, at: &Place) -> Result<String> {
        let answer = self.ask_at("hover", at).await?;
        let parts = items(&answer["contents"])
            .iter()
            .filter_map(|part| part.as_str().or(part["value"].as_str()));
        Ok(Vec::from_iter(parts).join("\n\n").trim().into())
    }

    /// TypeScript's server publishes an empty list long before the true one, but can be asked in its own terms.
    async fn ask_tsserver(&mut self, file: &Path) -> Result<Value> {
        let mut list = Vec::new();
        for kind in ["syntacticDiagnosticsSync", "semanticDiagnosticsSync"] {
            let request =
                json!({ "command": TSSERVER, "arguments": [kind, { "file": uri(file) }] });
            let answer = self.ask("workspace/executeCommand", request).await?;
            let found =
                answer["body"].as_array().ok_or("The language server did not check this file.")?;
            list.extend(found.iter().map(|it| {
                let from_zero = |name| it["start"][name].as_u64().unwrap_or(1).saturating_sub(1);
                let rank = ["error", "warning"].iter().position(|name| it["category"] == *name);
                json!({
                    "range": { "start": { "line": from_zero("line"), "character": from_zero("offset") } },
                    "severity": rank.unwrap_or(2) + 1,
                    "message": it["text"],
                })
            }));
        }
        Ok(list.into())
    }

    pub(super) async fn diagnostics(&mut self, file: &Path) -> Result<Vec<Diagnostic>> {
        let document = json!({ "textDocument": { "uri": uri(file) } });
        let commands = items(&self.capabilities["executeCommandProvider"]["commands"]);
        let list = if !self.capabilities["diagnosticProvider"].is_null() {
            self.ask("textDocument/diagnostic", document).await?["items"].take()
        } else if commands.iter().any(|it| it == TSSERVER) {
            self.ask_tsserver(file).await?
        } else {
            // One that is busy checking answers this only afterwards.
            if !self.capabilities["documentSymbolProvider"].is_null() {
                self.connection.request("textDocument/documentSymbol", &document).await?.ok();
                self.connection.state.send_modify(|state| state.stirred = Some(Instant::now()));
            }
            let published = async {
                self.connection.until(|state| state.diagnostics.is_some()).await?;
                self.settle(QUIET_AFTER_DIAGNOSTICS).await
            };
            self.patiently(published).await?;
            self.connection.state.borrow().diagnostics.clone().unwrap_or_default()
        };
        let read = |found: &Value| {
            let severity = match found["severity"].as_u64() {
                None | Some(1) => Severity::Error,
                Some(2) => Severity::Warning,
                Some(_) => Severity::Note,
            };
            let message = found["message"].as_str().or(found["message"]["value"].as_str())?.into();
            Some(Diagnostic { severity, place: place(file.into(), &found["range"])?, message })
        };
        Ok(items(&list).iter().filter_map(read).collect())
    }
}
