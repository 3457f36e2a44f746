//! The command line and the environment.

use std::path::PathBuf;

use dsh_core::prelude::*;

use crate::files;

const USAGE: &str =
    "usage: quickstart [--session ID] [--model PROVIDER/MODEL] [--tools list,read] [PROMPT]";

pub struct Options {
    pub prompt: String,
    pub session: Option<String>,
    /// `None` if nothing points to a real model.
    pub model: Option<String>,
    pub folder: PathBuf,
    /// `--model` and `--tools` as they were given, quoted for a shell.
    pub flags: String,
    tools: String,
}

impl Options {
    pub fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Self> {
        let (mut session, mut model, mut tools, mut words) = (None, None, None, Vec::new());
        while let Some(argument) = arguments.next() {
            let option = match argument.as_str() {
                "--session" => &mut session,
                "--model" => &mut model,
                "--tools" => &mut tools,
                "-h" | "--help" => {
                    println!("{USAGE}");
                    std::process::exit(0);
                }
                flag if flag.starts_with("--") => {
                    return Err(format!("no option {flag}\n{USAGE}").into());
                }
                _ => {
                    words.push(argument);
                    continue;
                }
            };
            *option = Some(arguments.next().ok_or(format!("{argument} needs a value\n{USAGE}"))?);
        }
        let question = "What is in this folder, and what does its README say it is?";
        let quote = |(flag, value): (&str, &Option<String>)| {
            Some(format!("{flag} '{}' ", value.as_ref()?.replace('\'', r"'\''")))
        };
        Ok(Self {
            flags: [("--model", &model), ("--tools", &tools)]
                .into_iter()
                .filter_map(quote)
                .collect(),
            prompt: if words.is_empty() { question.into() } else { words.join(" ") },
            session,
            model: model.or_else(model_from_environment),
            folder: std::env::var_os("DSH_HOME")
                .map_or(".sessions".into(), |home| PathBuf::from(home).join("sessions")),
            tools: tools.unwrap_or_else(|| "list,read".into()),
        })
    }

    pub fn tools(&self) -> Result<Vec<Tool>> {
        let tool = |name: &str| match name.to_lowercase().as_str() {
            "list" => Ok(files::list()),
            "read" => Ok(files::read()),
            _ => Err(format!("there is no tool `{name}`; choose from `list` and `read`").into()),
        };
        self.tools.split(',').map(str::trim).filter(|name| !name.is_empty()).map(tool).collect()
    }
}

fn model_from_environment() -> Option<String> {
    let is_set = |name: String| std::env::var(name).is_ok_and(|value| !value.trim().is_empty());
    let defaults = [("DEEPSEEK", "deepseek/deepseek-flash"), ("OPENAI", "openai/gpt-5-mini")];
    let (_, model) = defaults.into_iter().find(|(provider, _)| {
        is_set(format!("{provider}_API_KEY")) || is_set(format!("{provider}_BASE_URL"))
    })?;
    Some(model.to_owned())
}
