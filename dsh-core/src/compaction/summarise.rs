use std::sync::Arc;

use cordis::Result;
use dsh_session::event::{Finish, Replacement};
use dsh_session::{ErrorCode, History, Message, MessageId, RequestHeader, Role, Source};

use super::{Job, Strategy, Trigger, estimate_tokens, prune};
use crate::model::ChooseSettings;
use crate::system_prompt::states_facts;

const MAX_SUMMARY_TOKENS: u32 = 8_192;

const INSTRUCTION: &str = "\
The conversation above is about to be replaced by your summary of it. Write what you would need to \
carry on with no other record: what was asked and any constraints, what was done and found, names, \
paths and values that matter, and what remains. Include all that an earlier summary says. Call no \
tool, and answer with the summary alone.";

/// A [`Strategy`] that has the agent's model summarise the oldest part of the history.
///
/// The request keeps the conversation's own system prompt and tools, so that the provider's cache
/// serves it. If it is itself too long, it is made again for half as much. An earlier prompt
/// that no request can hold keeps only its ends.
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
        let earlier =
            job.history.iter().take_while(|it| is_summary(it) || states_facts(it)).count();
        while cut > earlier {
            let own = own_header(job).await?;
            let request = job.agent.side("summary").history(0..cut).header(|header| {
                *header = own;
                header.settings = header.settings.for_free_text();
                header.settings.max_tokens = Some(MAX_SUMMARY_TOKENS);
                header.settings.stop.clear();
            });
            let reply = match request.message(Message::context(SOURCE, INSTRUCTION)).await {
                Err(failure) if failure.code == ErrorCode::ContextWindowExceeded => {
                    if let Some(shortened) = shorten_refused(&job.history, cut) {
                        return Ok(vec![shortened]);
                    }
                    cut = boundary(&job.history, cut / 2);
                    continue;
                }
                reply => reply?,
            };
            let summary = reply.text();
            // Text before a call is a preamble, not a summary.
            let calls = reply.tool_calls().next().is_some();
            if reply.finish != Finish::Stop || calls || summary.trim().is_empty() {
                return Err("the model gave no whole summary".into());
            }
            let summary = format!("<compacted-summary>\n{}\n</compacted-summary>", summary.trim());
            let messages = vec![Arc::new(Message::context(SOURCE, summary))];
            return Ok(vec![Replacement { range: 0..cut, messages }]);
        }
        Ok(Vec::new())
    }
}

/// The last request's header, unless its model is one that the agent may have left at a resume. Then
/// the settings are those that a step would get.
async fn own_header(Job { agent, trigger, .. }: &Job) -> Result<RequestHeader> {
    let settings = agent.settings().clone();
    let mut header = match agent.session().read(|log| log.request_header().cloned()) {
        Some(last) if *trigger == Trigger::Overflow || last.settings.model == settings.model => {
            return Ok(RequestHeader::clone(&last));
        }
        Some(last) => RequestHeader::clone(&last),
        None => RequestHeader::new(settings.clone()),
    };
    let event = ChooseSettings { agent: agent.clone(), settings };
    header.settings =
        agent.context().waterfall(event, |event| async { Ok(event.settings) }).await?;
    Ok(header)
}

const SOURCE: &str = "compaction";

fn is_summary(message: &Message) -> bool {
    message.is_context_from(SOURCE)
}

/// The position after the model's last reply.
fn unanswered(history: &History) -> usize {
    history.len() - history.iter().rev().take_while(|it| it.role != Role::Assistant).count()
}

/// Cuts down input that was never answered and is most of what comes before `cut`. Left whole, it
/// would fail every later request.
fn shorten_refused(history: &History, cut: usize) -> Option<Replacement> {
    let total: u64 = history.iter().take(cut).map(|message| estimate_tokens(message)).sum();
    let mut candidates = history.iter().enumerate().take(cut).skip(unanswered(history));
    let (at, long) = candidates.find(|(_, message)| estimate_tokens(message) > total / 2)?;
    let mut short = Message::clone(long);
    (short.id, short.content) = (MessageId::default(), prune::ends(&long.content)?);
    Some(Replacement { range: at..at + 1, messages: vec![Arc::new(short)] })
}

/// Where the tail begins: at the prompt that awaits its answer, or else at the newest message, and
/// earlier as far as `tokens` reach.
fn first_kept(history: &History, tokens: u64) -> usize {
    let sums = history.iter().rev().scan(0, |sum, message| {
        *sum += estimate_tokens(message);
        Some(*sum)
    });
    let kept = sums.take_while(|sum| *sum <= tokens).count().max(1);
    let start = history.len().saturating_sub(kept);
    let waiting = history.iter().enumerate().skip(unanswered(history));
    let prompt = waiting.filter(|(_, message)| message.source == Source::User).last();
    boundary(history, prompt.map_or(start, |(at, _)| at.min(start)))
}

/// The last position up to `at` that doesn't part a call from its result.
fn boundary(history: &History, at: usize) -> usize {
    let is_result =
        |at: &usize| history.get(*at).is_some_and(|message| message.tool_result().is_some());
    (0..=at).rev().find(|at| !is_result(at)).unwrap_or(0)
}
