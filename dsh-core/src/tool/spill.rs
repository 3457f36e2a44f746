//! Output that is too long for the history. The store keeps it, and the model can read it in pages.

use std::collections::HashMap;

use cordis::Result;
use dsh_session::event::{Attachment, Content};
use dsh_session::{Block, CallId, ErrorCode, Failure, LogEvent, Projection, Record, Session};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Tool, ToolOutput};
use crate::LocalAgent;

pub(crate) const READER: &str = "read_output";
const PREFIX: &str = "output/";
const PAGE_BYTES: usize = 20_000;

/// The call whose output `attachment` is.
pub(crate) fn spilled_by(attachment: &Attachment) -> Option<CallId> {
    attachment.name.strip_prefix(PREFIX).map(Into::into)
}

/// The sequence number of each call's spilled output.
#[derive(Default)]
struct Spills(HashMap<CallId, u64>);

impl Projection for Spills {
    fn apply(&mut self, record: &Record) {
        if let LogEvent::Attachment(attachment) = &record.event {
            self.0.extend(spilled_by(attachment).map(|call| (call, record.seq)));
        }
    }
}

pub(super) fn has_spills(session: &Session) -> bool {
    session.project(|Spills(all)| !all.is_empty())
}

fn way_to_read(call: &CallId, offset: usize) -> String {
    let arguments = serde_json::json!({ "call": call, "offset": offset });
    format!("[To read on, call {READER} with {arguments}.]")
}

impl ToolOutput {
    /// If it has more than `limit` bytes of text, attaches that to the session and keeps its two ends.
    pub(super) fn spill(&mut self, session: &Session, call: &CallId, limit: usize) {
        let len: usize = self.content.iter().filter_map(Block::as_text).map(str::len).sum();
        let shown = self.shown.take().filter(|shown| *shown < len);
        if len <= limit && shown.is_none() {
            return;
        }
        let text = self.text();
        let kept = &text[..text.floor_char_boundary(Attachment::MAX_BYTES as usize)];
        let attachment = Attachment::text(format!("{PREFIX}{call}"), kept);
        // If this fails, so does the result, which reports it.
        session.append(LogEvent::Attachment(attachment.into())).ok();

        let gap = |left_out| format!("\n[{left_out} bytes left out]\n");
        let room = limit.saturating_sub(gap(len).len() + 1 + way_to_read(call, len).len());
        let (head, tail) = shown.map_or((room - room / 4, room / 4), |shown| (shown.min(room), 0));
        let (head, tail) = (text.floor_char_boundary(head), text.ceil_char_boundary(len - tail));
        // The way comes last, where pruning keeps it.
        let cut = [&text[..head], &gap(tail - head), &text[tail..], "\n", &way_to_read(call, head)];
        self.content.retain(|block| block.as_text().is_none());
        self.content.insert(0, cut.concat().into());
    }
}

#[derive(Deserialize, JsonSchema)]
struct Page {
    /// The id of the call.
    call: String,
    /// The byte to start at. The default is 0.
    offset: Option<usize>,
    /// The most bytes to read, up to 20000.
    limit: Option<usize>,
}

pub(super) fn reader() -> Tool {
    let description = "Reads part of an earlier tool result that was too long to show whole.";
    Tool::new(READER, description, read).read_only().max_output(usize::MAX)
}

async fn read(Page { call, offset, limit }: Page, agent: LocalAgent) -> Result<String> {
    let (call, session) = (CallId::from(call), agent.session());
    let unknown = || Failure::new(ErrorCode::InvalidArgs, "No output was kept for that call.");
    let seq = session.project(|Spills(all)| all.get(&call).copied()).ok_or_else(unknown)?;
    let Some(Content::Text(text)) = session.attachment(seq).await?.content else {
        return Err(unknown().into());
    };
    let start = text.floor_char_boundary(offset.unwrap_or(0));
    let end = text.ceil_char_boundary(start + limit.unwrap_or(PAGE_BYTES).clamp(1, PAGE_BYTES));
    let rest = match text.len() - end {
        0 => format!("[That is the end of the {} bytes that were kept.]", text.len()),
        left => format!("[{left} bytes follow.] {}", way_to_read(&call, end)),
    };
    Ok(format!("{}\n{rest}", &text[start..end]))
}
