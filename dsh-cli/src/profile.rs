//! From the layers of config to a running harness.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsh_core::config::{Catalogue, Source};
use dsh_core::cordis::Stage;
use dsh_core::cordis::loader::Row;
use dsh_core::prelude::*;
use dsh_core::sandbox::{Access, protect};

use crate::Program;
use crate::agent::Setting;
use crate::args::{AgentOptions, Layers};
use crate::exit::Exit;
use crate::home::{Home, SERVERS};
use crate::terminal::note;

pub(crate) const DEFAULT_MODEL: &str = "deepseek/deepseek-flash";
pub(crate) const DEFAULT_PRESET: &str = "standard";
/// The provider that `--base-url` makes.
pub(crate) const CUSTOM: &str = "custom";

/// The folder in the home where agents save presets.
const PRESETS: &str = "presets";

pub(crate) struct Profile {
    pub(crate) catalogue: Catalogue,
    pub(crate) source: Source,
    pub(crate) home: PathBuf,
    pub(crate) setting: Setting,
    trusted: Vec<PathBuf>,
}

fn catalogue(home: &Home) -> Result<Catalogue, Exit> {
    let credentials = home.path().join("credentials");
    let value = |name| match name {
        "SESSIONS" => serde_json::to_string(&home.path().join("sessions")),
        "HOME" => serde_json::to_string(home.path()),
        "PRESETS" => serde_json::to_string(&home.path().join(PRESETS)),
        "RECALL" => serde_json::to_string(&home.path().join("recall.db")),
        "CREDENTIALS" => serde_json::to_string(&credentials),
        "NO_CREDENTIALS" => serde_json::to_string(&!credentials.exists()),
        _ => serde_json::to_string(DEFAULT_MODEL),
    };
    // In one pass, so that no value is read as a name.
    let mut parts = include_str!("bundles/base.yml").split('$');
    let mut base = parts.next().unwrap_or_default().to_owned();
    for (name, rest) in parts.filter_map(|part| part.split_once(' ')) {
        base += &format!("{} {rest}", value(name)?);
    }
    Ok(dsh_core::config::catalogue()
        .and(dsh_providers::config::catalogue())
        .and(dsh_tools::catalogue())
        .and(dsh_server::catalogue())
        .plugin("slash_commands", crate::slash::slash_commands)
        .and(dsh_script::catalogue(&[]))
        .bundle("base", base)
        .bundle("unserved", "[{ id: server, disabled: true }, { id: web_ui, disabled: true }]")
        .bundle("headless", include_str!("bundles/headless.yml"))
        .bundle("interactive", include_str!("bundles/interactive.yml")))
}

/// The trust is in this folder, and not in another that a patch makes the workspace.
fn trusted(source: Source, project: &Path, with_servers: bool) -> Source {
    let is_here =
        json!({ "__jsExpr": format!("ctx.fs.workspace === {}", json!(project.to_string_lossy())) });
    let hooks =
        json!({ "id": "hooks", "inject": ["fs"], "config": { "user": true, "project": is_here } });
    let (mut patches, servers) = (vec![hooks], project.join(SERVERS));
    if with_servers {
        let row = json!({ "id": "project-mcp", "name": "mcp_file", "config": { "path": servers.to_string_lossy() } });
        patches.push(json!({ "id": "standard", "insert": [row] }));
    } else if servers.is_file() {
        note(
            "Not used: .mcp.json, which is newer than your trust in this folder. Read it, and run `dsh trust` again.",
        );
    }
    source.patch("the rows of a trusted folder", json!(patches).to_string())
}

/// The files of `project` that would count if it were trusted.
fn untrusted(project: &Path) -> Vec<&'static str> {
    let read = |name: &&str| {
        Some(project.join(name))
            .filter(|it| it.is_file())
            .and_then(|it| std::fs::read_to_string(it).ok())
    };
    let settings = [
        ".claude/settings.json",
        ".claude/settings.local.json",
        ".codex/config.toml",
        ".codex/hooks.json",
    ];
    // In the home, those are the user's own.
    let is_home = std::env::home_dir().is_some_and(|home| home == project);
    let with_hooks = settings
        .into_iter()
        .filter(|name| !is_home && read(name).is_some_and(|text| text.contains("hooks")));
    [".dsh/patch.yml", ".mcp.json"]
        .into_iter()
        .filter(|name| project.join(name).is_file())
        .chain(with_hooks)
        .collect()
}

pub(crate) fn flattened(rows: &[Arc<Row>]) -> Vec<Arc<Row>> {
    rows.iter().flat_map(|row| [vec![row.clone()], flattened(row.rows())].concat()).collect()
}

impl Profile {
    /// `front` is the bundle of the command that runs, which a profile can replace.
    pub(crate) fn new(
        program: Program,
        home: &Home,
        layers: &Layers,
        front: &str,
    ) -> Result<Self, Exit> {
        let mut bundles = [
            ["core", "standard", "script", "minimal", "base"].map(String::from).into(),
            program.bundles,
        ]
        .concat();
        let folder = layers
            .profile
            .as_ref()
            .map(|name| home.path().join("profiles").join(name))
            .filter(|it| it.is_dir());
        match folder.as_ref().map(|folder| folder.join("bundles")) {
            Some(list) if list.exists() => {
                let text = std::fs::read_to_string(&list)
                    .map_err(|error| Exit::usage(format_args!("{}: {error}", list.display())))?;
                let lines = text
                    .trim_start_matches('\u{feff}')
                    .lines()
                    .filter_map(|line| line.split('#').next());
                bundles.extend(lines.flat_map(str::split_whitespace).map(String::from));
            }
            Some(_) => {}
            None => bundles.extend(layers.profile.clone()),
        }
        if !bundles.iter().any(|name| ["headless", "interactive"].contains(&name.as_str())) {
            bundles.push(front.replace("web", "interactive"));
        }
        let is_served = front == "web" || bundles.iter().any(|name| name == "web");
        // Its rows are always there, so that a patch which names one suits every command.
        bundles.splice(
            1..1,
            ["web"].into_iter().chain((!is_served).then_some("unserved")).map(String::from),
        );
        let first = bundles.iter().enumerate().filter(|(at, name)| !bundles[..*at].contains(name));
        let mut source = first.fold(Source::empty(), |source, (_, name)| source.bundle(name));

        source = dsh_script::creator::saved_presets(home.path().join(PRESETS))
            .iter()
            .fold(source, Source::optional_patch_file);

        let project = std::env::current_dir()?;
        let is_trusted = home.trusts(&project);
        if is_trusted {
            source = trusted(source, &project, home.trusts_servers(&project));
        } else if let unused @ [_, ..] = &untrusted(&project)[..] {
            note(&format!(
                "Not used: {}. Such files can run any program; if you trust this folder, run `dsh trust`.",
                unused.join(", ")
            ));
        }
        let patches =
            folder.iter().map(PathBuf::as_path).chain([home.path()]).map(|it| it.join("patch.yml"));
        source = patches
            .chain(is_trusted.then(|| project.join(".dsh/patch.yml")))
            .fold(source, Source::optional_patch_file);
        source = layers.patch.iter().fold(source, Source::patch_file);
        Ok(Self {
            catalogue: catalogue(home)?.and(program.catalogue),
            source,
            home: home.path().into(),
            setting: Setting::new(project, layers),
            trusted: home.trusted(),
        })
    }

    pub(crate) fn for_agent(mut self, options: &AgentOptions) -> Self {
        if let Some(url) = &options.base_url {
            let config = json!({ "name": CUSTOM, "protocol": "chat-completions", "base_url": url });
            let patch =
                json!([{ "insert": [{ "id": "base-url", "name": "provider", "config": config }] }]);
            self.source = self.source.patch("--base-url", patch.to_string());
        }
        if let Some(count) = options.max_retries {
            let patch = json!([{ "id": "retry", "config": { "up_to": count } }]);
            self.source = self.source.patch("--max-retries", patch.to_string());
        }
        self
    }

    /// Without the rows that reading or deleting sessions doesn't need, which may be slow or broken.
    pub(crate) fn only_store(self) -> Result<Self, Exit> {
        let rows = self.catalogue.compose(&self.source)?;
        let is_store = |row: &Row| row.name().ends_with("_store");
        let is_known = rows.iter().any(|row| is_store(row) && row.is_unconditional());
        Ok(self.without(
            rows.into_iter()
                .filter(|row| is_known && !is_store(row) && row.name() != "sqlite_recall"),
        ))
    }

    pub(crate) fn without_hooks(self) -> Result<Self, Exit> {
        let rows = flattened(&self.catalogue.compose(&self.source)?);
        Ok(self.without(rows.into_iter().filter(|row| row.name() == "hooks")))
    }

    fn without(self, rows: impl Iterator<Item = Arc<Row>>) -> Self {
        Self {
            source: rows.fold(self.source, |source, row| {
                source.update_row(row.id(), json!({ "disabled": true }))
            }),
            ..self
        }
    }

    /// Runs `work`, and then shuts down, however that went.
    pub(crate) async fn with_harness<T>(
        &self,
        work: impl AsyncFnOnce(&Harness) -> Result<T, Exit>,
    ) -> Result<T, Exit> {
        Home::create(&self.home)?;
        let (home, trusted) = (self.home.clone(), self.trusted.clone());
        let hide = |ctx: Context| async move {
            protect(&ctx, home, Access::Hidden);
            // One of them may lie in this workspace.
            for folder in trusted {
                for name in [".dsh", ".claude", ".codex", ".mcp.json"] {
                    protect(&ctx, folder.join(name), Access::Read);
                }
            }
            Ok(())
        };
        let show = |ctx: Context| async move {
            ctx.on(|it: &dsh_script::Printed| note(&format!("{}: {}", it.plugin, it.line)));
            Ok(())
        };
        let (mut source, mut saved) =
            (self.source.clone(), dsh_script::creator::saved_presets(self.home.join(PRESETS)));
        let harness = loop {
            let builder = Harness::from_config(self.catalogue.clone(), source.clone())
                .plugin(hide.clone().named("guard the config"))
                .plugin(show.named("show what scripts print"));
            // A setup that fails is told of by the update that started it.
            let builder = builder.on_report(|report| {
                if report.stage != Stage::Setup {
                    note(&format!("dsh: {}", report.error));
                }
            });
            let error = match builder.start().await {
                Ok(harness) => break harness,
                Err(error) => error.to_string(),
            };
            // What an agent has written must not keep the other presets from running.
            let name =
                |patch: &PathBuf| Some(format!("saved/{}", patch.parent()?.file_name()?.to_str()?));
            let broken = saved
                .extract_if(.., |it| name(it).is_some_and(|it| error.contains(&format!("{it}/"))))
                .next();
            let row = broken.as_ref().and_then(name).ok_or_else(|| {
                Exit::usage(format_args!("no row runs until this is mended:\n{error}"))
            })?;
            note(&format!("Not used: the preset {row}, until it is mended:\n{error}"));
            source = source.update_row(&row, json!({ "disabled": true }));
        };
        let done = work(&harness).await;
        let closed = harness.shutdown().await;
        done.and_then(|value| Ok(closed.map(|()| value)?))
    }
}
