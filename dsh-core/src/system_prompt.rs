//! The system prompt, assembled for each step from what plugins register.
//!
//! ```
//! use dsh_core::prelude::*;
//! use dsh_core::system_prompt::{Section, SystemPrompt};
//!
//! async fn house_style(ctx: Context, prompt: Inject<SystemPrompt>) -> Result<()> {
//!     prompt.section(&ctx, Section::template("identity", "You are {{model}}.").order(-100))?;
//!     prompt.section(&ctx, Section::text("style", "Use British spelling.").order(10))?;
//!     Ok(())
//! }
//! ```
//!
//! Providers cache a request's prefix, so keep what changes out of sections and register it as a
//! [fact](SystemPrompt::fact).

use std::fmt;
use std::sync::Arc;

use cordis::{Config, Context, Effect, KernelError, Registry, Result};
use dsh_session::{Message, Settings, ToolSchema};
use serde::Deserialize;

use crate::LocalAgent;

/// The source of the messages that carry facts.
const FACTS: &str = "runtime-context";

type Text = Arc<dyn Fn(&LocalAgent) -> String + Send + Sync>;

/// One part of the system prompt. A section of a nearer scope hides one with the same name.
#[derive(Clone)]
pub struct Section {
    name: String,
    order: i32,
    complete: bool,
    body: Body,
}

#[derive(Clone)]
enum Body {
    Text(Text),
    Template(Arc<str>),
}

impl Section {
    fn new(name: impl Into<String>, body: Body) -> Self {
        Self { name: name.into(), order: 0, complete: false, body }
    }

    /// Text that is used as it is.
    pub fn text(name: impl Into<String>, text: impl Into<String>) -> Self {
        let text = text.into();
        Self::computed(name, move |_| text.clone())
    }

    /// Text in which `{{name}}` stands for a [variable](SystemPrompt::variable). `model` is always
    /// defined, and `cwd` if the agent has one. An unknown name fails the turn.
    pub fn template(name: impl Into<String>, template: impl Into<Arc<str>>) -> Self {
        Self::new(name, Body::Template(template.into()))
    }

    /// Text that is made for each step. Empty text drops the section.
    pub fn computed(
        name: impl Into<String>,
        text: impl Fn(&LocalAgent) -> String + Send + Sync + 'static,
    ) -> Self {
        Self::new(name, Body::Text(Arc::new(text)))
    }

    /// Lower comes first, and equals go by name. The default, 0, is that of the `persona` section
    /// which `.system(…)` sets.
    #[must_use]
    pub fn order(self, order: i32) -> Self {
        Self { order, ..self }
    }

    /// Makes this the whole prompt. Two such sections fail the turn.
    #[must_use]
    pub fn complete(self) -> Self {
        Self { complete: true, ..self }
    }
}

impl fmt::Debug for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Section").field(&self.name).finish()
    }
}

/// The config of the [`system_prompt`] plugin.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SystemPromptConfig {
    /// Tool names in the order in which the model sees them, with `"*"` for all others. Those go
    /// by name, and last if there is no `"*"`.
    pub tool_order: Vec<String>,
}

/// The registry of sections, variables and facts.
#[cordis::service(name = "system-prompt")]
#[derive(Debug)]
pub struct SystemPrompt {
    sections: Registry<Section>,
    variables: Registry<Text>,
    facts: Registry<Text>,
    tool_order: Vec<String>,
}

/// Plugin: provides [`SystemPrompt`].
///
/// # Errors
/// If the service is provided already.
pub async fn system_prompt(ctx: Context, Config(config): Config<SystemPromptConfig>) -> Result<()> {
    ctx.provide(Arc::new(SystemPrompt {
        sections: Registry::new("prompt section"),
        variables: Registry::new("prompt variable"),
        facts: Registry::new("fact"),
        tool_order: config.tool_order,
    }))?;
    Ok(())
}

/// A step's system prompt and tools.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Assembly {
    /// Each section's name and text, in order. They are joined by blank lines.
    pub sections: Vec<(String, String)>,
    /// The tools on offer, in order.
    pub tools: Vec<Arc<ToolSchema>>,
}

/// `system-prompt/assemble`: once for each step, listeners may change its [`Assembly`].
#[derive(Debug, cordis::Event)]
#[event(name = "system-prompt/assemble", waterfall(Assembly))]
#[non_exhaustive]
pub struct Assemble {
    /// The agent.
    pub agent: LocalAgent,
    /// What the registries give.
    pub assembly: Assembly,
}

impl SystemPrompt {
    /// Adds a section for the agents in the scope of `ctx`.
    ///
    /// # Errors
    /// If that scope has a section of this name.
    #[track_caller]
    pub fn section(&self, ctx: &Context, section: Section) -> Result<Effect, KernelError> {
        self.sections.insert(ctx, &section.name.clone(), section)
    }

    /// Defines `{{name}}` for templates. Its value is inserted as it is, never expanded.
    ///
    /// # Errors
    /// If the scope of `ctx` has a variable of this name.
    #[track_caller]
    pub fn variable(
        &self,
        ctx: &Context,
        name: &str,
        value: impl Fn(&LocalAgent) -> String + Send + Sync + 'static,
    ) -> Result<Effect, KernelError> {
        self.variables.insert(ctx, name, Arc::new(value))
    }

    /// Adds something that may change, such as a mode. All facts that aren't empty form one user
    /// message, which enters a step only when it differs from the last.
    ///
    /// # Errors
    /// If the scope of `ctx` has a fact of this name.
    #[track_caller]
    pub fn fact(
        &self,
        ctx: &Context,
        name: &str,
        text: impl Fn(&LocalAgent) -> String + Send + Sync + 'static,
    ) -> Result<Effect, KernelError> {
        self.facts.insert(ctx, name, Arc::new(text))
    }

    pub(crate) async fn assemble(
        &self,
        agent: &LocalAgent,
        settings: &Settings,
        mut tools: Vec<Arc<ToolSchema>>,
    ) -> Result<Assembly> {
        let mut sections = self.sections.list(agent.context());
        if sections.iter().any(|section| section.complete) {
            sections.retain(|section| section.complete);
            if let [first, second, ..] = &sections[..] {
                let names = format!("`{}` and `{}`", first.name, second.name);
                return Err(
                    format!("the sections {names} each claim to be the whole prompt").into()
                );
            }
        }
        sections.sort_by_key(|section| section.order);
        let mut rendered = Vec::with_capacity(sections.len());
        for section in sections {
            let text = match &section.body {
                Body::Text(text) => text(agent),
                Body::Template(template) => {
                    self.expand(&section.name, template, agent, settings)?
                }
            };
            rendered.extend((!text.trim().is_empty()).then(|| (section.name.clone(), text)));
        }
        let place = |name: &str| self.tool_order.iter().position(|listed| listed == name);
        tools.sort_by_key(|tool| place(&tool.name).or_else(|| place("*")).unwrap_or(usize::MAX));

        let event =
            Assemble { agent: agent.clone(), assembly: Assembly { sections: rendered, tools } };
        agent.context().waterfall(event, |event| async { Ok(event.assembly) }).await
    }

    fn expand(
        &self,
        section: &str,
        mut template: &str,
        agent: &LocalAgent,
        settings: &Settings,
    ) -> Result<String> {
        let mut text = String::with_capacity(template.len());
        while let Some((before, rest)) = template.split_once("{{")
            && let Some((name, after)) = rest.split_once("}}")
        {
            let value = match (self.variables.get(agent.context(), name.trim()), name.trim()) {
                (Some(variable), _) => Some(variable(agent)),
                (None, "model") => Some(settings.model.to_string()),
                (None, "cwd") => agent.header().cwd.clone(),
                (None, _) => None,
            };
            let value = value.ok_or_else(|| {
                format!(
                    "the prompt section `{section}` uses `{{{{{name}}}}}`, which is not defined; \
                     register that variable, or use `Section::text` to keep the braces"
                )
            })?;
            text.extend([before, &value]);
            template = after;
        }
        Ok(text + template)
    }

    /// The message that brings the model up to date on the facts, if one is due.
    pub(crate) fn changed_facts(&self, agent: &LocalAgent) -> Option<Message> {
        #[derive(Clone, Default)]
        struct Latest(Option<Arc<Message>>);

        let Latest(latest) = agent.session().history().fold("", |latest: &mut Latest, message| {
            if states_facts(message) {
                latest.0 = Some(message.clone());
            }
        });
        let facts = self.facts.list(agent.context()).into_iter().map(|fact| fact(agent));
        let facts: Vec<_> = facts.filter(|fact| !fact.trim().is_empty()).collect();
        let text = if facts.is_empty() {
            latest.as_ref()?;
            "The runtime context given earlier no longer holds.".to_owned()
        } else {
            format!("Runtime context, replacing any given earlier:\n\n{}", facts.join("\n\n"))
        };
        latest.is_none_or(|latest| latest.text() != text).then(|| Message::context(FACTS, text))
    }
}

pub(crate) fn states_facts(message: &Message) -> bool {
    message.is_context_from(FACTS)
}
