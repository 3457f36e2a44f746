//! `dsh doctor`.

use dsh_core::credentials::Credentials;
use dsh_core::prelude::*;
use dsh_core::session::store::Filter;
use dsh_core::world::{Fs, Processes};

use crate::exit::Exit;
use crate::home::Home;
use crate::profile::Profile;
use crate::run::how_to_get_a_model;
use crate::terminal::print;

pub(crate) async fn has_key(harness: &Harness, name: &str) -> bool {
    match harness.context().get::<dyn Credentials>() {
        Some(credentials) => {
            matches!(credentials.get(name).await, Ok(Some(key)) if !key.expose().is_empty())
        }
        None => std::env::var_os(name).is_some_and(|key| !key.is_empty()),
    }
}

async fn keys(harness: &Harness) -> Vec<String> {
    let providers = dsh_providers::catalogue()
        .filter_map(|(model, _)| model.split('/').next().map(str::to_uppercase));
    let mut found = Vec::new();
    for name in
        std::collections::BTreeSet::from_iter(providers.map(|provider| provider + "_API_KEY"))
    {
        found.extend(has_key(harness, &name).await.then_some(name));
    }
    found
}

pub(crate) async fn doctor(home: &Home, profile: Profile) -> Result<(), Exit> {
    print(&format!("ok    home: {}", home.path().display()))?;
    let work = async |harness: &Harness| {
        let (ctx, keys) = (harness.context(), keys(harness).await);
        let rows = harness.loader().map_or(0, |loader| loader.fibers().len());
        let store = harness.list_sessions(Filter::all().limit(1)).await;
        let sandbox = match ctx.get::<dyn Processes>() {
            Some(processes) => processes
                .can_confine()
                .await
                .map_err(|why| format!("each command will need approval, since {why}")),
            None => Err("no row provides a world that runs commands".into()),
        };
        let no_key = || {
            format!(
                "none is set for a provider that dsh has prices of. {}",
                how_to_get_a_model(home.path())
            )
        };
        let checks = [
            ("config", Ok(format!("{rows} plugins have started"))),
            ("store", store.map(|_| "it can be read".into()).map_err(|error| error.to_string())),
            (
                "workspace",
                ctx.get::<dyn Fs>()
                    .map(|fs| fs.places().workspace.display().to_string())
                    .ok_or("there is none".into()),
            ),
            (
                "sandbox",
                sandbox.map(|()| {
                    "the OS can enforce it; `dsh plugins why policy` shows its mode".into()
                }),
            ),
            ("keys", Some(keys.join(", ")).filter(|it| !it.is_empty()).ok_or_else(no_key)),
        ];
        for (name, check) in &checks {
            let (Ok(text) | Err(text)) = check;
            print(&format!("{:<6}{name}: {text}", if check.is_ok() { "ok" } else { "FIX" }))?;
        }
        if checks.iter().all(|(_, check)| check.is_ok()) { Ok(()) } else { Err(Exit::failed("")) }
    };
    profile.with_harness(work).await
}
