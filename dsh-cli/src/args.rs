//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

/// An agent in your terminal. With no command, it starts a chat in the current folder.
#[derive(Parser)]
#[command(name = "dsh", version)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Option<Command>,
    #[command(flatten)]
    pub(crate) agent: AgentOptions,
    #[command(flatten)]
    pub(crate) layers: Layers,
}

impl Arguments {
    /// An agent's option before another command would be passed over in silence.
    pub(crate) fn misplaced(&self) -> bool {
        self.command.is_some() && self.agent != AgentOptions::default()
    }
}

#[derive(Args)]
pub(crate) struct Layers {
    /// A folder in DSH_HOME/profiles, or a bundle
    #[arg(long, global = true, value_name = "NAME", env = "DSH_PROFILE")]
    pub(crate) profile: Option<String>,
    /// A file of patches to the config; give it again for more
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) patch: Vec<PathBuf>,
}

#[derive(Args, Clone, Default, PartialEq)]
pub(crate) struct AgentOptions {
    /// `standard`, `minimal`, `ptc`, `creator`, or one from your config
    #[arg(long, value_name = "NAME")]
    pub(crate) preset: Option<String>,
    /// As `provider/model`; with --base-url, the server's own name for it
    #[arg(long, short)]
    pub(crate) model: Option<String>,
    /// A server that speaks Chat Completions; it gets CUSTOM_API_KEY, if that is set
    #[arg(long, value_name = "URL")]
    pub(crate) base_url: Option<String>,
    /// Create or continue the session with this id
    #[arg(long, short, value_name = "ID")]
    pub(crate) session: Option<String>,
    /// How often a failed request is repeated
    #[arg(long, value_name = "N")]
    pub(crate) max_retries: Option<u32>,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run one turn, and print the answer
    #[command(
        after_help = "Exits with 0 if the turn is completed, 2 for bad usage or config, 3 if it waits for approval, and 1 otherwise."
    )]
    Run(Run),
    /// Serve the web UI and the API for this folder, and print their address
    Serve(Serve),
    /// Serve an editor over the Agent Client Protocol, on stdin and stdout
    Acp(AgentOptions),
    /// List, read and manage sessions
    #[command(subcommand)]
    Sessions(Sessions),
    /// Show and check the config
    #[command(subcommand)]
    Config(Config),
    /// Start the plugins, and show what they do
    Plugins {
        #[command(subcommand)]
        view: Option<View>,
    },
    /// Let this folder's .dsh/patch.yml, hooks and .mcp.json take effect; they can run any program
    Trust {
        /// Take that back
        #[arg(long)]
        revoke: bool,
    },
    /// Check the config, the keys and the sandbox
    Doctor,
    /// Print a completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub(crate) struct Run {
    /// Piped input is added to it. With neither, the session's unfinished turn goes on
    pub(crate) prompt: Option<String>,
    /// Print each event as a line of JSON, in place of the answer
    #[arg(long)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) agent: AgentOptions,
}

#[derive(Args)]
pub(crate) struct Serve {
    /// The default is 7340; 0 takes any that is free
    #[arg(long, value_name = "N")]
    pub(crate) port: Option<u16>,
    /// The address to listen on
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    pub(crate) bind: std::net::IpAddr,
    /// A name by which it may be reached, besides loopback; give it again for more
    #[arg(long, value_name = "NAME")]
    pub(crate) allow_host: Vec<String>,
    #[command(flatten)]
    pub(crate) agent: AgentOptions,
}

#[derive(Subcommand)]
pub(crate) enum Sessions {
    /// List them, newest first
    List {
        #[arg(long, default_value_t = 50, value_name = "N")]
        limit: usize,
    },
    /// Print one as a transcript
    Show {
        id: String,
        /// Print as JSON exactly what the model got at this step, counted from 1 through the session
        #[arg(long, value_name = "N")]
        step: Option<usize>,
    },
    /// Print the messages that its model would see now, as JSON
    Messages { id: String },
    /// Find the messages that have a text, in any letter case
    Search { text: String },
    /// Copy one, and print the new id
    Fork {
        id: String,
        /// Only up to the event with this number, as `show` prints it
        #[arg(long, value_name = "SEQ")]
        at: Option<u64>,
    },
    /// Approve the call that one waits on, or answer its question, and go on with its turn
    Approve {
        id: String,
        /// Which, if there are several
        #[arg(long, value_name = "ID")]
        ask: Option<String>,
        /// Refuse it, for this reason
        #[arg(long, value_name = "REASON")]
        reject: Option<String>,
        /// The answer to a question
        #[arg(long, value_name = "TEXT", conflicts_with = "reject")]
        reply: Option<String>,
        /// The server, if the session was made with one
        #[arg(long, value_name = "URL")]
        base_url: Option<String>,
    },
    /// Check that today's config would make the same requests; no model or tool runs
    Replay {
        id: String,
        /// Run hooks, as a session that had any needs
        #[arg(long)]
        hooks: bool,
    },
    /// Check that the logs of these sessions, or of all, are whole and consistent
    Verify { ids: Vec<String> },
    /// Write one to a new file, with its attachments
    Export { id: String, file: PathBuf },
    /// Read an export or a DeepSeek Harness log, and print the new id
    Import {
        file: PathBuf,
        /// The id to give it
        #[arg(long)]
        id: Option<String>,
        /// The preset that it goes on with; by default its own, or `standard`
        #[arg(long, value_name = "NAME")]
        preset: Option<String>,
    },
    /// Remove one for good
    Delete { id: String },
}

#[derive(Subcommand)]
pub(crate) enum Config {
    /// Print the rows, each with the layer that it came from
    Dump,
    /// Check names and fields, and start nothing
    Check,
    /// Print the JSON Schema of rows
    Schema,
    /// Print the TypeScript declarations for script plugins
    Types,
}

#[derive(Subcommand)]
pub(crate) enum View {
    /// The plugins that run, with their effects (the default)
    Tree,
    /// Why a row runs, or doesn't
    Why { row: String },
    /// Who listens to each event
    Events,
}
