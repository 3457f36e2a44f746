//! A provider at work.

use std::sync::Arc;
use std::task::{Poll, ready};

use dsh_core::cordis::Context;
use dsh_core::credentials::Secret;
use dsh_core::model::{ChunkStream, ModelAdapter, ModelInfo};
use dsh_core::session::{ErrorCode, Failure, Request};
use futures_util::{FutureExt, StreamExt, stream};
use reqwest::Url;

use super::{Provider, catalogue, parse_url};
use crate::credentials::look_up;
use crate::http::client::Clients;
use crate::http::{Endpoint, Route};
use crate::wire::Setup;

pub(super) struct Adapter(Arc<Shared>);

struct Shared {
    ctx: Context,
    provider: Provider,
    route: Arc<Route>,
    setup: Arc<Setup>,
    key_variable: String,
    url_variable: String,
}

impl Adapter {
    pub(super) fn new(ctx: &Context, provider: Provider, clients: Arc<Clients>) -> Self {
        let name =
            provider.name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let (key_variable, url_variable) = (format!("{name}_API_KEY"), format!("{name}_BASE_URL"));
        let route = Arc::new(Route {
            provider: provider.name.clone(),
            clients,
            headers: provider.headers.clone(),
            key_header: provider.known.key_header,
            key_source: match provider.key {
                Some(_) => "the key given to `.api_key(…)`".into(),
                None => key_variable.clone(),
            },
        });
        let setup = Arc::new(provider.setup.clone());
        Self(Arc::new(Shared {
            ctx: ctx.clone(),
            provider,
            route,
            setup,
            key_variable,
            url_variable,
        }))
    }
}

impl Shared {
    async fn look_up(&self, name: &str) -> Result<Option<Secret>, Failure> {
        look_up(&self.ctx, name)
            .await
            .map_err(|error| Failure::new(ErrorCode::InvalidCredential, error))
    }

    async fn key(&self) -> Result<Option<Secret>, Failure> {
        let mut key = self.provider.key.clone();
        for name in [self.key_variable.as_str()].into_iter().chain(self.provider.known.other_key) {
            if key.is_none() {
                key = self.look_up(name).await?;
            }
        }
        Ok(key.filter(|key| !key.expose().is_empty()))
    }

    async fn chosen_url(&self) -> Result<Option<Url>, Failure> {
        if let Some(url) = &self.provider.base_url {
            return Ok(Some(url.clone()));
        }
        let text = self.look_up(&self.url_variable).await?;
        text.map(|text| parse_url(&self.route.provider, text.expose())).transpose()
    }

    async fn endpoint(&self, model: &str) -> Result<Endpoint, Failure> {
        let (known, name) = (&self.provider.known, &self.route.provider);
        let (key, chosen) = (self.key().await?, self.chosen_url().await?);
        let mut url = match (chosen, known.home) {
            (Some(url), _) => url,
            (None, Some(_)) if key.is_none() && !known.local && self.route.headers.is_empty() => {
                let message = format!("`{name}` needs an API key; set {}", self.key_variable);
                return Err(Failure::new(ErrorCode::InvalidCredential, message));
            }
            (None, Some(home)) => parse_url(name, home)?,
            (None, None) => {
                let message = format!("`{name}` needs an address; set {}", self.url_variable);
                return Err(Failure::new(ErrorCode::InvalidRequest, message));
            }
        };
        // A provider's regions, such as `eu.`, are its home too.
        let domain = || known.home?.strip_prefix("https://api")?.split('/').next();
        let at_home =
            url.host_str().zip(domain()).is_some_and(|(host, domain)| host.ends_with(domain));
        let elsewhere = known
            .elsewhere
            .filter(|_| !at_home && !url.path().trim_end_matches('/').ends_with("/responses"));
        if let Some(path) = known.path.filter(|_| url.path() == "/" && elsewhere.is_none()) {
            url.set_path(path);
        }
        let protocol = elsewhere.unwrap_or(known.protocol);
        protocol.complete(&mut url, model);
        Ok(Endpoint { route: self.route.clone(), protocol, url, key })
    }
}

impl ModelAdapter for Adapter {
    fn stream(&self, request: Request) -> ChunkStream {
        let shared = self.0.clone();
        let opening = async move {
            let endpoint = shared.endpoint(request.header().settings.model.model()).await?;
            endpoint.protocol.stream(endpoint, &shared.setup, &request).await
        };
        // The opening is large, and is freed as soon as the reply begins.
        let (mut opening, mut chunks) = (Some(opening.boxed()), None::<ChunkStream>);
        Box::pin(stream::poll_fn(move |cx| {
            if let Some(pending) = &mut opening {
                let opened = ready!(pending.poll_unpin(cx));
                opening = None;
                chunks = Some(opened?);
            }
            chunks.as_mut().map_or(Poll::Ready(None), |chunks| chunks.poll_next_unpin(cx))
        }))
    }

    fn describe(&self, model: &str) -> ModelInfo {
        let Provider { known, models, .. } = &self.0.provider;
        let listed = (!known.name.is_empty()).then(|| catalogue::find(known.name, model));
        let mut info = listed.flatten().unwrap_or_default();
        for (_, given) in models.iter().filter(|(name, _)| name == model || name == "*") {
            info.context_window = given.context_window.or(info.context_window);
            info.price = given.price.or(info.price);
        }
        info
    }
}
