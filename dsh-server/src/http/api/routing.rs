//! Routes and their OpenAPI document, both made from the handlers' types.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, get, on};
use axum::{Json, Router};
use dsh_core::prelude::*;
use dsh_core::session::store::SessionInfo;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::http::Caller;
use crate::http::hub::Hub;
use crate::http::problem::Problem;

/// No fields.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Nothing {}

/// A request whose caller is known.
pub(super) struct Visit {
    pub(super) harness: Harness,
    pub(super) hub: Arc<Hub>,
    pub(super) caller: Caller,
    pub(super) parts: Parts,
    path: HashMap<String, String>,
}

impl Visit {
    pub(super) fn part(&self, name: &str) -> &str {
        self.path.get(name).map_or("", |it| it)
    }

    pub(super) fn header(&self, name: &str) -> Result<Option<&str>, Problem> {
        let value = self.parts.headers.get(name).map(|it| it.to_str()).transpose();
        value.map_err(|_| Problem::invalid(format_args!("`{name}` must be ASCII")))
    }
}

/// One about a session, which is the caller's. No handler gets at the `id` of its path in another way.
pub(super) struct Own {
    pub(super) visit: Visit,
    pub(super) info: SessionInfo,
}

impl Deref for Own {
    type Target = Visit;

    fn deref(&self) -> &Visit {
        &self.visit
    }
}

pub(super) trait Subject: Sized + Send {
    fn of(visit: Visit, id: Option<String>) -> impl Future<Output = Result<Self, Problem>> + Send;
}

impl Subject for Visit {
    async fn of(visit: Visit, _: Option<String>) -> Result<Self, Problem> {
        Ok(visit)
    }
}

impl Subject for Own {
    async fn of(visit: Visit, id: Option<String>) -> Result<Self, Problem> {
        Ok(Self { info: visit.hub.find(&id.unwrap_or_default(), &visit.caller).await?, visit })
    }
}

fn schema_of<T: JsonSchema>(is_output: bool) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|it| (it.inline_subschemas, it.meta_schema) = (true, None));
    let settings = if is_output { settings.for_serialize() } else { settings };
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

pub(super) trait Described: IntoResponse {
    /// Its entry among an operation's responses.
    fn describe() -> (&'static str, Value);
}

impl<T: Serialize + JsonSchema> Described for Json<T> {
    fn describe() -> (&'static str, Value) {
        (
            "200",
            json!({ "description": "Done.", "content": { "application/json": { "schema": schema_of::<T>(true) } } }),
        )
    }
}

/// The body of a POST, and otherwise the query.
async fn read<S: Subject, I: DeserializeOwned>(request: Request) -> Result<(S, I), Problem> {
    let (mut parts, body) = request.into_parts();
    let path = Path::<HashMap<String, String>>::from_request_parts(&mut parts, &()).await;
    let Path(mut path) = path.map_err(|_| Problem::not_found("route"))?;
    let known = parts
        .extensions
        .remove::<Harness>()
        .zip(parts.extensions.remove::<Arc<Hub>>())
        .zip(parts.extensions.remove::<Caller>());
    let ((harness, hub), caller) =
        known.ok_or_else(|| Problem::unavailable("the request was not admitted"))?;
    let (id, limit, uri) = (
        path.remove("id"),
        hub.config.max_body,
        (parts.method != Method::POST).then(|| parts.uri.clone()),
    );
    let subject = S::of(Visit { harness, hub, caller, parts, path }, id).await?;
    if let Some(uri) = uri {
        return Ok((subject, Query::try_from_uri(&uri).map_err(Problem::invalid)?.0));
    }
    let too_large = |_| {
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, format_args!("a body may have {limit} bytes"))
    };
    let bytes = axum::body::to_bytes(body, limit).await.map_err(too_large)?;
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
    let Json(input) = Json::from_bytes(if json.is_empty() { b"{}" } else { json })
        .map_err(|error| Problem::invalid(error.body_text()))?;
    Ok((subject, input))
}

pub(super) struct Routes {
    router: Router,
    paths: Value,
}

impl Routes {
    pub(super) fn new() -> Self {
        Self { router: Router::new(), paths: json!({}) }
    }

    pub(super) fn add<S, I, O, Fut>(
        mut self,
        method: &Method,
        path: &str,
        summary: &str,
        handler: fn(S, I) -> Fut,
    ) -> Self
    where
        S: Subject + 'static,
        I: DeserializeOwned + JsonSchema + Send + 'static,
        O: Described + 'static,
        Fut: Future<Output = Result<O, Problem>> + Send + 'static,
    {
        let (input, (status, response)) = (schema_of::<I>(false), O::describe());
        let names = path.split('/').filter_map(|it| it.strip_prefix('{')?.strip_suffix('}'));
        let kind = |name| if name == "seq" { "integer" } else { "string" };
        let mut parameters = Vec::from_iter(names.map(|name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": kind(name) } })));
        if input["properties"].get("text").is_some() {
            let about = "Input with a key that the session has had is not added again.";
            parameters.push(json!({ "name": "Idempotency-Key", "in": "header", "description": about, "schema": { "type": "string" } }));
        }
        let refusal = json!({ "description": "Refused.", "content": { "application/json": { "schema": { "$ref": "#/components/schemas/Problem" } } } });
        let id = String::from_iter(
            path.split(['/', '{', '}']).filter(|it| !it.is_empty()).map(|it| format!("_{it}")),
        );
        let verb = method.as_str().to_lowercase();
        let mut operation = json!({ "operationId": format!("{verb}{id}"), "summary": summary, "responses": { status: response, "default": refusal } });
        if method == Method::POST {
            operation["requestBody"] =
                json!({ "content": { "application/json": { "schema": input } } });
        } else {
            let fields = input["properties"].as_object().into_iter().flatten();
            parameters
                .extend(fields.map(
                    |(name, schema)| json!({ "name": name, "in": "query", "schema": schema }),
                ));
        }
        operation["parameters"] = parameters.into();
        self.paths[path][verb] = operation;

        let serve = move |request: Request| async move {
            let (subject, input) = read(request).await?;
            handler(subject, input).await.map(IntoResponse::into_response)
                as Result<Response, Problem>
        };
        let filter = MethodFilter::try_from(method.clone()).unwrap_or(MethodFilter::GET);
        Self { router: self.router.route(&format!("/api{path}"), on(filter, serve)), ..self }
    }

    pub(super) fn finish(self) -> Router {
        let document = Arc::new(json!({
            "openapi": "3.1.0",
            "info": { "title": "dsh", "version": env!("CARGO_PKG_VERSION") },
            "servers": [{ "url": "." }],
            "security": [{ "token": [] }],
            "components": {
                "schemas": { "Problem": schema_of::<Problem>(true) },
                "securitySchemes": { "token": { "type": "http", "scheme": "bearer", "description": "Or the auth of the app that it is in." } },
            },
            "paths": self.paths,
        }));
        self.router.route("/api/openapi.json", get(async move || Json(document)))
    }
}
