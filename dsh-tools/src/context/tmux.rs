use std::time::Duration;

use dsh_core::cordis::Plugin;
use dsh_core::prelude::*;
use dsh_core::world::{Command, Processes};

use super::{Opening, Place, add_to_steps, restate, tagged};

const FORMAT: &str = "session #{session_name}, window #{window_index} (#{window_name}), pane #{pane_index} \
                      (#{pane_id}) of #{window_panes}, layout #{window_layout}";

/// Plugin: tells the model at the start of a turn which tmux pane it runs in, if that has changed. Outside tmux it
/// says nothing. It asks `tmux` in the world that it is mounted in.
#[derive(Debug, Clone)]
#[must_use = "it does nothing until it is mounted"]
pub struct TmuxContext(Option<(String, String)>);

impl TmuxContext {
    /// For the pane that this process runs in.
    pub fn from_env() -> Self {
        let socket =
            std::env::var("TMUX").ok().and_then(|it| Some(it.rsplitn(3, ',').last()?.to_owned()));
        Self(socket.zip(std::env::var("TMUX_PANE").ok()))
    }

    /// For a pane, such as `%0`, of the server at `socket`.
    pub fn pane(socket: impl Into<String>, pane: impl Into<String>) -> Self {
        Self(Some((socket.into(), pane.into())))
    }
}

impl Plugin for TmuxContext {
    type Params = Inject<dyn Processes>;

    async fn setup(&self, ctx: Context, processes: Inject<dyn Processes>) -> Result<()> {
        let Some((socket, pane)) = &self.0 else { return Ok(()) };
        let command =
            Command::new("tmux").args(["-S", socket, "display-message", "-p", "-t", pane, FORMAT]);
        add_to_steps(&ctx, Place::Tmux, move |Opening { agent, is_first, .. }| async move {
            if !is_first {
                return Ok(None);
            }
            let patience = agent.context().runtime().sleep(Duration::from_secs(2));
            let asked =
                async { processes.spawn(command).await?.finish_or_stop(b"", patience).await };
            // A server that has gone is no reason to fail a turn.
            let place = asked.await.ok().filter(|it| it.code == 0 && !it.stopped);
            Ok(place.and_then(|it| {
                restate(
                    &agent,
                    "tmux",
                    "",
                    tagged("location", "tmux", &format!("{:.1000}", it.stdout)),
                )
            }))
        });
        Ok(())
    }

    fn name(&self) -> &str {
        "tmux_context"
    }
}
