//! From the layers of config to a running harness.

use std::path::PathBuf;

use dsh_core::config::{Catalogue, Source};
use dsh_core::cordis::Stage;
use dsh_core::prelude::*;
use dsh_core::sandbox::{Access, protect};

use crate::Program;
use crate::agent::Setting;
use crate::args::{AgentOptions, Layers};
use crate::exit::Exit;
use crate::home::Home;
use crate::terminal::note;

pub(crate) const DEFAULT_MODEL: &str = "deepseek/deepseek-flash";
pub(crate) const DEFAULT_PRESET: &str = "standard";
/// The provider that `--base-url` makes.
pub(crate) const CUSTOM: &str = "custom";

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
        .plugin("slash_commands", crate::slash::slash_commands)
        .evaluator(dsh_script::Expressions)
        .bundle("base", base)
        .bundle("headless", include_str!("bundles/headless.yml"))
        .bundle("interactive", include_str!("bundles/interactive.yml")))
}

impl Profile {
    /// `front` is the bundle of the command that runs, which a profile can replace.
    pub(crate) fn new(
        program: Program,
        home: &Home,
        layers: &Layers,
        front: &str,
    ) -> Result<Self, Exit> {
        let mut bundles = [vec!["core".into(), "base".into()], program.bundles].concat();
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
            bundles.push(front.into());
        }
        let first = bundles.iter().enumerate().filter(|(at, name)| !bundles[..*at].contains(name));
        let mut source = first.fold(Source::empty(), |source, (_, name)| source.bundle(name));

        source = folder
            .iter()
            .fold(source, |source, folder| source.optional_patch_file(folder.join("patch.yml")));
        source = source.optional_patch_file(home.path().join("patch.yml"));
        let project = std::env::current_dir()?;
        let own = project.join(".dsh/patch.yml");
        if home.trusts(&project) {
            source = source.optional_patch_file(own);
        } else if own.exists() {
            note(
                "This folder's .dsh/patch.yml is not used. It can run any program; if you trust it, run `dsh trust`.",
            );
        }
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

    /// Without the rows that reading sessions doesn't need, which may be slow or broken.
    pub(crate) fn only_store(mut self) -> Result<Self, Exit> {
        let rows = self.catalogue.compose(&self.source)?;
        let (stores, others): (Vec<_>, Vec<_>) =
            rows.iter().partition(|row| row.name().ends_with("_store"));
        if stores.iter().any(|row| row.is_unconditional()) {
            let patches = json!(Vec::from_iter(
                others.iter().map(|row| json!({ "id": row.id(), "disabled": true }))
            ));
            self.source = self.source.patch("only the store", patches.to_string());
        }
        Ok(self)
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
                protect(&ctx, folder.join(".dsh"), Access::Read);
            }
            Ok(())
        };
        let builder = Harness::from_config(self.catalogue.clone(), self.source.clone())
            .plugin(hide.named("guard the config"));
        // A setup that fails is told of by the update that started it.
        let builder = builder.on_report(|report| {
            if report.stage != Stage::Setup {
                note(&format!("dsh: {}", report.error));
            }
        });
        let harness = builder.start().await.map_err(|error| {
            Exit::usage(format_args!("no row runs until this is mended:\n{error}"))
        })?;
        let done = work(&harness).await;
        let closed = harness.shutdown().await;
        done.and_then(|value| Ok(closed.map(|()| value)?))
    }
}
