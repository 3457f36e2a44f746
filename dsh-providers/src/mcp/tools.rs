//! A server's tools and resources, as tools of ours.

use dsh_core::prelude::*;
use dsh_core::session::{ErrorCode, Failure};
use dsh_core::tool::legal_name;
use rmcp::model::{CallToolRequestParams, ReadResourceRequestParams};
use rmcp::{Peer, RoleClient, ServiceError};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::connect::Connection;
use super::{McpServer, content};

const MAX_PAGES: usize = 100;
const MAX_TOOLS: usize = 1000;

#[derive(Deserialize, JsonSchema)]
#[schemars(crate = "dsh_core::schemars")]
struct Resource {
    /// The resource's URI.
    uri: String,
}

impl Connection {
    /// Dropping a request tells the server to cancel it.
    async fn ask<T: Serialize, Fut>(
        &self,
        call: &Call,
        request: impl FnOnce(Peer<RoleClient>) -> Fut,
    ) -> Result<Value>
    where
        Fut: Future<Output = Result<T, ServiceError>>,
    {
        let unknown = "It may have done part of the work, so check before you try again.";
        let answer = call
            .cancellation()
            .until_cancelled(self.signals.lost.until_cancelled(request(self.peer.clone())));
        let why = match answer.await {
            Some(Some(Ok(result))) => {
                let mut result = serde_json::to_value(result)?;
                self.signals.secrets.lock().redact_result(&mut result);
                return Ok(result);
            }
            None => {
                return Err(Failure::new(
                    ErrorCode::Aborted,
                    format!("The server was told to cancel. {unknown}"),
                )
                .into());
            }
            Some(Some(Err(ServiceError::McpError(error)))) => {
                format!("The MCP server refused: {}", error.message)
            }
            Some(Some(Err(error))) => {
                self.signals.look_again.notify_one();
                format!("The MCP server gave no result ({error}). {unknown}")
            }
            Some(None) => format!("The MCP server has gone. {unknown}"),
        };
        Err(self.signals.secrets.lock().redact_error(why).into())
    }
}

pub(super) async fn list(connection: &Connection, server: &McpServer) -> Result<Vec<Tool>> {
    let capabilities =
        connection.peer.peer_info().map(|info| info.capabilities.clone()).unwrap_or_default();
    let mut tools = Vec::new();
    if capabilities.tools.is_some() {
        let listed = connection.peer.list_all_tools_with_max_pages(MAX_PAGES).await?.items;
        if listed.len() > MAX_TOOLS {
            return Err(format!("it has more than {MAX_TOOLS}").into());
        }
        tools.extend(
            listed
                .into_iter()
                .map(|tool| (tool.name.to_string(), remote(connection.clone(), server, tool))),
        );
    }
    if capabilities.resources.is_some() {
        tools.extend(resources(connection, &server.name));
    }
    let guard = |(name, tool): (String, Tool)| {
        let tool = tool.timeout(server.timeout);
        if server.allowed.as_ref().is_none_or(|allowed| allowed.contains(&name)) {
            return tool;
        }
        let reason =
            format!("it goes to the MCP server `{}`, which is outside the sandbox", server.name);
        tool.policy(move |_| async { Ok(Verdict::Ask(reason)) })
    };
    Ok(tools.into_iter().filter(|(name, _)| !server.left_out.contains(name)).map(guard).collect())
}

/// Its annotations are the server's own claims, so none makes it read-only, parallel or safe to repeat.
fn remote(connection: Connection, server: &McpServer, tool: rmcp::model::Tool) -> Tool {
    let mut schema = Map::clone(&tool.input_schema);
    schema.entry("type").or_insert("object".into());
    schema.entry("properties").or_insert(json!({}));
    let (name, description) =
        (legal_name(&format!("mcp__{}__{}", server.name, tool.name)), tool.description);
    let own_name = tool.name;
    let body = move |arguments: Map<String, Value>, call: Call| async move {
        let request = CallToolRequestParams::new(own_name).with_arguments(arguments);
        Ok(content::of_result(
            &connection.ask(&call, |peer| async move { peer.call_tool(request).await }).await?,
        ))
    };
    Tool::from_schema(name, description.unwrap_or_default(), schema.into(), body)
}

/// Their names begin otherwise than those of any server's own tools.
fn resources(connection: &Connection, server: &str) -> [(String, Tool); 2] {
    let (lister, reader) = (connection.clone(), connection.clone());
    let list = move |_: NoArgs, call: Call| async move {
        let both = |peer: Peer<RoleClient>| async move {
            let resources = peer.list_all_resources_with_max_pages(MAX_PAGES).await?.items;
            let templates = peer.list_all_resource_templates_with_max_pages(MAX_PAGES).await;
            Ok(json!({ "resources": resources, "templates": templates.map(|it| it.items).ok() }))
        };
        Ok(content::of_listing(&lister.ask(&call, both).await?))
    };
    let read = move |Resource { uri }, call: Call| async move {
        let read = |peer: Peer<RoleClient>| async move {
            peer.read_resource(ReadResourceRequestParams::new(uri)).await
        };
        Ok(content::of_resource(&reader.ask(&call, read).await?))
    };
    let name = |what| legal_name(&format!("mcp_{what}__{server}"));
    let (lists, reads) =
        (format!("Lists the resources of `{server}`."), format!("Reads a resource of `{server}`."));
    [
        ("resources/list".into(), Tool::new(name("list_resources"), lists, list)),
        ("resources/read".into(), Tool::new(name("read_resource"), reads, read)),
    ]
}
