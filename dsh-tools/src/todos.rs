//! The model's own list of what there is to do.

use dsh_core::commands::Commands;
use dsh_core::prelude::*;
use dsh_core::session::{CustomEvent, LogEvent, Projection, Record};
use dsh_core::tool::Tools;
use serde::{Deserialize, Serialize};

use crate::context::{Opening, Place, add_to_steps, restate, tagged};
use crate::{invalid, note};

const MAX_TODOS: usize = 200;

/// One entry of the list.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Todo {
    /// What is to be done.
    pub content: String,
    /// How far it is.
    pub status: Status,
}

/// How far a [`Todo`] is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "a description of each would go to the model")]
pub enum Status {
    Pending,
    InProgress,
    Completed,
}

/// `todo/write`: the whole list, from here on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TodosWritten {
    /// The list.
    pub todos: Vec<Todo>,
}

impl CustomEvent for TodosWritten {
    const TYPE: &'static str = "todo/write";
}

#[derive(Default)]
struct List {
    todos: Vec<Todo>,
    /// The call that wrote it may have been compacted away.
    may_be_lost: bool,
}

impl Projection for List {
    fn apply(&mut self, record: &Record) {
        self.may_be_lost |= matches!(record.event, LogEvent::HistoryEdit(_));
        if let Some(Ok(TodosWritten { todos })) = record.event.decode() {
            *self = Self { todos, may_be_lost: false };
        }
    }
}

/// The list that `agent` has now.
pub fn of(agent: &LocalAgent) -> Vec<Todo> {
    agent.session().project(|list: &List| list.todos.clone())
}

fn show(todos: &[Todo]) -> String {
    let line = |Todo { content, status }: &Todo| match status {
        Status::Pending => format!("[ ] {content}"),
        Status::InProgress => format!("[>] {content}"),
        Status::Completed => format!("[x] {content}"),
    };
    if todos.is_empty() {
        "The list is empty.".into()
    } else {
        Vec::from_iter(todos.iter().map(line)).join("\n")
    }
}

/// Replaces your to-do list, which the user sees. Keep one for work of several steps, and update it as you go.
#[tool(idempotent)]
async fn todo_write(todos: Vec<Todo>, agent: LocalAgent) -> Result<ToolOutput> {
    if todos.len() > MAX_TODOS
        || todos.iter().any(|it| it.content.trim().is_empty() || it.content.len() > 2000)
    {
        return Err(invalid("A list may have 200 entries, each of 1 to 2,000 bytes."));
    }
    let done = todos.iter().filter(|it| it.status == Status::Completed).count();
    let output = ToolOutput::new(format!("{done} of {} done.", todos.len()))
        .meta(json!({ "display": show(&todos) }));
    note(&agent, &TodosWritten { todos })?;
    Ok(output)
}

/// Plugin: the tool `todo_write`, and the command `/todos`. After a compaction the model is shown the list again.
pub async fn todo_tool(
    ctx: Context,
    tools: Inject<Tools>,
    commands: Option<Inject<Commands>>,
) -> Result<()> {
    tools.register(&ctx, todo_write().contained())?;
    add_to_steps(&ctx, Place::Todos, |Opening { agent, .. }| async move {
        let is_due =
            |it: &List| it.may_be_lost && it.todos.iter().any(|it| it.status != Status::Completed);
        let lost = agent.session().project(|it: &List| is_due(it).then(|| show(&it.todos)));
        Ok(lost.and_then(|list| restate(&agent, "todos", "", tagged("todos", "todo_write", &list))))
    });
    let list = |agent: LocalAgent, _| async move { Ok(show(&of(&agent))) };
    commands
        .map(|it| it.register(&ctx, "todos", "Shows the model's to-do list.", list))
        .transpose()?;
    Ok(())
}
