//! Serves the coding tools over MCP on its input and output, with the current folder as their sandboxed workspace.

use dsh_core::prelude::*;
use dsh_server::McpService;

#[tokio::main]
async fn main() -> Result<()> {
    let tools =
        Preset::new("tools").world(dsh_providers::local_world(".")).plugin(dsh_tools::coding_tools);
    let harness = Harness::builder().plugin(tools).start().await?;
    McpService::new(harness.preset("tools")).await?.serve_stdio().await?;
    Ok(harness.shutdown().await?)
}
