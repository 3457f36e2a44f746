//! What follows a failed attempt: the same model again, or another.

use std::time::Duration;

use cordis::{Context, Plugin, Result};
use dsh_session::{CustomEvent, ErrorCode, LogEvent, ModelName};
use serde::{Deserialize, Serialize};

use super::{RequestError, Retry};

/// Plugin: tries a request again after a [transient](ErrorCode::is_transient) failure. It is the base
/// plugin `retry`.
///
/// The wait doubles each time, varies by a tenth, and is never less than the provider asks for.
///
/// ```
/// use dsh_core::model::Retries;
/// use dsh_core::prelude::*;
///
/// let builder = Harness::builder().replace("retry", Retries::up_to(2));
/// ```
#[derive(Debug, Clone, Copy)]
#[must_use = "it does nothing until it is mounted"]
pub struct Retries {
    count: u32,
    first: Duration,
    longest: Duration,
    patience: Duration,
}

/// Five retries.
impl Default for Retries {
    fn default() -> Self {
        Self::up_to(5)
    }
}

/// `llm/retry`: the request that just failed is made again after a wait.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct RetryScheduled {
    /// Which retry on this model it is, from 1.
    pub retry: u32,
    /// The wait, in milliseconds.
    pub delay_ms: u64,
}

impl CustomEvent for RetryScheduled {
    const TYPE: &'static str = "llm/retry";
}

impl Retries {
    /// At most `count` retries for each request and model.
    pub fn up_to(count: u32) -> Self {
        let (first, longest) = (Duration::from_millis(500), Duration::from_secs(10));
        Self { count, first, longest, patience: Duration::from_secs(120) }
    }

    /// Sets the first wait and the longest, which are otherwise half a second and ten seconds.
    pub fn back_off(self, first: Duration, longest: Duration) -> Self {
        Self { first, longest, ..self }
    }

    /// If the provider asks for a longer wait than this, the request fails now. The default is two
    /// minutes.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    async fn wait(self, event: RequestError) -> Result<Option<Retry>> {
        let retry = event.failed.iter().rev().take_while(|it| **it == event.model).count() as u32;
        let asked = Duration::from_millis(event.failure.retry_after_ms.unwrap_or(0));
        if !event.failure.code.is_transient() || retry > self.count || asked > self.patience {
            return Ok(None);
        }
        let runtime = event.agent.context().runtime();
        let doubled = self.first.saturating_mul(2u32.saturating_pow(retry.saturating_sub(1)));
        let least = doubled.min(self.longest).max(asked);
        // Agents that failed together must not come back together.
        let jitter = (least / 10).mul_f64(runtime.random() as f64 / u64::MAX as f64);
        let delay = least.saturating_add(jitter);
        let delay_ms = delay.as_millis().try_into().unwrap_or(u64::MAX);
        event.agent.session().append(LogEvent::custom(&RetryScheduled { retry, delay_ms })?)?;
        runtime.sleep(delay).await;
        Ok(Some(Retry::Same))
    }
}

impl Plugin for Retries {
    type Params = ();

    async fn setup(&self, ctx: Context, (): ()) -> Result<()> {
        let retries = *self;
        // The default gives way to any listener with a better idea.
        ctx.listen().priority(-1).on(move |event: RequestError| retries.wait(event));
        Ok(())
    }
}

/// Plugin: when a model has failed and [`Retries`] has given up, asks the next of these models. The
/// next request starts with the agent's own again.
///
/// It takes over after a transient failure, an unreadable reply, spent quota or an unknown model. A
/// refused key or request is a mistake that it would hide, and so fails the request.
///
/// ```
/// # use dsh_core::prelude::*;
/// use dsh_core::model::Fallback;
///
/// # fn make(harness: &Harness) -> dsh_core::agent::AgentBuilder {
/// harness.agent("deepseek/deepseek-flash").plugin(Fallback::to(["openai/gpt-5", "ollama/qwen3"]))
/// # }
/// ```
#[derive(Debug, Clone)]
#[must_use = "it does nothing until it is mounted"]
pub struct Fallback(Vec<String>);

impl Fallback {
    /// These models, in order, each written `provider/model`.
    pub fn to(models: impl IntoIterator<Item: Into<String>>) -> Self {
        Self(models.into_iter().map(Into::into).collect())
    }
}

impl Plugin for Fallback {
    type Params = ();

    async fn setup(&self, ctx: Context, (): ()) -> Result<()> {
        use ErrorCode::{InvalidResponse, Quota, UnknownModel};
        let models: Vec<ModelName> =
            self.0.iter().map(|it| it.parse()).collect::<Result<_, _>>()?;
        ctx.listen().priority(-2).on(move |event: RequestError| {
            let code = &event.failure.code;
            let unusable = *code == ErrorCode::UnknownPrice && models.contains(&event.model);
            let helps = code.is_transient()
                || unusable
                || matches!(code, InvalidResponse | Quota | UnknownModel);
            let next = models.iter().find(|model| helps && !event.failed.contains(model)).cloned();
            async { Ok(next.map(Retry::With)) }
        });
        Ok(())
    }
}
