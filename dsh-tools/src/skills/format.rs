//! A `SKILL.md` file.

use std::collections::BTreeMap;

use dsh_core::Result;

const MAX_DESCRIPTION: usize = 500;
const MAX_NAME: usize = 128;

pub(super) struct Skill {
    pub(super) name: String,
    /// In one line.
    pub(super) description: String,
    pub(super) is_for_model: bool,
    pub(super) is_for_user: bool,
    pub(super) body: String,
}

/// The front matter, if there is any, and the body.
pub(super) fn split(text: &str) -> Result<(Option<&str>, &str)> {
    let mut start = text.trim_start();
    while let Some((_, rest)) = start.strip_prefix("<!--").and_then(|it| it.split_once("-->")) {
        start = rest.trim_start();
    }
    let mut lines = start.split_inclusive('\n');
    let Some(first) = lines.next().filter(|line| line.trim_end() == "---") else {
        return Ok((None, text));
    };
    let len: usize = lines.take_while(|line| line.trim_end() != "---").map(str::len).sum();
    let (front, rest) = start[first.len()..].split_at(len);
    Ok((Some(front), rest.strip_prefix("---").ok_or("its front matter has no closing `---` line")?))
}

/// Each field is read alone. Real files have values that are not YAML, such as a description with a colon, and those
/// count as they are written.
fn fields(front: &str) -> BTreeMap<String, String> {
    let mut entries = Vec::<String>::new();
    for line in front.split_inclusive('\n').filter(|line| !line.starts_with('#')) {
        match entries.last_mut() {
            Some(entry) if line.starts_with([' ', '\t', '\n', '-']) || !line.contains(':') => {
                *entry += line
            }
            _ => entries.push(line.into()),
        }
    }
    let field = |entry: &String| {
        let (name, written) = entry.split_once(':')?;
        let read = serde_saphyr::from_str::<BTreeMap<String, Option<String>>>(entry).ok();
        let value = read
            .and_then(|it| it.into_values().next())
            .map_or(written.into(), Option::unwrap_or_default);
        Some((
            name.trim().trim_matches(['"', '\'']).to_lowercase().replace('_', "-"),
            one_line(&value),
        ))
    };
    entries.iter().filter_map(field).filter(|(_, value)| !value.is_empty()).collect()
}

fn one_line(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

impl Skill {
    /// `place` is the name of its folder, or of its file if that has none.
    pub(super) fn read(place: &str, text: &str) -> Result<Self> {
        let (front, body) = split(text)?;
        let mut fields = fields(front.unwrap_or_default());
        let flag = |name: &str, usual| match fields.get(name).map(|it| it.to_lowercase()).as_deref()
        {
            None => Ok(usual),
            Some("true" | "yes" | "on") => Ok(true),
            Some("false" | "no" | "off") => Ok(false),
            Some(_) => Err(format!("its `{name}` must be `true` or `false`")),
        };
        let (is_for_model, is_for_user) =
            (!flag("disable-model-invocation", false)?, flag("user-invocable", true)?);
        let mut paragraphs =
            body.split("\n\n").map(|it| one_line(it.trim().trim_start_matches('#')));
        let description =
            fields.remove("description").or_else(|| paragraphs.find(|it| !it.is_empty()));
        let description = description.ok_or("it has neither a `description` nor a body")?;
        let description =
            Vec::from_iter([description].into_iter().chain(fields.remove("when-to-use"))).join(" ");
        Ok(Self {
            name: format!("{:.MAX_NAME$}", fields.get("name").map_or(place, String::as_str)),
            description: format!("{description:.MAX_DESCRIPTION$}"),
            is_for_model,
            is_for_user,
            body: body.trim().into(),
        })
    }
}
