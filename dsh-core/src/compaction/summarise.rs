use std::sync::Arc;

use cordis::Result;
use dsh_session::event::{Finish, Replacement};
use dsh_session::{ErrorCode, History, Message};

use super::{Job, Strategy, estimate_tokens};

const MAX_SUMMARY_TOKENS: u32 = 8_192;

const INSTRUCTION: &str = "\
The conversation above is about to be replaced by your summary of it. Write what you would need to \
carry on with no other record: what was asked and any constraints, what was done and found, names, \
paths and values that matter, and what remains. Include all that an earlier summary says. Call no \
tool, and answer with the summary alone.";

/// A [`Strategy`] that has the agent's model summarise the oldest part of the history.
///
/// The request keeps the conversation's own system prompt and tools, so that the provider's cache
/// serves it. If it is itself too long, it is made again for half as much.
#[derive(Debug, Clone, Copy, Default)]
pub struct Summarise;

#[cordis::service]
impl Strategy for Summarise {
    fn name(&self) -> &str {
        "summarise"
    }

    async fn plan(&self, job: &Job) -> Result<Vec<Replacement>> {
        let mut cut = first_kept(&job.history, job.keep_tokens);
        // Summarising a summary alone would only lose detail.
        let earlier = job.history.get(0).is_some_and(|first| is_summary(first));
        while cut > usize::from(earlier) {
            let last_header = job.agent.session().read(|log| log.request_header().cloned());
            let request = job.agent.side("summary").history(0..cut).header(|header| {
                last_header.inspect(|last| header.clone_from(last));
                header.settings.max_tokens = Some(MAX_SUMMARY_TOKENS);
                header.settings.stop.clear();
            });
            let reply = match request.message(Message::context(SOURCE, INSTRUCTION)).await {
                Err(failure) if failure.code == ErrorCode::ContextWindowExceeded => {
                    cut = boundary(&job.history, cut / 2);
                    continue;
                }
                reply => reply?,
            };
            let summary = reply.text();
            if reply.finish != Finish::Stop || summary.trim().is_empty() {
                return Err("the model gave no whole summary".into());
            }
            let summary = format!("<compacted-summary>\n{}\n</compacted-summary>", summary.trim());
            let messages = vec![Arc::new(Message::context(SOURCE, summary))];
            return Ok(vec![Replacement { range: 0..cut, messages }]);
        }
        Ok(Vec::new())
    }
}

const SOURCE: &str = "compaction";

fn is_summary(message: &Message) -> bool {
    matches!(&message.source, dsh_session::Source::Plugin { plugin } if plugin == SOURCE)
}

/// Where the tail begins: the newest message at least, and more up to `tokens`.
fn first_kept(history: &History, tokens: u64) -> usize {
    let sums = history.iter().rev().scan(0, |sum, message| {
        *sum += estimate_tokens(message);
        Some(*sum)
    });
    let kept = sums.take_while(|sum| *sum <= tokens).count().max(1);
    boundary(history, history.len().saturating_sub(kept))
}

/// The last position up to `at` that doesn't part a call from its result.
fn boundary(history: &History, at: usize) -> usize {
    let is_result =
        |at: &usize| history.get(*at).is_some_and(|message| message.tool_result().is_some());
    (0..=at).rev().find(|at| !is_result(at)).unwrap_or(0)
}
