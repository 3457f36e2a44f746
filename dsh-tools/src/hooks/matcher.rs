//! Which calls a hook is for.

use dsh_core::Result;
use dsh_core::serde_json::Value;
use fancy_regex::Regex;

const MAX_WORDS: usize = 100;

pub(super) enum Matcher {
    Any,
    Names(Vec<String>),
    Pattern(Regex),
}

impl Matcher {
    pub(super) fn new(text: &str) -> Result<Self> {
        Ok(match text.trim() {
            "" | "*" => Self::Any,
            text if text.chars().all(|it| it.is_ascii_alphanumeric() || "_-,| ".contains(it)) => {
                Self::Names(text.split(['|', ',']).map(|name| name.trim().into()).collect())
            }
            text => Self::Pattern(
                Regex::new(text)
                    .map_err(|error| format!("the matcher `{text}` is no pattern: {error}"))?,
            ),
        })
    }

    pub(super) fn fits(&self, name: &str) -> bool {
        match self {
            Self::Any => true,
            Self::Names(names) => names.iter().any(|it| it == name),
            // In doubt, a guard runs.
            Self::Pattern(pattern) => pattern.is_match(name).unwrap_or(true),
        }
    }
}

/// A handler's `if`, such as `Bash(git *)` or `Edit(src/**)`.
pub(super) struct Condition {
    tool: String,
    argument: Option<Matcher>,
}

impl Condition {
    pub(super) fn new(rule: &str) -> Result<Self> {
        let Some((tool, glob)) = rule.trim().strip_suffix(')').and_then(|it| it.split_once('('))
        else {
            return Ok(Self { tool: rule.trim().into(), argument: None });
        };
        let wild = |glob: &str, star: &str| {
            Vec::from_iter(glob.split('*').map(fancy_regex::escape)).join(star)
        };
        let pattern = match glob.strip_suffix(":*").or(glob.strip_suffix(" *")) {
            Some(start) if tool == "Bash" => format!(r"^{}(\s|$)", wild(start, ".*")),
            _ if tool == "Bash" => format!("^{}$", wild(glob, ".*")),
            // Any folder will do for a path's start, so that a guard runs too often rather than too seldom.
            _ => {
                let parts =
                    glob.trim_start_matches(['~', '/']).trim_start_matches("./").split("**");
                format!(
                    "(^|/){}$",
                    Vec::from_iter(parts.map(|it| wild(it.trim_start_matches('/'), "[^/]*")))
                        .join(".*")
                )
            }
        };
        Ok(Self { tool: tool.into(), argument: Some(Matcher::Pattern(Regex::new(&pattern)?)) })
    }

    pub(super) fn fits(&self, names: &[&str], input: &Value) -> bool {
        // A rule for edits covers all that change files.
        if !(names.contains(&&*self.tool) || self.tool == "Edit" && names.contains(&"Write")) {
            return false;
        }
        match (&self.argument, input["command"].as_str(), input["file_path"].as_str()) {
            (Some(argument), Some(command), _) if self.tool == "Bash" => {
                // What expands could be anything, and any word could begin a command, as after `sudo`.
                let could_fit = |part: &str| {
                    let words = Vec::from_iter(
                        part.split_whitespace().map(|it| it.replace(['"', '\''], "")),
                    );
                    words.len() > MAX_WORDS
                        || (0..words.len()).any(|at| {
                            let from_here = words[at..].join(" ");
                            let name = words[at].rfind('/').map_or(0, |slash| slash + 1);
                            argument.fits(&from_here) || argument.fits(&from_here[name..])
                        })
                };
                command.contains(['$', '`', '\\'])
                    || command.split([';', '&', '|', '\n', '(', ')', '{', '}']).any(could_fit)
            }
            (Some(argument), _, Some(path)) => argument.fits(path),
            _ => true,
        }
    }
}
