//! Serving the Agent Client Protocol, by which editors drive an agent.

mod conversation;
mod updates;

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use agent_client_protocol::v1::ConnectionTo;
use agent_client_protocol::v1::schema::{
    CancelNotification, InitializeRequest, LoadSessionRequest, McpServer, NewSessionRequest,
    PromptRequest, SessionId,
};
use agent_client_protocol::{
    self as acp, Client, Stdio, on_receive_notification, on_receive_request,
};
use conversation::Conversation;
use dsh_core::cordis::BoxFuture;
use dsh_core::prelude::*;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;

type Responder<T> = acp::Responder<T, acp::V1>;
type Open = dyn Fn(Opening) -> BoxFuture<'static, Result<Agent>> + Send + Sync;

/// Serves agents to an editor, such as Zed: new and loaded sessions, streamed replies, tool calls, plans, permission
/// requests, slash commands and cancel.
///
/// ```no_run
/// use dsh_core::prelude::*;
/// use dsh_server::{AcpService, Opening};
///
/// #[tokio::main]
/// async fn main() -> Result<()> {
///     let harness = Harness::builder().plugin(Preset::new("helper").model("deepseek/deepseek-flash")).start().await?;
///     let own = harness.clone();
///     let open = move |opening: Opening| async move {
///         Ok(match opening.session {
///             Some(id) => own.resume(id).await?,
///             None => own.preset("helper").cwd(opening.cwd.to_string_lossy()).create().await?,
///         })
///     };
///     AcpService::new(open).serve_stdio().await?;
///     Ok(harness.shutdown().await?)
/// }
/// ```
#[derive(Clone)]
pub struct AcpService {
    open: Arc<Open>,
    conversations: Arc<Mutex<HashMap<String, Arc<Conversation>>>>,
}

/// The session that an editor asks for.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Opening {
    /// The one to load, or `None` for a new one.
    pub session: Option<String>,
    /// The project's folder.
    pub cwd: PathBuf,
    /// The MCP servers that the editor offers.
    pub servers: Vec<ToolServer>,
}

/// An MCP server that is started as a program.
#[derive(Clone)]
#[non_exhaustive]
pub struct ToolServer {
    /// Its name.
    pub name: String,
    /// The program.
    pub command: PathBuf,
    /// Its arguments.
    pub args: Vec<String>,
    /// Its variables, which may hold keys.
    pub env: Vec<(String, String)>,
}

impl fmt::Debug for ToolServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ToolServer").field(&self.name).finish()
    }
}

impl fmt::Debug for AcpService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AcpService").finish_non_exhaustive()
    }
}

fn failed(why: impl fmt::Display) -> acp::Error {
    acp::Error::new(-32603, why.to_string())
}

/// The protocol's type for what is written here as its JSON.
fn typed<T: DeserializeOwned>(json: Value) -> acp::Result<T> {
    serde_json::from_value(json).map_err(failed)
}

impl AcpService {
    /// `open` makes or resumes the agent of each session. Its error is shown in the editor.
    pub fn new<Fut>(open: impl FnOnce(Opening) -> Fut + Clone + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Result<Agent>> + Send + 'static,
    {
        Self {
            open: Arc::new(move |opening| Box::pin(open.clone()(opening))),
            conversations: Arc::default(),
        }
    }

    async fn begin(
        &self,
        client: &ConnectionTo<Client>,
        session: Option<String>,
        cwd: PathBuf,
        servers: Vec<McpServer>,
    ) -> acp::Result<Arc<Conversation>> {
        let servers = servers.into_iter().map(|server| match server {
            McpServer::Stdio(it) => {
                let env = it.env.into_iter().map(|it| (it.name, it.value)).collect();
                Ok(ToolServer { name: it.name, command: it.command, args: it.args, env })
            }
            _ => Err(failed("only MCP servers that are started as programs can be used")),
        });
        let servers = servers.collect::<acp::Result<_>>()?;
        let known = session.as_ref().and_then(|id| self.conversations.lock().get(id).cloned());
        let conversation = match known {
            Some(known) => known,
            None => {
                let agent = (self.open)(Opening { session, cwd, servers }).await.map_err(failed)?;
                Conversation::start(
                    agent.local().ok_or_else(|| failed("the agent is in another process"))?,
                    client.clone(),
                )?
            }
        };
        self.conversations.lock().insert(conversation.agent.id().to_string(), conversation.clone());
        Ok(conversation)
    }

    fn find(&self, id: &SessionId) -> acp::Result<Arc<Conversation>> {
        self.conversations.lock().get(&*id.0).cloned().ok_or_else(|| {
            acp::Error::new(-32602, "that session is not open; make or load it first")
        })
    }

    /// Serves one editor on this process's input and output, until it hangs up.
    ///
    /// # Errors
    /// If the connection fails.
    pub async fn serve_stdio(&self) -> Result<()> {
        let [for_new, for_load, for_prompt] = [(); 3].map(|()| self.clone());
        let initialize = async |_: InitializeRequest, responder: Responder<_>, _| {
            responder.respond_with_result(typed(json!({
                "protocolVersion": 1,
                "agentInfo": { "name": "dsh", "version": env!("CARGO_PKG_VERSION") },
                "agentCapabilities": { "loadSession": true, "promptCapabilities": { "image": true, "embeddedContext": true } },
            })))
        };
        // Each has a task of its own, since no other message is read while a handler runs.
        let new = async move |request: NewSessionRequest,
                              responder: Responder<_>,
                              client: ConnectionTo<Client>| {
            let (service, own) = (for_new.clone(), client.clone());
            client.spawn(async move {
                let begun = service.begin(&own, None, request.cwd, request.mcp_servers).await;
                responder.respond_with_result(
                    begun.clone().and_then(|it| typed(json!({ "sessionId": it.agent.id() }))),
                )?;
                begun.map_or(Ok(()), |it| it.offer_commands())
            })
        };
        let load = async move |request: LoadSessionRequest,
                               responder: Responder<_>,
                               client: ConnectionTo<Client>| {
            let (service, own) = (for_load.clone(), client.clone());
            client.spawn(async move {
                let begun = service
                    .begin(
                        &own,
                        Some(request.session_id.to_string()),
                        request.cwd,
                        request.mcp_servers,
                    )
                    .await;
                responder.respond_with_result(
                    begun.clone().and_then(|it| it.replay()).and_then(|()| typed(json!({}))),
                )?;
                let Ok(conversation) = begun else { return Ok(()) };
                conversation.offer_commands()?;
                conversation.ask_again().await;
                Ok(())
            })
        };
        let prompt = async move |request: PromptRequest,
                                 responder: Responder<_>,
                                 client: ConnectionTo<Client>| {
            // Begun here, so that a cancel which follows at once finds it.
            let turn = for_prompt.find(&request.session_id).map(|it| it.prompt(request.prompt));
            client.spawn(async move {
                let reason = async { turn?.await }.await;
                responder
                    .respond_with_result(reason.and_then(|it| typed(json!({ "stopReason": it }))))
            })
        };
        let cancel = async |note: CancelNotification, _| {
            if let Ok(conversation) = self.find(&note.session_id) {
                conversation.cancel().await;
            }
            Ok(())
        };
        let served = acp::Agent
            .v1()
            .name("dsh")
            .on_receive_request(initialize, on_receive_request!())
            .on_receive_request(new, on_receive_request!())
            .on_receive_request(load, on_receive_request!())
            .on_receive_request(prompt, on_receive_request!())
            .on_receive_notification(cancel, on_receive_notification!())
            .connect_with(Stdio::new(), async |client: ConnectionTo<Client>| {
                client.incoming_closed().await;
                Ok(())
            })
            .await;
        self.conversations.lock().clear();
        // An editor may close our output first. The library keeps only the text of that error.
        Ok(served.or_else(|error| {
            if error.to_string().contains("Broken pipe") { Ok(()) } else { Err(error) }
        })?)
    }
}
