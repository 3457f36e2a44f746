//! The events that scripts can listen to.

use std::sync::Arc;

use dsh_core::agent::{AgentCreated, AgentDisposed, Status, StatusChanged};
use dsh_core::prelude::*;
use dsh_core::tool::{Finished, PostExecute};
use dsh_core::turn::{Admission, PreStep, TurnStopping};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::actor::Handle;
use super::contracts::{AgentInfo, CallInfo};
use crate::declare::schema_of;

pub(super) struct Contract {
    pub(super) name: &'static str,
    pub(super) about: &'static str,
    /// Of what a listener gets, and of what it may return.
    pub(super) schemas: fn() -> [Value; 2],
    /// Whether a listener could get around a policy or a limit.
    pub(super) needs_trust: bool,
    pub(super) listen: fn(&Context, Listener),
}

/// One listener of a script's.
#[derive(Clone)]
pub(super) struct Listener {
    pub(super) plugin: Arc<str>,
    pub(super) script: Handle,
    pub(super) key: Arc<str>,
    /// The tools that it has no say in.
    pub(super) exempt: &'static [&'static str],
}

pub(super) fn message(plugin: &str, text: String) -> Message {
    Message::context(format!("script/{plugin}"), text)
}

impl Listener {
    async fn ask<A: DeserializeOwned + Default>(&self, event: impl Serialize) -> Result<A> {
        let said =
            self.script.call(&self.key, json!(event)).await.map_err(|failure| failure.message);
        let answer = said.and_then(|json| match &*json {
            "" | "null" | "false" => Ok(A::default()),
            json => serde_json::from_str(json)
                .map_err(|error| format!("its {} gave a wrong answer: {error}", self.key)),
        });
        Ok(answer.map_err(|why| format!("the plugin `{}` failed. {why}", self.plugin))?)
    }

    /// For a listener whose failure is no reason to stop an agent.
    async fn consult<A: DeserializeOwned + Default>(&self, event: impl Serialize) -> A {
        self.ask(event).await.map_err(|error| self.script.ctx.report(error)).unwrap_or_default()
    }

    fn tell(&self, event: impl Serialize) {
        let (heard, plugin) = (self.script.call(&self.key, json!(event)), self.plugin.clone());
        let task = async move {
            heard
                .await
                .map(drop)
                .map_err(|why| Error::from(format!("the plugin `{plugin}` failed. {why}")))
        };
        self.script.ctx.spawn(task).label("tell the script");
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Ruling {
    /// Why the call must not run.
    deny: Option<String>,
    /// Why a person must approve it.
    ask: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Returned {
    call: CallInfo,
    text: String,
    failed: bool,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Revision {
    /// Replaces the output's text.
    text: Option<String>,
    /// A message for the next step.
    context: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct AtStep {
    agent: AgentInfo,
    turn: u32,
    step: u32,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Addition {
    /// A message for this step.
    context: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Continuation {
    /// A message that gives the turn a further step.
    steer: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Activity {
    agent: AgentInfo,
    running: bool,
}

#[derive(Serialize, JsonSchema)]
struct Gone {
    id: String,
}

fn schemas<E: JsonSchema, A: JsonSchema>() -> [Value; 2] {
    [schema_of::<E>(), schema_of::<A>()]
}

fn unless_blank(text: Option<String>) -> Option<String> {
    text.filter(|it| !it.trim().is_empty())
}

async fn rule(own: Listener, call: PreExecute) -> Result<Verdict> {
    if own.exempt.contains(&call.name()) {
        return Ok(Verdict::Allow);
    }
    let Ruling { deny, ask } = own.ask(CallInfo::from(&*call)).await?;
    Ok(deny.map(Verdict::Deny).or(ask.map(Verdict::Ask)).unwrap_or(Verdict::Allow))
}

async fn revise(own: Listener, event: PostExecute, next: Next<PostExecute>) -> Result<ToolOutput> {
    let call = CallInfo::from(&*event);
    let mut output = next.run(event).await?;
    let Revision { text, context } =
        own.ask(Returned { call, text: output.text(), failed: output.error.is_some() }).await?;
    if let Some(text) = text.filter(|it| *it != output.text()) {
        // What people are shown, such as a diff, may have what was taken out.
        output.meta = Value::Null;
        output.content.retain(|it| it.as_text().is_none());
        output.content.insert(0, text.into());
    }
    output.context.extend(unless_blank(context).map(|it| message(&own.plugin, it)));
    Ok(output)
}

async fn add_to_step(own: Listener, event: PreStep, next: Next<PreStep>) -> Result<Admission> {
    let at = AtStep { agent: (&event.agent).into(), turn: event.step.turn, step: event.step.step };
    let mut admission = next.run(event).await?;
    if let Admission::Enter(messages) = &mut admission {
        messages.extend(
            unless_blank(own.consult::<Addition>(at).await.context)
                .map(|it| message(&own.plugin, it)),
        );
    }
    Ok(admission)
}

async fn go_on(
    own: Listener,
    TurnStopping { agent, step, .. }: TurnStopping,
) -> Result<Option<()>> {
    let Continuation { steer } =
        own.consult(AtStep { agent: (&agent).into(), turn: step.turn, step: step.step }).await;
    if let Some(text) = unless_blank(steer) {
        agent.steer(message(&own.plugin, text)).await?;
    }
    Ok(None)
}

pub(super) const EVENTS: [Contract; 8] = [
    Contract {
        name: PreExecute::NAME,
        about: "A call is about to run. A listener can only object, and one that fails denies it.",
        schemas: schemas::<CallInfo, Ruling>,
        needs_trust: false,
        listen: |ctx, own| drop(ctx.on(move |call: PreExecute| rule(own, call))),
    },
    Contract {
        name: PostExecute::NAME,
        about: "A call has its output, which may be changed. If a listener fails, the output is withheld.",
        schemas: schemas::<Returned, Revision>,
        needs_trust: true,
        listen: |ctx, own| {
            drop(
                ctx.on(move |event: PostExecute, next: Next<PostExecute>| revise(own, event, next)),
            )
        },
    },
    Contract {
        name: Finished::NAME,
        about: "A call has its result.",
        schemas: schemas::<Returned, ()>,
        needs_trust: false,
        listen: |ctx, own| {
            ctx.on(move |it: &Finished| {
                let text = it.result.message.tool_result().map(|it| it.text()).unwrap_or_default();
                own.tell(Returned {
                    call: (&**it).into(),
                    text,
                    failed: it.result.error.is_some(),
                });
            });
        },
    },
    Contract {
        name: PreStep::NAME,
        about: "A step is about to open.",
        schemas: schemas::<AtStep, Addition>,
        needs_trust: false,
        listen: |ctx, own| {
            drop(ctx.on(move |event: PreStep, next: Next<PreStep>| add_to_step(own, event, next)))
        },
    },
    Contract {
        name: TurnStopping::NAME,
        about: "A turn has nothing left to do.",
        schemas: schemas::<AtStep, Continuation>,
        needs_trust: false,
        listen: |ctx, own| drop(ctx.on(move |event: TurnStopping| go_on(own, event))),
    },
    Contract {
        name: AgentCreated::NAME,
        about: "An agent was created or opened.",
        schemas: schemas::<AgentInfo, ()>,
        needs_trust: false,
        listen: |ctx, own| {
            drop(ctx.on(move |it: &AgentCreated| own.tell(AgentInfo::from(&it.agent))))
        },
    },
    Contract {
        name: StatusChanged::NAME,
        about: "An agent began or ended its work.",
        schemas: schemas::<Activity, ()>,
        needs_trust: false,
        listen: |ctx, own| {
            ctx.on(move |it: &StatusChanged| {
                own.tell(Activity {
                    agent: (&it.agent).into(),
                    running: it.status == Status::Running,
                })
            });
        },
    },
    Contract {
        name: AgentDisposed::NAME,
        about: "An agent has stopped and closed its session.",
        schemas: schemas::<Gone, ()>,
        needs_trust: false,
        listen: |ctx, own| {
            drop(ctx.on(move |it: &AgentDisposed| own.tell(Gone { id: it.id.to_string() })))
        },
    },
];
