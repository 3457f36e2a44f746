//! `dsh serve` and `dsh acp`.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use dsh_core::prelude::*;
use dsh_providers::McpServer;
use dsh_server::{AcpService, Opening, ToolServer};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::agent::{chosen_model, open_agent, stored};
use crate::args::{AgentOptions, Serve};
use crate::exit::Exit;
use crate::profile::{DEFAULT_PRESET, Profile};
use crate::terminal::{note, print};

const DEFAULT_PORT: u16 = 7340;
const MIN_TOKEN_LEN: usize = 16;

/// It is kept, so that an open page outlasts a restart.
fn token(home: &Path) -> Result<String, Exit> {
    let (path, mut bytes) = (home.join("token"), [0; 32]);
    getrandom::fill(&mut bytes).map_err(Exit::failed)?;
    match OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path) {
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
        file => {
            file?.write_all(String::from_iter(bytes.map(|it| format!("{it:02x}"))).as_bytes())?
        }
    }
    let text = std::fs::read_to_string(&path).unwrap_or_default();
    let token = Some(text.trim_start_matches('\u{feff}').trim());
    let token = token
        .filter(|it| it.len() >= MIN_TOKEN_LEN && it.chars().all(|it| it.is_ascii_alphanumeric()));
    token.map(String::from).ok_or_else(|| {
        Exit::usage(format_args!(
            "{} must have 16 or more letters and digits; delete it for a new token",
            path.display()
        ))
    })
}

/// Gives what `work` does, or nothing if the process is told to stop first.
async fn until_stopped(work: impl Future<Output = Result<(), Exit>>) -> Result<(), Exit> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        done = work => return done,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    note("Stopping after the steps that are under way. Their turns stay open.");
    Ok(())
}

fn check(options: &AgentOptions) -> Result<(), Exit> {
    options
        .session
        .as_ref()
        .map_or(Ok(()), |_| Err(Exit::usage("leave out `--session`; the client chooses those")))
}

pub(crate) async fn serve(
    mut profile: Profile,
    Serve { port, bind, allow_host, agent }: Serve,
) -> Result<(), Exit> {
    check(&agent)?;
    let rows = profile.catalogue.compose(&profile.source)?;
    let mut config = rows
        .iter()
        .find(|it| it.id() == "server")
        .map(|it| it.config())
        .filter(|it| it.is_object())
        .unwrap_or(json!({}));
    let listed = |config: &serde_json::Value, name: &str, otherwise| {
        config[name].as_array().cloned().unwrap_or(otherwise)
    };
    let mut presets = listed(&config, "presets", vec!["*".into()]);
    let first = agent.preset.as_deref().or((presets == ["*"]).then_some(DEFAULT_PRESET));
    presets.splice(..0, first.map(Into::into));
    let hosts = [
        listed(&config, "hosts", Vec::new()),
        allow_host.into_iter().chain([bind.to_string()]).map(Into::into).collect(),
    ];
    (config["presets"], config["hosts"], config["params"]) =
        (presets.into(), hosts.concat().into(), profile.setting.params());
    config["models"] = listed(&config, "models", vec!["*".into()]).into();
    chosen_model(&agent, None)?.into_iter().for_each(|model| config["model"] = model.into());
    profile.source = profile.source.update_row("server", json!({ "config": config }));

    // First, so that a second server takes up no turn before it finds the port taken.
    let listener = TcpListener::bind((bind, port.unwrap_or(DEFAULT_PORT))).await;
    let listener = listener.map_err(|error| {
        Exit::usage(format_args!(
            "it can't listen there: {error}; choose another `--port`, or 0 for any"
        ))
    })?;
    let work = async |harness: &Harness| {
        let (token, mut address) = (token(&profile.home)?, listener.local_addr()?);
        if let Some(name) =
            agent.preset.clone().filter(|it| !harness.agents().preset_names().contains(it))
        {
            return Err(dsh_core::SetupError::UnknownPreset {
                name,
                known: harness.agents().preset_names(),
            }
            .into());
        }
        if !bind.is_loopback() {
            note("This is plain HTTP beyond this machine. Put a proxy with TLS in front of it.");
        }
        if bind.is_unspecified() {
            address.set_ip([127, 0, 0, 1].into());
        }
        harness.loader().map(|loader| loader.watch(harness.context()));
        let app = dsh_server::with_token(dsh_server::router(harness), &*token);
        until_stopped(async {
            print(&format!("http://{address}/?token={token}"))?;
            let listener =
                axum::serve::ListenerExt::tap_io(listener, |it| drop(it.set_nodelay(true)));
            Ok(axum::serve(listener, app).await?)
        })
        .await
    };
    profile.with_harness(work).await
}

/// They are not a part of the session, which so opens without them too.
async fn mount(agent: &LocalAgent, ToolServer { name, command, args, env, .. }: ToolServer) {
    let server = env
        .into_iter()
        .fold(McpServer::stdio(&name, command.to_string_lossy(), args), |server, (name, value)| {
            server.set(name, value)
        });
    if let Err(error) = agent.context().plugin(server.plugin()).settled().await {
        note(&format!("Not used: the MCP server `{name}`. {error}"));
    }
}

pub(crate) async fn acp(profile: Profile, options: AgentOptions) -> Result<(), Exit> {
    check(&options)?;
    let (folder, setting) = (std::env::current_dir()?, profile.setting.clone());
    let work = async |harness: &Harness| {
        harness.loader().map(|loader| loader.watch(harness.context()));
        let harness = harness.clone();
        let open = move |Opening { session, cwd, servers, .. }| async move {
            // The config, the trust and the sandbox are those of this folder.
            if cwd.canonicalize().ok() != Some(folder.canonicalize()?) {
                return Err(format!(
                    "dsh works in {}; start it in {} for that project",
                    folder.display(),
                    cwd.display()
                )
                .into());
            }
            let options = AgentOptions {
                preset: options.preset.filter(|_| session.is_none()),
                session,
                ..options
            };
            if options.session.is_some()
                && stored(&harness, &options).await.map_err(|it| it.why)?.is_none()
            {
                return Err("there is no such session".into());
            }
            let agent = open_agent(&harness, &setting, &options).await.map_err(|it| it.why)?;
            for server in servers {
                mount(&agent, server).await;
            }
            Ok(Agent::clone(&agent))
        };
        until_stopped(async { Ok(AcpService::new(open).serve_stdio().await?) }).await
    };
    profile.with_harness(work).await
}
