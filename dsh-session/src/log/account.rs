//! Telling a model what a call that did not finish had done.

use std::collections::HashMap;

use super::{Log, OpenCall};
use crate::event::{ToolDispatch, ToolOutcome};
use crate::{CallId, LogEvent, ToolCall};

const MAX_LISTED: usize = 20;

impl Log {
    /// What the model is told if nothing more is run for `open`.
    pub fn abandoned(&self, open: &OpenCall) -> ToolOutcome {
        let mut outcome = open.abandoned();
        if open.outcome.is_none() {
            // The arguments may be the tool's own, which the model is not meant to see.
            outcome.content.extend(
                self.account_of(&open.call.id, 0, |it| it.name.to_string()).map(Into::into),
            );
        }
        outcome
    }

    /// A list of what became of the calls that the tool of the open call `id` has made, so that a model neither does
    /// their work again nor takes it for done. `None` if there were none.
    ///
    /// `wanted` is how many the tool had asked for, if that is more than are logged. `name` says what the model sees of each.
    pub fn account_of(
        &self,
        id: &CallId,
        wanted: usize,
        name: impl Fn(&ToolCall) -> String,
    ) -> Option<String> {
        let (mut calls, mut codes) = (Vec::new(), HashMap::new());
        for record in &self.open_call(id)?.inner {
            match &record.event {
                LogEvent::InnerCall(it) => calls.push(&it.dispatch),
                LogEvent::InnerResult(it) => {
                    codes.insert(&it.outcome.call, it.outcome.error.as_ref());
                }
                _ => {}
            }
        }
        let has_not_run = |call: &ToolCall| {
            !codes.contains_key(&call.id)
                && self.open_call(&call.id).is_some_and(|it| !it.may_have_run())
        };
        let (safe, others): (Vec<&ToolDispatch>, Vec<_>) =
            calls.iter().partition(|it| it.repeatable && !has_not_run(&it.call));
        let mut lines = Vec::from_iter(others.iter().rev().take(MAX_LISTED).rev().map(
            |ToolDispatch { call, .. }| {
                let outcome = match codes.get(&call.id) {
                    Some(None) => "succeeded".into(),
                    Some(Some(code)) => format!("failed with {}", serde_json::json!(code)),
                    None if has_not_run(call) => "did not run".into(),
                    None => "has no result".into(),
                };
                format!("{} {outcome}", name(call))
            },
        ));
        let counts = [
            (others.len().saturating_sub(MAX_LISTED), "ran before those"),
            (safe.len(), "ran, and can be repeated safely"),
            (wanted.saturating_sub(calls.len()), "did not start"),
        ];
        lines.extend(
            counts
                .iter()
                .filter(|(count, _)| *count > 0)
                .map(|(count, what)| format!("{count} {what}")),
        );
        (!lines.is_empty()).then(|| format!("\nIts calls:\n- {}", lines.join("\n- ")))
    }
}
