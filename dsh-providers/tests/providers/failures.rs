//! Each failure gives one clear error, with no hang, and the session goes on.

use std::time::Duration;

use dsh_core::model::IdleTimeout;
use dsh_core::prelude::*;
use dsh_core::session::{ErrorCode, Failure, LogEvent};
use dsh_providers::Provider;
use tokio::net::TcpSocket;

use crate::server::{End, Response, Server};
use crate::{KEY, Reading, agent_on, delta, says};

fn error(status: u16, error: serde_json::Value) -> Response {
    Response::status(status, json!({ "error": error }).to_string())
}

/// The failure of a first prompt, with the server's address written as `URL`. A second succeeds.
async fn recovers_from(response: Response) -> Failure {
    let server = Server::start([response, says("Back.")]).await;
    let agent = agent_on(server.provider()).await;
    let mut failure = agent.run("One").await.unwrap_err();
    assert_eq!(agent.run("Two").await.unwrap().text(), "Back.");
    assert_eq!(server.received().len(), 2);

    let log = agent.log().await.unwrap();
    let errors = log.records().filter(|record| matches!(record.event, LogEvent::RequestError(_)));
    assert_eq!(errors.count(), 1);
    assert!(!serde_json::to_string(&log.records().collect::<Vec<_>>()).unwrap().contains(KEY));
    failure.message = failure.message.replace(&format!("{}/chat/completions", server.url), "URL");
    failure
}

#[tokio::test]
async fn a_wrong_key_is_named_and_never_repeated() {
    let failure = recovers_from(error(401, json!({ "message": format!("Bad key {KEY}") }))).await;
    assert_eq!((failure.code, failure.status), (ErrorCode::InvalidCredential, Some(401)));
    assert_eq!(
        failure.message,
        "`test` at URL answered 401: \"Bad key [redacted]\"; check the key given to `.api_key(…)`"
    );
}

#[tokio::test]
async fn an_unknown_model_is_named() {
    for response in [
        error(404, json!({ "message": "The model `x` does not exist", "code": "model_not_found" })),
        error(400, json!({ "message": "Model Not Exist", "type": "invalid_request_error" })),
    ] {
        let failure = recovers_from(response).await;
        assert_eq!(failure.code, ErrorCode::UnknownModel);
        assert!(failure.message.ends_with("check the model's name"), "{failure}");
    }
}

#[tokio::test]
async fn an_unreachable_server_fails_at_once_and_is_used_when_it_comes_up() {
    // The port is ours, and refuses connections until it listens.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    let url = format!("http://user:hunter2@{address}/v1?key=hunter2");
    let agent = agent_on(Provider::compatible("test", url)).await;

    let failure = agent.run("One").await.unwrap_err();
    assert_eq!(failure.code, ErrorCode::Transport);
    let start = format!("`test` at http://{address}/v1/chat/completions can't be reached (");
    assert!(
        failure.message.starts_with(&start) && !failure.message.contains("hunter2"),
        "{failure}"
    );

    let _server = Server::on(socket.listen(1).unwrap(), [says("Up.")]);
    assert_eq!(agent.run("Two").await.unwrap().text(), "Up.");
}

#[tokio::test]
async fn a_missing_model_plugin_is_named_and_can_be_mounted_later() {
    let harness = Harness::builder().start().await.unwrap();
    let agent = harness.agent("test/model").create().await.unwrap();
    let expected = "no model provider is named `test`; \
                    mount a model plugin, such as `.plugin(dsh_providers::models())`";
    assert_eq!(agent.run("One").await, Err(Failure::new(ErrorCode::NoAdapter, expected)));

    let server = Server::start([says("Here.")]).await;
    harness.context().plugin(server.provider()).await.unwrap();
    assert_eq!(agent.run("Two").await.unwrap().text(), "Here.");
}

#[tokio::test]
async fn statuses_and_phrases_give_their_codes() {
    let said = |status, message: &str| error(status, json!({ "message": message }));
    for (response, code) in [
        (said(402, "Insufficient Balance"), ErrorCode::Quota),
        (error(429, json!({ "message": "Pay.", "code": "insufficient_quota" })), ErrorCode::Quota),
        (said(429, "Slow down"), ErrorCode::RateLimit),
        (
            said(400, "This model's maximum context length is 8 tokens"),
            ErrorCode::ContextWindowExceeded,
        ),
        (
            error(400, json!({ "type": "exceed_context_size_error" })),
            ErrorCode::ContextWindowExceeded,
        ),
        (said(400, "Please reduce the length of the messages"), ErrorCode::ContextWindowExceeded),
        (
            said(400, "Prompt is too large for model with 8 maximum"),
            ErrorCode::ContextWindowExceeded,
        ),
        (said(400, "Your input exceeds the context window"), ErrorCode::ContextWindowExceeded),
        (said(400, "This model's maximum prompt length is 8"), ErrorCode::ContextWindowExceeded),
        (
            error(
                400,
                json!({ "message": "Provider returned error", "metadata": { "raw": "prompt is too long" } }),
            ),
            ErrorCode::ContextWindowExceeded,
        ),
        (said(403, "Your input was flagged"), ErrorCode::ContentFilter),
        (error(200, json!({ "code": "bio_policy" })), ErrorCode::ContentFilter),
        (error(200, json!({ "code": "image_too_large" })), ErrorCode::InvalidRequest),
        (said(422, "Bad temperature"), ErrorCode::InvalidRequest),
        (said(408, "Too slow"), ErrorCode::Timeout),
        (Response::status(502, "<html>Bad gateway</html>"), ErrorCode::Server),
        (Response::status(200, "<html>Welcome</html>"), ErrorCode::InvalidResponse),
        (said(200, "Rate_limit reached"), ErrorCode::RateLimit),
    ] {
        assert_eq!(recovers_from(response).await.code, code);
    }
}

#[tokio::test]
async fn a_wrong_path_points_to_the_base_url_and_a_servers_text_stays_text() {
    let failure = recovers_from(Response::status(404, "\u{1b}[2JNot\nFound")).await;
    assert_eq!(
        failure.message,
        "`test` at URL answered 404: \" [2JNot Found\"; check the base URL, which often ends in `/v1`"
    );
}

#[tokio::test]
async fn the_wait_that_a_server_asks_for_is_kept() {
    for (name, value, wait) in [
        ("retry-after", "1.5", Some(1500)),
        ("retry-after-ms", "20", Some(20)),
        ("retry-after", "Wed, 21 Oct 2015 07:28:00 GMT", Some(0)),
        ("retry-after", "-1", None),
    ] {
        let response = Response::status(429, "").header(name, value);
        assert_eq!(Reading::of(response).await.reply.unwrap_err().retry_after_ms, wait);
    }
}

#[tokio::test]
async fn a_redirect_is_not_followed_with_the_key() {
    let elsewhere = Server::start([]).await;
    let failure = recovers_from(Response::status(307, "").header("location", &elsewhere.url)).await;
    assert!(failure.message.ends_with("redirects are not followed, so give the final base URL"));
    assert_eq!(elsewhere.received().len(), 0);
}

#[tokio::test]
async fn a_server_that_goes_quiet_or_only_pings_times_out() {
    for end in [End::Mute, End::Hang, End::Ping] {
        let server =
            Server::start([Response::events(delta(json!({ "content": "So" }))).then(end)]).await;
        let builder = Harness::builder().without("retry").plugin(server.provider());
        let harness =
            builder.replace("idle_timeout", IdleTimeout(Duration::from_millis(50))).start();
        let agent = harness.await.unwrap().agent("test/model").create().await.unwrap();
        assert_eq!(agent.run("Go.").await.unwrap_err().code, ErrorCode::Timeout);
    }
}

#[tokio::test]
async fn a_cancel_hangs_up_and_keeps_the_text_so_far() {
    let server =
        Server::start([Response::events(delta(json!({ "content": "So" }))).then(End::Hang)]).await;
    let mut run = agent_on(server.provider()).await.run("Go.");
    while !matches!(run.next().await.unwrap(), RunEvent::Text { .. }) {}
    run.cancel();
    let outcome = run.await.unwrap();
    assert_eq!((outcome.text().as_str(), outcome.is_completed()), ("So", false));
    server.hung_up().await;
}

#[tokio::test]
async fn a_malformed_base_url_stops_the_start() {
    let started =
        Harness::builder().plugin(Provider::compatible("test", "localhost:8080")).start().await;
    assert!(started.unwrap_err().to_string().contains("write it like `http://localhost:8080/v1`"));
}

#[tokio::test]
async fn a_key_with_a_control_character_is_not_sent() {
    let server = Server::start([]).await;
    let failure =
        agent_on(server.provider().api_key("a\nb: c")).await.run("Go.").await.unwrap_err();
    assert_eq!((failure.code, server.received().len()), (ErrorCode::InvalidCredential, 0));
}
