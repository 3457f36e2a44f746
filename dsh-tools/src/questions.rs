use dsh_core::prelude::*;
use dsh_core::serde_json::Value;
use dsh_core::tool::Tools;
use serde::{Deserialize, Serialize};

use crate::invalid;

const MAX_QUESTIONS: usize = 10;

#[derive(Deserialize, JsonSchema)]
struct Question {
    /// Its answer has the same.
    id: String,
    question: String,
    /// A word or two to show above it.
    header: Option<String>,
    /// Put the one that you recommend first. The user may also answer freely.
    #[serde(default)]
    options: Vec<Choice>,
    /// Whether several options may be chosen.
    #[serde(default)]
    multi_select: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Choice {
    label: String,
    description: Option<String>,
}

/// Asks the user, and waits for their answers. Use it for a choice that is theirs, not for what you can find out.
#[tool(resumable)]
async fn ask_user_question(questions: Vec<Question>, call: Call) -> Result<Value> {
    if call.agent().parent().is_some() {
        return Err(
            "A subagent can't ask the user. Decide, or put the question in your answer.".into()
        );
    }
    let is_repeated =
        |(at, it): (usize, &Question)| questions[..at].iter().any(|earlier| earlier.id == it.id);
    if !(1..=MAX_QUESTIONS).contains(&questions.len())
        || questions.iter().enumerate().any(is_repeated)
    {
        return Err(invalid("Give 1 to 10 questions, each with an `id` of its own."));
    }
    let mut answers = Vec::new();
    for Question { id, question, header, options, multi_select } in questions {
        let details = json!({ "header": header, "options": options, "multiSelect": multi_select });
        let said = match call.ask_with(&id, question, details).await? {
            Value::Array(parts) => parts,
            one => vec![one],
        };
        let said = said.iter().map(|it| it.as_str().map_or_else(|| it.to_string(), String::from));
        let (selected, custom): (Vec<_>, Vec<_>) =
            said.partition(|text| options.iter().any(|it| it.label == *text));
        answers.push(match &custom[..] {
            [] => json!({ "id": id, "selected": selected }),
            _ => json!({ "id": id, "selected": selected, "custom": custom.join("\n") }),
        });
    }
    Ok(json!({ "answers": answers }))
}

/// Plugin: the tool `ask_user_question`. Each question is an [ask](Agent::asks) whose `details` have its `header`,
/// `options` and `multiSelect`. [Reply](Answer::reply) with a text, or a list of the options' labels.
pub async fn question_tool(ctx: Context, tools: Inject<Tools>) -> Result<()> {
    crate::register(&ctx, &tools, [ask_user_question().contained()])
}
