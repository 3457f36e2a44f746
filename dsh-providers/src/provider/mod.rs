//! A provider: a name, a protocol, an address and a key.

mod adapter;
mod catalogue;
mod known;

use std::fmt;
use std::sync::Arc;

use adapter::Adapter;
pub use catalogue::catalogue;
use dsh_core::cordis::{BoxPlugin, Context, Inject, IntoPlugin, Plugin, Result};
use dsh_core::credentials::Secret;
use dsh_core::model::{ModelInfo, Models};
use dsh_core::session::{ErrorCode, Failure};
use known::Known;
#[cfg(feature = "mcp")]
pub(crate) use known::is_model_key;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{ClientBuilder, Proxy, Url};
use serde_json::Value;

use crate::Protocol;
use crate::http::client::{self, Clients};
use crate::wire::Setup;

/// Plugin: every provider that [`Provider::named`] knows, with its defaults. A [`Provider`] of the same name
/// takes the place of one.
pub fn models() -> BoxPlugin {
    let mount = |ctx: Context, models: Inject<Models>| async move {
        let clients = Arc::<Clients>::default();
        for known in known::ALL {
            let adapter = Adapter::new(&ctx, Provider::of(known.name, *known), clients.clone());
            models.register_default(&ctx, known.name, adapter)?;
        }
        Ok(())
    };
    mount.named("dsh_providers::models")
}

/// A model server. As a plugin it serves the models named `NAME/…`.
///
/// A key or an address that is not set here is asked for at each request, so it can rotate: the provider
/// `deepseek` asks for `DEEPSEEK_API_KEY` and `DEEPSEEK_BASE_URL`. They come from the
/// [`Credentials`](dsh_core::credentials::Credentials) service, or without one from the environment. A key
/// goes only to the base URL, since redirects are not followed, and never appears in an error or the log.
///
/// ```
/// use dsh_core::model::{ModelInfo, Price};
/// use dsh_providers::{Protocol, Provider};
///
/// let gateway = Provider::new("gateway", Protocol::Anthropic)
///     .base_url("https://llm.example.com")
///     .api_key("secret")
///     .header("x-team", "support")
///     .model("house-model", ModelInfo::new().context_window(200_000).price(Price::new(1.0, 5.0)));
/// assert!(!format!("{gateway:?}").contains("secret"));
/// ```
#[derive(Clone)]
#[must_use = "a provider does nothing until it is mounted"]
pub struct Provider {
    known: Known,
    name: String,
    headers: HeaderMap,
    /// Each mount builds its own, so that its connections end with it.
    client: Option<Arc<dyn Fn() -> ClientBuilder + Send + Sync>>,
    setup: Setup,
    base_url: Option<Url>,
    key: Option<Secret>,
    models: Vec<(String, ModelInfo)>,
    /// The first mistake in its setup, which is reported when it is mounted.
    flaw: Option<String>,
}

fn parse_url(provider: &str, base_url: &str) -> Result<Url, Failure> {
    let url = Url::parse(base_url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| {
        let message = format!(
            "the base URL of `{provider}` is not an http(s) address; \
             write it like `http://localhost:8080/v1`"
        );
        Failure::new(ErrorCode::InvalidRequest, message)
    })
}

impl Provider {
    fn of(name: &str, known: Known) -> Self {
        Self {
            known,
            name: name.to_owned(),
            headers: HeaderMap::new(),
            client: None,
            setup: Setup { quirks: known.quirks, patches: Vec::new() },
            base_url: None,
            key: None,
            models: Vec::new(),
            flaw: None,
        }
    }

    fn flawed(self, flaw: impl fmt::Display) -> Self {
        Self { flaw: self.flaw.or_else(|| Some(flaw.to_string())), ..self }
    }

    /// A provider of your own, at `NAME_BASE_URL` unless it is [given an address](Self::base_url). It needs
    /// no key.
    pub fn new(name: &str, protocol: Protocol) -> Self {
        Self::of(name, Known { protocol, ..known::UNKNOWN })
    }

    /// Short for a [`new`](Self::new) provider that speaks Chat Completions at `base_url`.
    pub fn compatible(name: &str, base_url: impl AsRef<str>) -> Self {
        Self::new(name, Protocol::ChatCompletions).base_url(base_url)
    }

    /// A known provider, to be set up differently: `anthropic`, `azure`, `deepseek`, `gemini`, `groq`,
    /// `llamacpp`, `mistral`, `moonshot`, `ollama`, `openai`, `openrouter`, `qwen`, `together`, `vllm`, `xai`
    /// or `zai`.
    pub fn named(name: &str) -> Self {
        match known::ALL.iter().find(|known| known.name == name) {
            Some(known) => Self::of(name, *known),
            None => {
                let names = Vec::from_iter(known::ALL.iter().map(|known| known.name)).join(", ");
                let flaw = format!(
                    "no provider `{name}` is known; use `Provider::new`, or one of: {names}"
                );
                Self::of(name, known::UNKNOWN).flawed(flaw)
            }
        }
    }

    /// Serves `name/…` instead, with the key and the address of that name: for a second account or region.
    pub fn rename(mut self, name: &str) -> Self {
        (self.name, self.known.other_key) = (name.to_owned(), None);
        self
    }

    /// Sets the protocol.
    pub fn protocol(self, protocol: Protocol) -> Self {
        Self { known: Known { protocol, elsewhere: None, ..self.known }, ..self }
    }

    /// Sets the address, in the place of `NAME_BASE_URL`.
    pub fn base_url(self, base_url: impl AsRef<str>) -> Self {
        match parse_url(&self.name, base_url.as_ref()) {
            Ok(url) => Self { base_url: Some(url), ..self },
            Err(flaw) => self.flawed(flaw),
        }
    }

    /// Sets the key, in the place of `NAME_API_KEY`.
    pub fn api_key(self, key: impl Into<Secret>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Adds a header to each request, in the place of any with its name. Its value is kept secret.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        let (Ok(header), Ok(mut value)) =
            (HeaderName::try_from(name), HeaderValue::try_from(value.trim()))
        else {
            return self.flawed(format_args!(
                "the header {name:?} has a character that HTTP doesn't allow"
            ));
        };
        value.set_sensitive(true);
        self.headers.insert(header, value);
        self
    }

    /// Merges this JSON object into each request's body, as a merge patch: objects merge, `null` removes a
    /// field, and all else replaces.
    ///
    /// What the model sees must come from the log, so the conversation, the system prompt, the tools and the
    /// model can't be set here.
    pub fn extra_body(mut self, fields: Value) -> Self {
        const LOGGED: [&str; 10] = [
            "contents",
            "input",
            "instructions",
            "messages",
            "model",
            "stream",
            "system",
            "systemInstruction",
            "system_instruction",
            "tools",
        ];
        if !fields.is_object() {
            return self.flawed("the extra body must be a JSON object");
        }
        if let Some(field) = LOGGED.iter().find(|field| fields.get(field).is_some()) {
            return self.flawed(format_args!(
                "the extra body can't set `{field}`; that is the agent's to set"
            ));
        }
        self.setup.patches.push(fields);
        self
    }

    /// Sends every request through this HTTP proxy. Otherwise `HTTPS_PROXY` and its kin apply, except to
    /// plain HTTP on this machine.
    pub fn proxy(self, url: &str) -> Self {
        match Proxy::all(url) {
            Ok(proxy) => self.http_client(move || client::builder().proxy(proxy.clone())),
            Err(_) => self.flawed(
                "the proxy is not an address; write it like `http://proxy.example.com:3128`",
            ),
        }
    }

    /// Sends requests with a client of your own, such as one with other trust roots, in the place of any
    /// [`proxy`](Self::proxy). It is built when the provider is mounted, with redirects off.
    pub fn http_client(self, client: impl Fn() -> ClientBuilder + Send + Sync + 'static) -> Self {
        Self { client: Some(Arc::new(client)), ..self }
    }

    /// Says what is known of `model`, or with `*` of every model, over what the [`catalogue`] and earlier
    /// calls say.
    pub fn model(mut self, model: &str, info: ModelInfo) -> Self {
        self.models.push((model.to_owned(), info));
        self
    }
}

/// Shows no address, since one may hold a password.
impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Provider").field("name", &self.name()).finish_non_exhaustive()
    }
}

impl Plugin for Provider {
    type Params = Inject<Models>;

    async fn setup(&self, ctx: Context, models: Inject<Models>) -> Result<()> {
        if self.name().is_empty() || self.name().contains('/') {
            return Err("a provider's name is the part of `provider/model` before the slash".into());
        }
        self.flaw.clone().map_or(Ok(()), Err)?;
        let clients = self.client.as_ref().map(|client| Clients::custom(client())).transpose();
        let clients =
            clients.map_err(|error| format!("its HTTP client can't be built: {error}"))?;
        let adapter = Adapter::new(&ctx, self.clone(), Arc::new(clients.unwrap_or_default()));
        models.register(&ctx, self.name(), adapter)?;
        Ok(())
    }

    fn name(&self) -> &str {
        &self.name
    }
}
