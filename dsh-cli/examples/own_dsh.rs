//! A team's own `dsh`, which has one more tool. Try `cargo run -p dsh-cli --example own_dsh -- config dump`.

use dsh_core::prelude::*;

/// Says who is on call.
#[tool(read_only)]
async fn on_call() -> &'static str {
    "The platform team."
}

async fn team_tools(ctx: Context, tools: Inject<dsh_core::tool::Tools>) -> Result<()> {
    Ok(tools.register(&ctx, on_call).map(drop)?)
}

fn main() -> std::process::ExitCode {
    let ours = dsh_core::config::Catalogue::new().plugin("team_tools", team_tools);
    let ours = ours.bundle("team", "- { id: standard, insert: [{ name: team_tools }] }");
    dsh_cli::Program::new().catalogue(ours).bundle("team").run()
}
