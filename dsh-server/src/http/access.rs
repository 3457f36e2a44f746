//! Who may come in.

use axum::Router;
use axum::extract::{OriginalUri, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Redirect, Response};
use dsh_core::credentials::Secret;
use dsh_core::session::Owner;
use dsh_core::session::event::PromptValues;
use dsh_core::{Harness, Prompt, PromptValue};

use super::hub::Hub;
use super::problem::Problem;
use crate::token;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";
const HEADERS: [(&str, &str); 5] = [
    ("content-security-policy", POLICY),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// Who makes a request. Your auth adds it to the request's extensions.
///
/// ```
/// use axum::extract::Request;
/// use axum::middleware::Next;
/// use axum::response::Response;
/// use dsh_server::Caller;
///
/// # fn user_of(_: &Request) -> Option<String> { None }
/// async fn auth(mut request: Request, next: Next) -> Response {
///     if let Some(user) = user_of(&request) {
///         request.extensions_mut().insert(Caller::new(user));
///     }
///     next.run(request).await
/// }
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Caller {
    pub(super) owner: Option<Owner>,
    pub(super) is_operator: bool,
    values: Result<PromptValues, String>,
}

impl Caller {
    /// One who has the sessions of `owner`, and no others.
    pub fn new(owner: impl Into<Owner>) -> Self {
        Self { owner: Some(owner.into()), is_operator: false, values: Ok(PromptValues::new()) }
    }

    /// The person who runs the program: an [operator](Self::operator) who has the sessions with no owner.
    pub fn local() -> Self {
        Self { owner: None, ..Self::new("").operator() }
    }

    /// Lets them run slash commands, and see the plugin tree, which has the ids of all open sessions.
    pub fn operator(self) -> Self {
        Self { is_operator: true, ..self }
    }

    /// Adds a value to each of their prompts, which tools take as [`With<T>`](dsh_core::tool::With).
    pub fn with<T: PromptValue>(mut self, value: T) -> Self {
        self.values = self.values.and_then(|mut values| {
            values.insert(
                T::NAME.into(),
                serde_json::to_value(value).map_err(|error| error.to_string())?,
            );
            Ok(values)
        });
        self
    }

    pub(super) fn sign(&self, prompt: Prompt) -> Result<Prompt, Problem> {
        Ok(prompt.with_values(self.values.clone().map_err(Problem::unavailable)?))
    }

    pub(super) fn name(&self) -> &str {
        self.owner.as_ref().map_or("local", Owner::as_str)
    }

    pub(super) fn check_operator(&self) -> Result<(), Problem> {
        self.is_operator
            .then_some(())
            .ok_or_else(|| Problem::new(StatusCode::FORBIDDEN, "only an operator may do that"))
    }
}

fn authority_of(request: &Request) -> Option<Authority> {
    request
        .uri()
        .authority()
        .cloned()
        .or_else(|| request.headers().get(header::HOST)?.to_str().ok()?.parse().ok())
}

/// A foreign host is how a page reaches loopback by its own name, and a foreign origin how it uses a person's cookie.
fn check_site(request: &Request, hosts: &[String]) -> Result<(), Problem> {
    let refuse = |why| Err(Problem::new(StatusCode::FORBIDDEN, why));
    let mut known = hosts.iter().map(String::as_str).chain(["localhost", "127.0.0.1", "[::1]"]);
    let Some(authority) =
        authority_of(request).filter(|it| known.any(|host| host.eq_ignore_ascii_case(it.host())))
    else {
        return refuse(
            "this server doesn't answer to that `Host`; its operator can add it to its `hosts`",
        );
    };
    let is_own = |origin: &HeaderValue| {
        origin
            .to_str()
            .ok()
            .and_then(|it| it.split_once("://"))
            .is_some_and(|(_, it)| it.eq_ignore_ascii_case(authority.as_str()))
    };
    // A browser sends no origin with a plain GET. Only a page may be reached from elsewhere, by a link.
    let site = request.headers().get("sec-fetch-site").filter(|_| request.uri().path() != "/");
    let is_foreign = site.is_some_and(|it| it != "same-origin" && it != "none");
    if is_foreign || !request.headers().get_all(header::ORIGIN).iter().all(is_own) {
        return refuse("this server takes no requests from other sites' pages");
    }
    Ok(())
}

pub(super) async fn admit(
    State(harness): State<Harness>,
    mut request: Request,
    next: Next,
) -> Response {
    let admitted = harness.context().get::<Hub>().ok_or_else(|| {
        Problem::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the plugin `Server` is not mounted, or has been shut down",
        )
    });
    let admitted = admitted.and_then(|hub| {
        check_site(&request, &hub.config.hosts)?;
        let unknown = || {
            Problem::new(
                StatusCode::UNAUTHORIZED,
                "log in first, or open the address with the token",
            )
        };
        request.extensions().get::<Caller>().map(|_| hub).ok_or_else(unknown)
    });
    let mut response = match admitted {
        Ok(hub) => {
            request.extensions_mut().insert(hub);
            request.extensions_mut().insert(harness.clone());
            next.run(request).await
        }
        Err(problem) => problem.into_response(),
    };
    if let Some(cause) = response.extensions_mut().remove::<Problem>().and_then(|it| it.cause) {
        harness.context().report(format!("a request failed: {cause}"));
    }
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Makes whoever has `token` the [local caller](Caller::local) of a [`router`](super::router).
///
/// Programs send it as `Authorization: Bearer TOKEN`. A browser opens the page with `?token=TOKEN`, and gets a cookie
/// for it. So it should have only letters and digits.
pub fn with_token<S: Clone + Send + Sync + 'static>(
    router: Router<S>,
    token: impl Into<Secret>,
) -> Router<S> {
    router.layer(middleware::from_fn_with_state(token.into(), recognise))
}

async fn recognise(
    State(secret): State<Secret>,
    OriginalUri(uri): OriginalUri,
    mut request: Request,
    next: Next,
) -> Response {
    // Cookies are shared between ports.
    let name = format!("dsh-{}", authority_of(&request).and_then(|it| it.port_u16()).unwrap_or(0));
    let is_known = {
        let cookies = request
            .headers()
            .get_all(header::COOKIE)
            .iter()
            .filter_map(|it| it.to_str().ok())
            .flat_map(|it| it.split(';'));
        let given = cookies.filter_map(|it| it.trim().strip_prefix(&name)?.strip_prefix('='));
        given.chain(token::bearer(request.headers())).any(|it| token::is(&secret, it))
    };
    let is_page = request.method() == Method::GET && request.uri().path() == "/";
    let trades = is_page
        && uri
            .query()
            .and_then(|it| it.strip_prefix("token="))
            .is_some_and(|it| token::is(&secret, it));
    if is_known || trades {
        request.extensions_mut().insert(Caller::local());
    }
    let response = next.run(request).await;
    if !trades || !response.status().is_success() {
        return response;
    }
    let cookie = format!("{name}={}; Path={}; HttpOnly; SameSite=Lax", secret.expose(), uri.path());
    ([(header::SET_COOKIE, cookie)], Redirect::to(uri.path())).into_response()
}
