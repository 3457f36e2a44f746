//! The protocol's requests.

use std::sync::Arc;
use std::time::Duration;

use dsh_core::prelude::*;
use dsh_core::session::{Block, ErrorCode, Image, ToolResult, ToolSchema};
use dsh_core::tool::Tools;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities,
    ServerConfig, SubscriptionFilter,
};
use rmcp::service::{NotificationContext, RequestContext, SubscriptionContext};
use rmcp::{ErrorData, RoleServer, ServerHandler};

use super::caller::Wanted;

/// How often the tools are compared with those that a client knows of.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Handler(pub(super) LocalAgent);

impl Handler {
    fn tools(&self) -> Vec<Arc<ToolSchema>> {
        self.0.context().get::<Tools>().map(|tools| tools.offered(&self.0)).unwrap_or_default()
    }

    /// Calls `tell` at each change of the tools, for as long as `is_open` holds.
    async fn watch<Fut: Future>(&self, is_open: impl Fn() -> bool, tell: impl Fn() -> Fut) {
        let mut known = self.tools();
        while self.0.context().sleep(LOOK_AGAIN).await.is_ok() && is_open() {
            let now = self.tools();
            if std::mem::replace(&mut known, now) != known {
                tell().await;
            }
        }
    }
}

fn content(ToolResult { content, is_error, .. }: ToolResult) -> CallToolResult {
    let block = |block| match block {
        Block::Image(Image::Inline { media_type, data }) => {
            Some(ContentBlock::image(data, media_type))
        }
        Block::Image(Image::Url { url }) => {
            Some(ContentBlock::text(format!("[An image at {url}]")))
        }
        other => other.as_text().map(ContentBlock::text),
    };
    let blocks = content.into_iter().filter_map(block).collect();
    if is_error { CallToolResult::error(blocks) } else { CallToolResult::success(blocks) }
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        let capabilities =
            ServerCapabilities::builder().enable_tools().enable_tool_list_changed().build();
        ServerConfig::new(capabilities)
            .with_server_info(Implementation::new("dsh", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let describe = |tool: Arc<ToolSchema>| {
            let schema = tool.parameters.as_object().cloned().unwrap_or_default();
            rmcp::model::Tool::new(tool.name.clone(), tool.description.clone(), schema)
        };
        Ok(ListToolsResult::with_all_items(self.tools().into_iter().map(describe).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let failed = |why: &dyn std::fmt::Display| {
            ErrorData::internal_error(format!("the call has no result: {why}"), None)
        };
        let wanted =
            Wanted { name: request.name.into(), arguments: request.arguments.unwrap_or_default() };
        let mut run = self.0.run(serde_json::to_string(&wanted).map_err(|error| failed(&error))?);
        let (mut returned, mut reports) = (None, 0.0);
        // It ends only once the result is durable.
        while let Some(event) = context.ct.run_until_cancelled(run.next()).await.flatten() {
            match event {
                RunEvent::ToolResult { result, error, .. } => returned = Some((result, error)),
                RunEvent::ToolProgress(progress)
                    if let Some(token) = context.meta.get_progress_token() =>
                {
                    reports += 1.0;
                    let report =
                        ProgressNotificationParam::new(token, reports).with_message(progress.text);
                    context.peer.notify_progress(report).await.ok();
                }
                _ => {}
            }
        }
        if context.ct.is_cancelled() {
            run.cancel();
        }
        match (run.await, returned) {
            (_, Some((result, Some(ErrorCode::UnknownTool)))) => {
                Err(ErrorData::invalid_params(result.text(), None))
            }
            (_, Some((result, _))) => Ok(content(result).into()),
            (Ok(outcome), None) => Err(failed(&json!(outcome.reason))),
            (Err(error), None) => Err(failed(&error)),
        }
    }

    async fn on_initialized(&self, context: NotificationContext<RoleServer>) {
        let (own, peer) = (self.clone(), context.peer);
        let watch = async move {
            own.watch(|| !peer.is_transport_closed(), || peer.notify_tool_list_changed()).await
        };
        self.0.context().spawn(watch).label("tell an MCP client of changes");
    }

    fn accepted_subscription_filter(&self, _: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        Some(SubscriptionFilter::builder().tools_list_changed().build())
    }

    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        let watch = self.watch(|| true, || context.sink().notify_tool_list_changed());
        context.request_context().ct.run_until_cancelled(watch).await;
        Ok(())
    }
}
