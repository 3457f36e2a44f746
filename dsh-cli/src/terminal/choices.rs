//! A question's options, which a person can pick by number.

use dsh_core::session::event::Ask;
use serde_json::Value;

fn all(ask: &Ask) -> &[Value] {
    ask.details["options"].as_array().map_or(&[], Vec::as_slice)
}

/// A line for each.
pub(crate) fn options(ask: &Ask) -> String {
    let line = |(option, number): (&Value, usize)| {
        let more = option["description"].as_str().map(|it| format!(": {it}")).unwrap_or_default();
        format!("  {number}. {}{more}\n", option["label"].as_str().unwrap_or_default())
    };
    all(ask).iter().zip(1..).map(line).collect()
}

/// The labels that `typed` has the numbers of, or else `typed` itself.
pub(crate) fn chosen(ask: &Ask, typed: String) -> Value {
    let label = |word: &str| {
        Some(all(ask).get(word.parse::<usize>().ok()?.checked_sub(1)?)?["label"].clone())
    };
    let is_label = all(ask).iter().any(|it| it["label"] == typed.trim());
    match typed.split([',', ' ']).filter(|it| !it.is_empty()).map(label).collect::<Option<Vec<_>>>()
    {
        Some(labels) if !is_label && (labels.len() == 1 || ask.details["multiSelect"] == true) => {
            labels.into()
        }
        _ => typed.trim().into(),
    }
}
