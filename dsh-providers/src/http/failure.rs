//! What went wrong, as one sentence that names the cause and the way out.

use std::error::Error;
use std::fmt::Display;
use std::time::{Duration, SystemTime};

use dsh_core::session::{ErrorCode, Failure};
use reqwest::Response;
use reqwest::header::HeaderMap;
use serde_json::Value;

use super::{Endpoint, ReadError};

const MAX_QUOTED_CHARS: usize = 600;

const OVERFLOW_SIGNS: &[&str] = &[
    "request_too_large",
    "maximum prompt length is",
    "exceeded model token limit",
    "range of input length should be",
    "longer than the model's context length",
    "model's maximum context length",
    "context_length_exceeded",
    "exceed_context_size_error",
    "exceeds the context window",
    "maximum context length is",
    "prompt is too long",
    "input token count",
    "reduce the length of the messages",
    "too large for model with",
];
const QUOTA_SIGNS: &[&str] = &[
    "insufficient_quota",
    "insufficient balance",
    "billing_error",
    "credit balance is too low",
    "api usage limits",
    "exceeded_current_quota",
    "perday",
];
const FILTER_SIGNS: &[&str] =
    &["_policy\"", "_policy_violation", "content_filter", "flagged", "moderation"];
const REQUEST_SIGNS: &[&str] = &["invalid_", "image", "data_residency"];
const KEY_SIGNS: &[&str] = &[
    "invalid_api_key",
    "authentication_error",
    "permission_error",
    "api key not valid",
    "incorrect api key",
];
const NO_MODEL_SIGNS: &[&str] = &[
    "model_not_found",
    "not_found_error",
    "not exist",
    "not found",
    "unknown model",
    "invalid model",
    "not a valid model",
    "supported api model names",
];

/// A server's account of an error.
struct Reported {
    message: String,
    /// Its message, type, code and quotas, in lower case.
    signs: String,
    /// The HTTP status that it names, for an error inside a 200.
    status: Option<u16>,
    /// Gemini asks for its wait here.
    retry_after: Option<Duration>,
}

impl Reported {
    fn new(body: &Value) -> Self {
        let body = body.get(0).unwrap_or(body);
        let error = body.get("error").unwrap_or(body);
        let message =
            [&error["message"], &error["detail"], error].into_iter().find_map(Value::as_str);
        let mut message = message.map_or_else(|| error.to_string(), str::to_owned);
        // OpenRouter's own message says only that the model's maker has refused.
        message.extend(error["metadata"]["raw"].as_str().map(|raw| format!(": {raw}")));
        let status = ["code", "status_code", "status"].iter().find_map(|field| {
            let number = error[field].as_u64().or_else(|| error[field].as_str()?.parse().ok())?;
            u16::try_from(number).ok().filter(|status| (400..600).contains(status))
        });
        let details = error["details"].as_array().into_iter().flatten();
        let quotas = details.clone().flat_map(|it| it["violations"].as_array()).flatten();
        let quotas = String::from_iter(quotas.filter_map(|it| it["quotaId"].as_str()));
        let signs =
            format!("{message} {} {} {quotas}", error["type"], error["code"]).to_lowercase();
        let retry_after = details.into_iter().find_map(|detail| {
            let seconds = detail["retryDelay"].as_str()?.strip_suffix('s')?.parse().ok()?;
            Duration::try_from_secs_f64(seconds).ok()
        });
        Self { message, signs, status, retry_after }
    }

    fn code(&self, status: Option<u16>) -> ErrorCode {
        let shows = |signs: &[&str]| signs.iter().any(|sign| self.signs.contains(sign));
        match status {
            None | Some(400 | 403) if shows(FILTER_SIGNS) => ErrorCode::ContentFilter,
            Some(401 | 403) => ErrorCode::InvalidCredential,
            Some(402) => ErrorCode::Quota,
            _ if shows(QUOTA_SIGNS) => ErrorCode::Quota,
            Some(429) => ErrorCode::RateLimit,
            _ if shows(OVERFLOW_SIGNS) => ErrorCode::ContextWindowExceeded,
            _ if shows(KEY_SIGNS) => ErrorCode::InvalidCredential,
            Some(408 | 504) => ErrorCode::Timeout,
            Some(409 | 500..) => ErrorCode::Server,
            _ if shows(&["model"]) && shows(NO_MODEL_SIGNS) => ErrorCode::UnknownModel,
            None if shows(&["rate_limit"]) => ErrorCode::RateLimit,
            None if !shows(REQUEST_SIGNS) => ErrorCode::Server,
            _ => ErrorCode::InvalidRequest,
        }
    }
}

/// `retry-after-ms`, else `Retry-After` as seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok().map(str::trim);
    let number = |name, per_second: f64| {
        Duration::try_from_secs_f64(text(name)?.parse::<f64>().ok()? / per_second).ok()
    };
    number("retry-after-ms", 1000.0).or_else(|| number("retry-after", 1.0)).or_else(|| {
        let date = httpdate::parse_http_date(text("retry-after")?).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    })
}

fn millis(wait: Duration) -> u64 {
    wait.as_micros().div_ceil(1000).try_into().unwrap_or(u64::MAX)
}

/// The innermost cause, which is the one that says something, and never holds the address.
fn root_cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.last().map_or_else(|| "no reason given".to_owned(), ToString::to_string)
}

impl Endpoint {
    pub(super) fn failure(&self, code: ErrorCode, what: impl Display) -> Failure {
        // The origin and the path leave out a password or a key in the address.
        let (origin, path) = (self.url.origin().ascii_serialization(), self.url.path());
        Failure::new(code, format!("`{}` at {origin}{path} {what}", self.route.provider))
    }

    /// A server's words, fit for a log and a terminal: short, on one line, and with no secret.
    fn quote(&self, text: &str) -> String {
        // A shorter key is a placeholder such as `ollama`, and may well be a word of the message.
        let key = self.key.as_ref().map(|key| key.expose());
        let headers =
            self.route.headers.values().filter_map(|it| it.to_str().ok()?.rsplit(' ').next());
        let keys = key.into_iter().chain(headers).filter(|key| key.len() >= 8);
        let in_query = self.url.query().into_iter().flat_map(|query| query.split('&'));
        let in_query =
            in_query.filter_map(|pair| Some(pair.split_once('=')?.1).filter(|v| v.len() >= 16));
        let secrets = keys.chain(self.url.password()).chain(in_query);
        let text = secrets
            .filter(|secret| !secret.is_empty())
            .fold(text.to_owned(), |text, secret| text.replace(secret, "[redacted]"));
        let printable = text.trim().chars().map(|c| if c.is_control() { ' ' } else { c });
        format!("\"{}\"", printable.take(MAX_QUOTED_CHARS).collect::<String>())
    }

    pub(super) fn unreachable(&self, error: &reqwest::Error) -> Failure {
        let code = if error.is_timeout() { ErrorCode::Timeout } else { ErrorCode::Transport };
        let advice = "check the base URL, the network and that the server is running";
        self.failure(code, format_args!("can't be reached ({}); {advice}", root_cause(error)))
    }

    pub(super) fn lost(&self, error: &reqwest::Error) -> Failure {
        let cause = root_cause(error);
        self.failure(ErrorCode::Transport, format_args!("broke off its reply ({cause}); try again"))
    }

    pub(super) fn refused(&self, response: &Response, body: &[u8]) -> Failure {
        let body =
            serde_json::from_slice(body).unwrap_or_else(|_| String::from_utf8_lossy(body).into());
        let mut failure = self.reported(&Reported::new(&body), Some(response.status().as_u16()));
        failure.retry_after_ms =
            failure.retry_after_ms.max(retry_after(response.headers()).map(millis));
        failure
    }

    /// A 200 whose body is not an event stream.
    pub(super) fn not_a_stream(&self, body: &[u8]) -> Failure {
        match serde_json::from_slice::<Value>(body) {
            Ok(json) if !json.get(0).unwrap_or(&json)["error"].is_null() => {
                self.misread(ReadError::Reported(json))
            }
            _ => {
                let start = self.quote(&String::from_utf8_lossy(body));
                let what = format!("did not stream events; check the base URL. It sent {start}");
                self.failure(ErrorCode::InvalidResponse, what)
            }
        }
    }

    pub(super) fn misread(&self, error: ReadError) -> Failure {
        match error {
            ReadError::Unreadable(error) => {
                let what =
                    format!("sent an event that can't be read: {}", self.quote(&error.to_string()));
                self.failure(ErrorCode::InvalidResponse, what)
            }
            ReadError::Reported(body) => {
                let reported = Reported::new(&body);
                self.reported(&reported, reported.status)
            }
            ReadError::Stopped(code, why) => {
                self.failure(code, format_args!("stopped its reply with {why}"))
            }
        }
    }

    fn reported(&self, reported: &Reported, status: Option<u16>) -> Failure {
        let code = reported.code(status);
        let advice = match (&code, status) {
            (ErrorCode::InvalidCredential, _) if self.key.is_none() => {
                format!("set {}", self.route.key_source)
            }
            (ErrorCode::InvalidCredential, _) => format!("check {}", self.route.key_source),
            (ErrorCode::UnknownModel, _) => "check the model's name".into(),
            (ErrorCode::ContentFilter, _) => "change what is asked".into(),
            (ErrorCode::Quota, _) => "add credit to the account".into(),
            (ErrorCode::ContextWindowExceeded, _) => {
                "send less, or mount the `Compaction` plugin".into()
            }
            (_, Some(300..400)) => "redirects are not followed, so give the final base URL".into(),
            (_, Some(404 | 405)) => "check the base URL, which often ends in `/v1`".into(),
            (code, _) if code.is_transient() => "try again later".into(),
            _ => "check the model's settings and the tools' schemas".into(),
        };
        let answer = status.map_or_else(|| "an error".to_owned(), |status| status.to_string());
        let said = self.quote(&reported.message);
        let mut failure = self.failure(code, format_args!("answered {answer}: {said}; {advice}"));
        (failure.status, failure.retry_after_ms) = (status, reported.retry_after.map(millis));
        failure
    }
}
