//! Keeping what a server was given out of what it says.

use dsh_core::credentials::Secret;
use reqwest::Url;
use serde_json::Value;

const MARK: &str = "[redacted]";
/// A shorter value, such as `1`, is no secret, and is in every text.
const MIN_LEN: usize = 8;

/// Each with whether it is known for a key, rather than, say, a folder that results must be free to name.
#[derive(Default)]
pub(super) struct Secrets(Vec<(Secret, bool)>);

pub(super) fn names_a_key(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    ["auth", "key", "password", "secret", "token"].iter().any(|sign| name.contains(sign))
}

impl Secrets {
    pub(super) fn add(&mut self, value: &str, is_key: bool) {
        let parts = [value].into_iter().chain(value.lines()).chain(value.strip_prefix("Bearer "));
        self.0.extend(parts.filter(|it| it.len() >= MIN_LEN).map(|it| (it.into(), is_key)));
    }

    /// An error names it as it was parsed, and a server may echo any part.
    pub(super) fn add_url(&mut self, url: &str) {
        self.add(url, false);
        let Ok(url) = Url::parse(url) else { return };
        self.add(url.as_str(), false);
        self.add(url.query().unwrap_or_default(), false);
        self.add(url.password().unwrap_or_default(), true);
        url.query_pairs().for_each(|(name, value)| self.add(&value, names_a_key(&name)));
        url.path().split('/').for_each(|part| self.add(part, false));
    }

    pub(super) fn redact_error(&self, text: String) -> String {
        self.0.iter().fold(text, |text, (secret, _)| text.replace(secret.expose(), MARK))
    }

    pub(super) fn redact_result(&self, result: &mut Value) {
        match result {
            Value::String(text) => {
                for (key, _) in self.0.iter().filter(|(_, is_key)| *is_key) {
                    if text.contains(key.expose()) {
                        *text = text.replace(key.expose(), MARK);
                    }
                }
            }
            Value::Array(items) => items.iter_mut().for_each(|it| self.redact_result(it)),
            Value::Object(fields) => fields.values_mut().for_each(|it| self.redact_result(it)),
            _ => {}
        }
    }
}
