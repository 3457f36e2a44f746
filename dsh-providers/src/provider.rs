//! A provider: a name, an address, a key and a dialect.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use dsh_core::cordis::{Context, Inject, Plugin, Result};
use dsh_core::model::{ChunkStream, ModelAdapter, Models};
use dsh_core::session::{ErrorCode, Failure, Request};
use futures_util::stream;
use secrecy::SecretString;

use crate::chat::{self, Dialect};
use crate::http::{Clients, Endpoint};

/// A Chat Completions server. As a plugin it serves the models named `NAME/…`.
///
/// What is not set here is read from the environment at each request, so keys can rotate: the
/// provider `deepseek` reads `DEEPSEEK_API_KEY` and `DEEPSEEK_BASE_URL`. A key goes only to the base
/// URL, since redirects are not followed, and never appears in an error or the log.
///
/// ```
/// use dsh_providers::Provider;
///
/// let gateway = Provider::compatible("gateway", "https://llm.example.com/v1").api_key("secret");
/// assert!(!format!("{gateway:?}").contains("secret"));
/// ```
#[derive(Clone)]
#[must_use = "a provider does nothing until it is mounted"]
pub struct Provider {
    name: String,
    /// The provider's own address, which always wants a key.
    home: Option<&'static str>,
    base_url: Option<String>,
    key: Option<SecretString>,
    dialect: Dialect,
    idle_timeout: Duration,
}

impl Provider {
    fn new(name: &str, home: Option<&'static str>, dialect: Dialect) -> Self {
        let idle_timeout = Duration::from_secs(300);
        Self { name: name.to_owned(), home, base_url: None, key: None, dialect, idle_timeout }
    }

    /// DeepSeek, as `deepseek`.
    pub fn deepseek() -> Self {
        Self::new("deepseek", Some("https://api.deepseek.com"), Dialect::DeepSeek)
    }

    /// OpenAI, as `openai`.
    pub fn openai() -> Self {
        Self::new("openai", Some("https://api.openai.com/v1"), Dialect::OpenAi)
    }

    /// Any server that answers `POST {base_url}/chat/completions`. It needs no key.
    pub fn compatible(name: &str, base_url: impl Into<String>) -> Self {
        Self::new(name, None, Dialect::Compatible).base_url(base_url)
    }

    /// Sets the address, in the place of `NAME_BASE_URL`.
    pub fn base_url(self, base_url: impl Into<String>) -> Self {
        Self { base_url: Some(base_url.into()), ..self }
    }

    /// Sets the key, in the place of `NAME_API_KEY`.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into().trim().into()), ..self }
    }

    /// How long the server may send nothing before the attempt fails. The default is five minutes.
    /// One that sends only keep-alives gets three times as long.
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { idle_timeout, ..self }
    }

    fn variable(&self, suffix: &str) -> String {
        let name =
            self.name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        format!("{name}_{suffix}")
    }

    fn endpoint(&self) -> Result<Endpoint, Failure> {
        let read = |variable: &str| {
            let value = std::env::var(variable).ok()?;
            Some(value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let key_variable = self.variable("API_KEY");
        let key = self.key.clone().or_else(|| read(&key_variable).map(SecretString::from));
        let base_url = self.base_url.clone().or_else(|| read(&self.variable("BASE_URL")));
        if key.is_none() && base_url.is_none() {
            let message = format!("`{}` needs an API key; set {key_variable}", self.name);
            return Err(Failure::new(ErrorCode::InvalidCredential, message));
        }
        let key_source = if self.key.is_some() {
            "the key given to `.api_key(…)`".into()
        } else {
            key_variable
        };
        let base_url = base_url.as_deref().or(self.home).unwrap_or_default();
        Endpoint::new(&self.name, base_url, chat::PATH, key, key_source, self.idle_timeout)
    }
}

/// Shows no address, since one may hold a password.
impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Provider").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Plugin for Provider {
    type Params = Inject<Models>;

    async fn setup(&self, ctx: Context, models: Inject<Models>) -> Result<()> {
        if self.name.is_empty() || self.name.contains('/') {
            return Err("a provider's name is the part of `provider/model` before the slash".into());
        }
        if let Some(base_url) = &self.base_url {
            crate::http::parse_url(&self.name, base_url)?;
        }
        models.register(
            &ctx,
            &self.name,
            Adapter { provider: self.clone(), clients: Arc::default() },
        )?;
        Ok(())
    }

    fn name(&self) -> &str {
        &self.name
    }
}

struct Adapter {
    provider: Provider,
    clients: Arc<Clients>,
}

impl ModelAdapter for Adapter {
    fn stream(&self, request: Request) -> ChunkStream {
        match self.provider.endpoint() {
            Ok(endpoint) => {
                chat::stream(self.clients.clone(), endpoint, self.provider.dialect, &request)
            }
            Err(failure) => Box::pin(stream::iter([Err(failure)])),
        }
    }
}
