//! `dsh config` and `dsh plugins`.

use dsh_core::Harness;
use dsh_core::cordis::loader::dump;

use crate::args::{Config, View};
use crate::exit::Exit;
use crate::profile::{Profile, flattened};
use crate::terminal::{note, print};

pub(crate) fn config(
    Profile { catalogue, source, .. }: &Profile,
    command: Config,
) -> Result<(), Exit> {
    match command {
        Config::Schema => print(&serde_json::to_string_pretty(&catalogue.schema())?),
        Config::Types => print(dsh_script::declarations(&[]).trim_end()),
        Config::Dump => {
            let rows = catalogue.compose(source)?;
            print(dump(&rows).trim_end())?;
            Ok(catalogue.check(&rows)?)
        }
        Config::Check => {
            catalogue.check(&catalogue.compose(source)?)?;
            note("The config is valid.");
            Ok(())
        }
    }
}

/// It is shown before anything starts, since that may fail.
fn show_row(profile: &Profile, id: &str) -> Result<(), Exit> {
    let rows = flattened(&profile.catalogue.compose(&profile.source)?);
    match rows.iter().min_by_key(|row| strsim::osa_distance(row.id(), id)) {
        Some(row) if row.id() == id => print(dump(std::slice::from_ref(row)).trim_end()),
        nearest => Err(Exit::usage(format_args!(
            "there is no row `{id}`; the nearest is `{}`",
            nearest.map_or("", |row| row.id())
        ))),
    }
}

pub(crate) async fn plugins(profile: Profile, view: Option<View>) -> Result<(), Exit> {
    if let Some(View::Why { row }) = &view {
        show_row(&profile, row)?;
    }
    let work = async |harness: &Harness| {
        let tree = harness.context().fiber().inspect();
        let name = |id: &u64| {
            tree.fibers.iter().find(|it| it.id == *id).map_or("?", |it| &it.diagnosis.plugin)
        };
        let names = |ids: &[u64]| Vec::from_iter(ids.iter().map(name)).join(", ");
        let id = match view.unwrap_or(View::Tree) {
            View::Tree => return print(tree.to_string().trim_end()),
            View::Events => {
                let line = |it: &dsh_core::cordis::diagnosis::EventInfo| {
                    format!("{} ({:?}): {}", it.name, it.mode, names(&it.listeners))
                };
                return tree.events.iter().try_for_each(|event| print(&line(event)));
            }
            View::Why { row } => row,
        };
        let Some(fiber) = harness.loader().and_then(|loader| loader.fiber(&id)) else {
            return print("It doesn't run, since it or a group that it is in is disabled.");
        };
        let own = fiber.inspect();
        print(&format!("It is {}.", format!("{:?}", fiber.state()).to_lowercase()))?;
        let is_own = |id: &u64| own.fibers.iter().any(|it| it.id == *id);
        for service in &tree.services {
            match &service.provider {
                Some(provider) if is_own(provider) => {
                    let users = if service.dependents.is_empty() {
                        String::new()
                    } else {
                        format!(" to {}", names(&service.dependents))
                    };
                    print(&format!("It provides `{}`{users}.", service.name))?;
                }
                Some(provider) if service.dependents.iter().any(is_own) => {
                    print(&format!("It has `{}` from {}.", service.name, name(provider)))?;
                }
                _ => {}
            }
        }
        Ok(())
    };
    profile.with_harness(work).await
}
