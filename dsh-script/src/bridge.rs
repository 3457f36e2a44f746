//! Between a script's messages and the calls that its tool makes for it.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, UNIX_EPOCH};

use dsh_core::code::Message;
use dsh_core::prelude::{Context, ToolOutput};
use dsh_core::session::{Block, Failure};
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
    pub(crate) calls: InnerCalls,
    /// For each number, the script's id and the tool.
    open: HashMap<u32, (u32, Option<String>)>,
    succeeded: BTreeMap<String, usize>,
    /// Those that tools have returned, each with the mark that the script got in its place.
    images: Vec<(String, Block)>,
}

impl Bridge {
    pub(crate) fn new(call: &Call, tools: &[String]) -> Result<Self, Failure> {
        let calls = InnerCalls::new(call, tools)?;
        Ok(Self { calls, open: HashMap::new(), succeeded: BTreeMap::new(), images: Vec::new() })
    }

    pub(crate) fn start(
        &mut self,
        id: u32,
        tool: String,
        arguments: String,
    ) -> Result<(), Failure> {
        self.open.insert(self.calls.start(&tool, arguments)?, (id, Some(tool)));
        Ok(())
    }

    pub(crate) fn wait(&mut self, id: u32, delay: Duration) -> Result<(), Failure> {
        self.open.insert(self.calls.wait(delay)?, (id, None));
        Ok(())
    }

    /// The next reply for the script, and its time.
    pub(crate) async fn next(&mut self) -> Result<Option<(Message, u64)>, Failure> {
        let Some(returned) = self.calls.next().await? else { return Ok(None) };
        let ((id, tool), mut output) =
            (self.open.remove(&returned.number).unwrap_or_default(), returned.output);
        for block in output.content.iter_mut().filter(|it| matches!(it, Block::Image(_))) {
            let mark = format!("[image {}]", self.images.len() + 1);
            self.images.push((mark.clone(), std::mem::replace(block, format!("\n{mark}").into())));
        }
        let result = match output.error.clone() {
            Some(code) => Err(Failure::new(code, output.text())),
            None => {
                tool.into_iter().for_each(|tool| *self.succeeded.entry(tool).or_default() += 1);
                Ok(output.to_json())
            }
        };
        Ok(Some((Message::Reply { id, result }, returned.time)))
    }

    /// For a script that has failed, so that the model doesn't do its work again.
    pub(crate) fn account(&self) -> String {
        let done =
            Vec::from_iter(self.succeeded.iter().map(|(tool, count)| format!("{tool} ({count})")));
        let done = (!done.is_empty())
            .then(|| format!("\nThese calls had succeeded: {}.", done.join(", ")));
        let open = self.open.values().filter(|(_, tool)| tool.is_some()).count();
        let open = (open > 0).then(|| {
            format!("\nOther calls ({open}) had not returned, and may or may not have run.")
        });
        done.into_iter().chain(open).collect()
    }

    /// Adds the images whose marks `output` has.
    pub(crate) async fn finish(self, mut output: ToolOutput) -> ToolOutput {
        let text = if self.images.is_empty() { String::new() } else { output.text() };
        let marked = self.images.into_iter().filter(|(mark, _)| text.contains(mark));
        let mut marked = marked.map(|(_, image)| image);
        output.content.extend(marked.by_ref().take(MAX_SHOWN_IMAGES));
        output
            .content
            .extend(marked.next().map(|_| "\nOnly the first 20 images are shown.".into()));
        self.calls.finish(output).await
    }
}
