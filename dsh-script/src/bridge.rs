//! Between a script's messages and the calls that its tool makes for it.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, UNIX_EPOCH};

use dsh_core::code::Message;
use dsh_core::prelude::{Context, ToolOutput};
use dsh_core::session::{Block, Failure, Log, ToolCall};
use dsh_core::tool::{Call, InnerCalls};

const MAX_SHOWN_IMAGES: usize = 20;

/// In milliseconds since 1970.
pub(crate) fn now(ctx: &Context) -> u64 {
    ctx.runtime().now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

/// What a script has returned, as the model sees it: a string as it is, and anything else as JSON.
pub(crate) fn text_of(json: String) -> String {
    if json.starts_with('"') { serde_json::from_str(&json).unwrap_or(json) } else { json }
}

pub(crate) struct Bridge {
    call: Call,
    pub(crate) calls: InnerCalls,
    /// The script's id for each number.
    open: HashMap<u32, u32>,
    /// The ids of the timers that it waits for.
    timers: HashSet<u32>,
    queued: usize,
    /// Those that tools have returned, each with the mark that the script got in its place.
    images: Vec<(String, Block)>,
}

impl Bridge {
    pub(crate) fn new(call: &Call, tools: &[String]) -> Result<Self, Failure> {
        let (calls, (open, timers, queued, images)) =
            (InnerCalls::new(call, tools)?, Default::default());
        Ok(Self { call: call.clone(), calls, open, timers, queued, images })
    }

    pub(crate) fn start(
        &mut self,
        id: u32,
        tool: String,
        arguments: String,
    ) -> Result<(), Failure> {
        self.open.insert(self.calls.start(&tool, arguments)?, id);
        self.queued += 1;
        Ok(())
    }

    pub(crate) fn wait(&mut self, id: u32, delay: Duration) -> Result<(), Failure> {
        self.open.insert(self.calls.wait(delay)?, id);
        self.timers.insert(id);
        Ok(())
    }

    pub(crate) fn clear(&mut self, timer: u32) {
        self.timers.remove(&timer);
    }

    pub(crate) fn has_timers(&self) -> bool {
        !self.timers.is_empty()
    }

    /// The next reply for the script, and its time.
    pub(crate) async fn next(&mut self) -> Result<Option<(Message, u64)>, Failure> {
        let Some(returned) = self.calls.next().await? else { return Ok(None) };
        let (id, mut output) =
            (self.open.remove(&returned.number).unwrap_or_default(), returned.output);
        self.clear(id);
        for block in output.content.iter_mut().filter(|it| matches!(it, Block::Image(_))) {
            let mark = format!("[image {}]", self.images.len() + 1);
            self.images.push((mark.clone(), std::mem::replace(block, format!("\n{mark}").into())));
        }
        let result = output
            .error
            .clone()
            .map_or_else(|| Ok(output.to_json()), |code| Err(Failure::new(code, output.text())));
        Ok(Some((Message::Reply { id, result }, returned.time)))
    }

    /// Adds the images whose marks `output` has and, to a failure, what had been done.
    pub(crate) async fn finish(self, mut output: ToolOutput) -> ToolOutput {
        let text = if self.images.is_empty() { String::new() } else { output.text() };
        let marked = self.images.into_iter().filter(|(mark, _)| text.contains(mark));
        let mut marked = marked.map(|(_, image)| image);
        output.content.extend(marked.by_ref().take(MAX_SHOWN_IMAGES));
        output
            .content
            .extend(marked.next().map(|_| "\nOnly the first 20 images are shown.".into()));
        let mut output = self.calls.finish(output).await;
        if output.error.is_some() && self.queued > 0 {
            let name = |it: &ToolCall| format!("{} {:.100}", it.name, it.arguments);
            let account = |log: &Log| log.account_of(self.call.id(), self.queued, name);
            output.content.extend(self.call.agent().session().read(account).map(Block::from));
        }
        output
    }
}
