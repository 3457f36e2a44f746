use std::fmt;
use std::sync::Arc;

use cordis::BoxFuture;
use dsh_session::event::EndReason;
use dsh_session::{ErrorCode, Failure};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use super::{Outcome, Run};
use crate::output::{self, Judge, Wanted};

type Check<T> = Box<dyn Fn(&T) -> Result<(), String> + Send + Sync>;

/// A run whose answer is a `T`. Await it for the value. Made by [`Run::typed`].
///
/// The agent may use its tools first. An answer that doesn't deserialise, or fails a
/// [check](Self::check), goes back to the model with the reason, in a further step of the same turn that
/// runs no tools. That happens only while this is being awaited.
///
/// ```
/// # use dsh_core::{prelude::*, testing::{ScriptedModel, say}};
/// #[derive(serde::Deserialize, JsonSchema)]
/// struct Review {
///     /// From 1 to 5.
///     stars: u8,
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// # let model = ScriptedModel::new([say(r#"{"stars": 9}"#), say(r#"{"stars": 5}"#)]);
/// # let harness = Harness::builder().plugin(model).start().await?;
/// # let agent = harness.agent("scripted/model").create().await?;
/// let run = agent.run("Rate this: a masterpiece.").typed::<Review>();
/// let review = run.check(|it| if it.stars > 5 { Err("at most 5 stars".into()) } else { Ok(()) }).await?;
/// assert_eq!(review.stars, 5);
/// # Ok(()) }
/// ```
#[must_use = "nothing is sent until it is awaited"]
pub struct Typed<T> {
    run: Run,
    read: fn(&str) -> Result<T, String>,
    repairs: u32,
    checks: Vec<Check<T>>,
}

impl Run {
    /// Asks for the answer as a `T`. See [`Typed`].
    ///
    /// On a run that was sent earlier, such as that of [`answer`](super::Agent::answer) or
    /// [`attach`](super::Agent::attach), it reads the answer in the same way.
    pub fn typed<T: DeserializeOwned + JsonSchema>(self) -> Typed<T> {
        let run = if self.is_unsent_prompt() { self.with(Wanted::of::<T>()) } else { self };
        Typed { run, read: output::read, repairs: output::DEFAULT_REPAIRS, checks: Vec::new() }
    }

    /// Like [`typed`](Self::typed), for the JSON Schema of an object that is known only at run time. Needs the
    /// `json-schema` feature.
    ///
    /// # Errors
    /// If the schema is invalid, or not that of an object. Nothing has been sent.
    #[cfg(feature = "json-schema")]
    pub fn typed_by(self, schema: serde_json::Value) -> Result<Typed<serde_json::Value>, Failure> {
        let refuse = |why| {
            Failure::new(
                ErrorCode::InvalidArgs,
                format!("the answer's schema can't be used: {why}"),
            )
        };
        let validator = crate::schema::Validator::new(&schema).map_err(refuse)?;
        let wanted =
            Wanted::by(schema).ok_or_else(|| refuse("it needs `\"type\": \"object\"`".into()))?;
        let run = if self.is_unsent_prompt() { self.with(wanted) } else { self };
        let read = |answer: &str| output::find_json(answer).map(|(_, json)| json);
        let typed = Typed { run, read, repairs: output::DEFAULT_REPAIRS, checks: Vec::new() };
        Ok(typed.check(move |value| validator.check(value)))
    }
}

impl<T: DeserializeOwned + JsonSchema + 'static> Typed<T> {
    /// Sets how often the model may mend its answer. The default is 2.
    pub fn repairs(self, repairs: u32) -> Self {
        Self { repairs, ..self }
    }

    /// Adds a rule that the type can't hold. The model is shown the error.
    pub fn check(
        mut self,
        check: impl Fn(&T) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.checks.push(Box::new(check));
        self
    }

    /// The value, and the outcome of its turn.
    ///
    /// # Errors
    /// [`InvalidOutput`](ErrorCode::InvalidOutput) if no answer was valid, or whatever kept a turn from
    /// completing: [`Limit`](ErrorCode::Limit), [`Waiting`](ErrorCode::Waiting) and so on.
    pub async fn with_outcome(self) -> Result<(T, Outcome), Failure> {
        let Self { run, read, repairs, checks } = self;
        let read = Arc::new(move |answer: &str| {
            let value = read(answer)?;
            checks.iter().try_for_each(|check| check(&value)).map(|()| value)
        });
        let reader = read.clone();
        let judge =
            Arc::new(Judge { repairs, problem_of: Box::new(move |answer| reader(answer).err()) });
        run.appoint(&judge);
        let outcome = run.await?;
        let value = read(&whole_answer(&outcome)?).map_err(|problem| output::invalid(&problem))?;
        Ok((value, outcome))
    }
}

fn whole_answer(outcome: &Outcome) -> Result<String, Failure> {
    let (code, why) = match &outcome.reason {
        EndReason::Completed => return Ok(outcome.text()),
        EndReason::Error { failure } => return Err(failure.clone()),
        EndReason::Limit { limit } => return Err(Failure::limit(limit.clone())),
        EndReason::MaxTokens => return Err(output::invalid("it was cut off; raise `max_tokens`")),
        EndReason::Blocked { reason } => {
            (ErrorCode::Denied, format!("the prompt was refused: {reason}"))
        }
        EndReason::Waiting => {
            let way_out = "answer its asks or `proceed`, and call `typed` on that run";
            (ErrorCode::Waiting, format!("the turn is parked; {way_out}"))
        }
        _ => (ErrorCode::Cancelled, "the turn was cancelled".to_owned()),
    };
    Err(Failure::new(code, why))
}

impl<T: DeserializeOwned + JsonSchema + Send + 'static> IntoFuture for Typed<T> {
    type Output = Result<T, Failure>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { Ok(self.with_outcome().await?.0) })
    }
}

impl<T> fmt::Debug for Typed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Typed").field("run", &self.run).finish_non_exhaustive()
    }
}
