use dsh_core::prelude::*;
use dsh_core::sandbox::{Mode, Sandbox};
use dsh_core::system_prompt::SystemPrompt;
use dsh_core::world::Fs;

/// Plugin: tells the model where it works and what its sandbox allows, and again when that changes.
pub async fn sandbox_context(
    ctx: Context,
    prompt: Inject<SystemPrompt>,
    sandbox: Inject<Sandbox>,
) -> Result<()> {
    prompt.fact(&ctx, "sandbox", move |agent| {
        let Some(fs) = agent.context().get::<dyn Fs>() else { return String::new() };
        let root = fs.places().workspace.join(agent.header().cwd.as_deref().unwrap_or_default());
        let mode = sandbox.mode(agent);
        let allows = match mode {
            Mode::ReadOnly => "Only $TMPDIR can be changed.",
            Mode::WorkspaceWrite => {
                "Only the workspace and $TMPDIR can be changed, and not `.git` or `.dsh`."
            }
            Mode::FullAccess => "Nothing is restricted.",
        };
        let network = if sandbox.has_network(agent) {
            ""
        } else {
            " Commands have no network, and each has its own localhost."
        };
        format!(
            "The workspace is {}. The sandbox is `{mode}`. {allows}{network}",
            root.components().as_path().display()
        )
    })?;
    Ok(())
}
