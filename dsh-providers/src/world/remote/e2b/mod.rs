//! A sandbox of E2B as a world.

mod envd;

use std::path::PathBuf;
use std::time::Duration;

use dsh_core::cordis::{Context, Inject, Plugin, Result};
use dsh_core::credentials::{Credentials, Secret};
use envd::Envd;
use reqwest::header::HeaderMap;
use reqwest::{Client, Method, RequestBuilder};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::credentials::look_up;
use crate::http::{client, service};

/// How long a sandbox outlives a harness that was killed.
const LEASE: Duration = Duration::from_secs(300);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const ENVD_PORT: u16 = 49983;

/// Plugin: a new [E2B](https://e2b.dev) sandbox from `template` as the [world](dsh_core::world). It is deleted,
/// with its files, when the plugin unloads. Needs the `e2b` feature, and a template with `envd` 0.5.2 or later.
///
/// The key is the [credential](dsh_core::credentials) `E2B_API_KEY`. `E2B_DOMAIN`, `E2B_API_URL` and
/// `E2B_SANDBOX_URL` are read as E2B's own SDKs read them.
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_core::sandbox::{Mode, SandboxPolicy};
///
/// // The machine is the sandbox, so commands need no other.
/// let preset = Preset::new("cloud")
///     .world(dsh_providers::e2b_world("base"))
///     .plugin(SandboxPolicy::new().mode(Mode::FullAccess));
/// ```
pub fn e2b_world(template: impl Into<String>) -> E2bWorld {
    let (template, workspace) = (template.into(), "/home/user".into());
    E2bWorld { template, workspace, existing: None, network: false, passed: Vec::new() }
}

/// The plugin that [`e2b_world`] makes.
#[derive(Debug, Clone)]
#[must_use = "it does nothing until it is mounted"]
pub struct E2bWorld {
    template: String,
    workspace: PathBuf,
    existing: Option<String>,
    network: bool,
    passed: Vec<String>,
}

impl E2bWorld {
    /// Sets the folder that agents work in. The default is `/home/user`.
    pub fn workspace(self, folder: impl Into<PathBuf>) -> Self {
        Self { workspace: folder.into(), ..self }
    }

    /// Lets a new sandbox reach the internet.
    pub fn network(self) -> Self {
        Self { network: true, ..self }
    }

    /// Uses the sandbox with this id in the place of a new one. Its lifetime is left to whoever made it.
    pub fn existing(self, id: impl Into<String>) -> Self {
        Self { existing: Some(id.into()), ..self }
    }

    /// Gives commands these variables of the sandbox too.
    pub fn pass_env(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.passed.extend(names.into_iter().map(Into::into));
        self
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Sandbox {
    #[serde(rename = "sandboxID")]
    id: String,
    domain: Option<String>,
    envd_access_token: Option<String>,
}

#[derive(Clone)]
struct Api {
    ctx: Context,
    client: Client,
    url: String,
}

impl Api {
    async fn ask(&self, method: Method, path: &str, body: Value) -> Result<Vec<u8>> {
        let key =
            look_up(&self.ctx, "E2B_API_KEY").await?.ok_or("E2B needs a key; set E2B_API_KEY")?;
        let request = self
            .client
            .request(method, format!("{}{path}", self.url))
            .header("x-api-key", service::secret_header(&key)?);
        Ok(answer(with_json(request, &body), &key).await?)
    }
}

fn with_json(request: RequestBuilder, body: &Value) -> RequestBuilder {
    let request = request.timeout(REQUEST_TIMEOUT);
    if body.is_null() {
        request
    } else {
        request.header("content-type", "application/json").body(body.to_string())
    }
}

async fn answer(request: RequestBuilder, key: &Secret) -> Result<Vec<u8>, String> {
    service::answer(request, Some(key)).await.map_err(|why| format!("E2B {why}"))
}

fn checked(id: &str) -> Result<&str> {
    let plain =
        !id.is_empty() && id.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_');
    plain.then_some(id).ok_or_else(|| format!("{id:?} is not the id of a sandbox").into())
}

impl Plugin for E2bWorld {
    /// It would otherwise ask for the key before that is provided.
    type Params = Option<Inject<dyn Credentials>>;

    async fn setup(&self, ctx: Context, _: Self::Params) -> Result<()> {
        let setting = async |name| {
            Ok::<_, dsh_core::Error>(look_up(&ctx, name).await?.map(|it| it.expose().to_owned()))
        };
        let domain = setting("E2B_DOMAIN").await?.unwrap_or("e2b.app".into());
        let url = setting("E2B_API_URL").await?.unwrap_or(format!("https://api.{domain}"));
        let url = url.trim_end_matches('/').to_owned();
        let api = Api { ctx: ctx.clone(), client: client::for_service(&url)?, url };

        let lease = json!({ "timeout": LEASE.as_secs() });
        let new = json!({ "templateID": self.template, "timeout": LEASE.as_secs(), "allow_internet_access": self.network });
        let sandbox = match &self.existing {
            Some(id) => {
                api.ask(
                    Method::POST,
                    &format!("/v2/sandboxes/{}/connect", checked(id)?),
                    lease.clone(),
                )
                .await?
            }
            None => api.ask(Method::POST, "/v2/sandboxes", new).await?,
        };
        let sandbox: Sandbox =
            serde_json::from_slice(&sandbox).map_err(|_| "E2B did not describe a sandbox")?;
        let id = checked(&sandbox.id)?;
        if self.existing.is_none() {
            let (own, path) = (api.clone(), format!("/sandboxes/{id}"));
            let renewal = format!("{path}/timeout");
            ctx.defer(move || async move {
                own.ask(Method::DELETE, &path, Value::Null).await.map(drop)
            });
            let api = api.clone();
            ctx.interval(LEASE / 5, move || async move {
                api.ask(Method::POST, &renewal, lease).await.map(drop)
            });
        }

        let own_url = format!("https://{ENVD_PORT}-{id}.{}", sandbox.domain.unwrap_or(domain));
        let url = setting("E2B_SANDBOX_URL").await?.unwrap_or(own_url);
        let token = Secret::from(sandbox.envd_access_token.unwrap_or_default());
        let mut headers = HeaderMap::new();
        headers.insert("e2b-sandbox-id", id.try_into()?);
        headers.insert("e2b-sandbox-port", ENVD_PORT.into());
        if !token.expose().is_empty() {
            headers.insert("x-access-token", service::secret_header(&token)?);
        }
        let envd = Envd::new(ctx.scope("streams")?, &url, headers, token)?;
        super::provide(
            &ctx,
            format!("e2b {}", self.existing.as_ref().unwrap_or(&self.template)),
            envd,
            &self.workspace,
            &self.passed,
        )
        .await
    }
}
