//! Rows as YAML that reads back the same.

use std::sync::Arc;

use serde_json::Value;

use super::node::{Data, Node};
use super::row::Row;
use super::yaml::plain;

/// `rows` as a config file, with comments that say where each row and each patched field came from. Expressions are
/// not evaluated. The rows of an include follow it as a comment.
pub fn dump(rows: &[Arc<Row>]) -> String {
    let mut text = String::new();
    for row in rows {
        text +=
            &format!("- id: {}  # {}\n", scalar(row.id()), row.place().to_string().escape_debug());
        let fields = [
            ("name", Some(&row.name)),
            ("disabled", row.disabled.as_ref()),
            ("inject", row.inject.as_ref()),
            ("isolate", row.isolate.as_ref()),
            ("intercept", row.intercept.as_ref()),
            ("config", row.config.as_ref()),
        ];
        for (key, node) in fields.into_iter().filter_map(|(key, node)| Some((key, node?))) {
            if node.place.file != row.place().file {
                text += &format!("  # {}\n", node.place.to_string().escape_debug());
            }
            entry(&mut text, "  ", &format!("{key}:"), node);
        }
        if !row.rows.is_empty() {
            let is_group = row.is_group();
            text += if is_group { "  config:\n" } else { "" };
            let margin = if is_group { "    " } else { "  #   " };
            text.extend(dump(&row.rows).lines().flat_map(|line| [margin, line, "\n"]));
        }
    }
    if text.is_empty() { "[]\n".into() } else { text }
}

pub(super) fn document(list: &Node) -> String {
    let mut text = String::new();
    block(&mut text, "", list);
    if text.is_empty() { "[]\n".into() } else { text }
}

fn block(text: &mut String, margin: &str, node: &Node) {
    node.items().iter().for_each(|item| entry(text, margin, "-", item));
    for (key, value) in node.fields() {
        entry(text, margin, &format!("{}:", scalar(key)), value);
    }
}

fn entry(text: &mut String, margin: &str, lead: &str, node: &Node) {
    let short = match &node.data {
        Data::Scalar(Value::String(text)) => scalar(text),
        Data::Scalar(other) => other.to_string(),
        Data::Expression(source) => format!("!!js {}", scalar(source)),
        Data::List(items) if items.is_empty() => "[]".into(),
        Data::Map(fields) if fields.is_empty() => "{}".into(),
        _ => {
            let mut inner = String::new();
            block(&mut inner, &format!("{margin}  "), node);
            // An item's first line goes beside its dash.
            let (gap, inner) =
                if lead == "-" { (" ", inner.trim_start()) } else { ("\n", &*inner) };
            return text.extend([margin, lead, gap, inner]);
        }
    };
    text.extend([margin, lead, " ", &short, "\n"]);
}

fn scalar(text: &str) -> String {
    let is_safe = text.starts_with(|it: char| it.is_ascii_alphabetic() || it == '/')
        && text.chars().all(|it| it.is_ascii_alphanumeric() || "_-./#:".contains(it))
        && !text.ends_with(':');
    if is_safe && plain(text).is_none() {
        return text.into();
    }
    let escape = |it: char| match it {
        '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
            format!("\\u{:04x}", u32::from(it))
        }
        _ => it.into(),
    };
    Value::from(text).to_string().chars().map(escape).collect()
}
