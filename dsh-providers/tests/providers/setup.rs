//! Providers as data: addresses, keys, headers, bodies, proxies and prices.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use dsh_core::credentials::Credentials;
use dsh_core::model::{ModelInfo, Models, Price};
use dsh_core::prelude::*;
use dsh_core::session::{ErrorCode, Usd};
use dsh_core::testing::check_credentials;
use dsh_providers::Protocol::{Anthropic, ChatCompletions, Gemini, Responses};
use dsh_providers::{Provider, catalogue, credentials_file, models, reqwest};

use crate::fakes::{reply, respond};
use crate::server::{Response, Server};
use crate::{KEY, agent_on, says};

fn write_private(path: &Path, text: impl AsRef<[u8]>) {
    std::fs::write(path, text).unwrap();
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o600)).unwrap();
}

#[tokio::test]
async fn each_known_provider_finds_its_address_and_key_by_name() -> Result<()> {
    let chat = |name| (name, ChatCompletions, "/chat/completions", "authorization: Bearer");
    let local = |name| (name, ChatCompletions, "/v1/chat/completions", "authorization: Bearer");
    let hosted = [
        "deepseek",
        "groq",
        "mistral",
        "moonshot",
        "openai",
        "openrouter",
        "qwen",
        "together",
        "xai",
        "zai",
    ];
    let others = [
        ("anthropic", Anthropic, "/v1/messages", "x-api-key:"),
        ("azure", Responses, "/openai/v1/responses", "api-key:"),
        (
            "gemini",
            Gemini,
            "/v1beta/models/a%2F..%3Fb:streamGenerateContent?alt=sse",
            "x-goog-api-key:",
        ),
    ];
    let file = tempfile::NamedTempFile::new()?;
    let harness =
        Harness::builder().plugin(models()).plugin(credentials_file(file.path())).start().await?;
    let all =
        hosted.map(chat).into_iter().chain(["llamacpp", "ollama", "vllm"].map(local)).chain(others);
    for (name, protocol, path, key_header) in all {
        let server = Server::start([respond(protocol, reply("", "Hi.", &[]))]).await;
        let origin = server.url.trim_end_matches("/v1");
        write_private(file.path(), format!("{name}_BASE_URL={origin}\n{name}_API_KEY={KEY}"));
        assert_eq!(
            harness.agent(format!("{name}/a/..?b")).create().await?.run("Go.").await?.text(),
            "Hi."
        );
        let head = server.received().remove(0).head;
        assert!(head.starts_with(&format!("POST {path} ")), "{head}");
        assert_eq!(
            (head.matches(KEY).count(), head.contains(&format!("\n{key_header} {KEY}"))),
            (1, true)
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_provider_of_the_same_name_takes_a_defaults_place_and_a_key_can_rotate() -> Result<()> {
    let (server, file) =
        (Server::start([says("A"), says("B")]).await, tempfile::NamedTempFile::new()?);
    let builder = Harness::builder()
        .plugin(Provider::named("deepseek").base_url(&server.url))
        .plugin(models());
    let harness = builder.plugin(credentials_file(file.path())).start().await?;
    let agent = harness.agent("deepseek/deepseek-flash").create().await?;
    for key in ["first", "second"] {
        write_private(file.path(), format!("DEEPSEEK_API_KEY={key}"));
        agent.run("Go.").await?;
        assert!(server.received().pop().unwrap().head.contains(&format!("Bearer {key}\r\n")));
    }
    let harness =
        Harness::builder().plugin(Provider::named("xai").rename("keyless")).start().await?;
    let failure = harness.agent("keyless/grok").create().await?.run("Go.").await.unwrap_err();
    assert_eq!(failure.message, "`keyless` needs an API key; set KEYLESS_API_KEY");
    Ok(())
}

async fn key_in(text: impl AsRef<[u8]>) -> Result<Option<String>> {
    let file = tempfile::NamedTempFile::new()?;
    write_private(file.path(), text);
    let harness = Harness::builder().plugin(credentials_file(file.path())).start().await?;
    let credentials = harness.context().get::<dyn Credentials>().unwrap();
    Ok(credentials.get("TEST_API_KEY").await?.map(|key| key.expose().to_owned()))
}

#[tokio::test]
async fn a_credentials_file_is_read_as_people_write_it_and_never_quoted() -> Result<()> {
    for text in [
        "\u{feff}TEST_API_KEY=sk-1\r\n\r\n",
        "# Keys\rexport test_api_key = \"sk-1\"  # mine\r",
        "\tTEST_API_KEY='sk-1'\nOTHER= # none\nTEST_API_KEY=sk-1 ",
    ] {
        assert_eq!(key_in(text).await?.as_deref(), Some("sk-1"), "{text:?}");
    }
    for (text, why) in [
        (&b"\nsk-secret"[..], "line 2 is not"),
        (b"TEST_API_KEY=\"sk-secret", "line 1 is not"),
        ("TEST_API_KEY=\u{201c}sk-secret\u{201d}".as_bytes(), "line 1 is not"),
        (b"TEST_API_KEY=sk-secret\ntest_api_key=sk-secret2", "lines 1 and 2"),
        (b"\xff\xfeT\0", "UTF-8"),
    ] {
        let error = key_in(text).await.unwrap_err().to_string();
        assert!(error.contains(why) && !error.contains("secret"), "{error}");
    }
    let file = tempfile::NamedTempFile::new()?;
    let start = || Harness::builder().plugin(credentials_file(file.path())).start();
    let harness = start().await?;
    let set = async |name: &str, value: &str| write_private(file.path(), format!("{name}={value}"));
    check_credentials(&*harness.context().get::<dyn Credentials>().unwrap(), set).await;
    std::fs::set_permissions(file.path(), PermissionsExt::from_mode(0o640))?;
    assert!(start().await.unwrap_err().to_string().contains("chmod 600"));
    Ok(())
}

#[tokio::test]
async fn headers_and_extra_fields_are_sent_and_a_header_is_never_quoted() {
    let server = Server::start([Response::status(400, "Bad token tok-0123456789")]).await;
    let extra = json!({ "seed": 7, "stream_options": { "x": 1 }, "temperature": null });
    let provider =
        server.provider().header("Authorization", "Token tok-0123456789").extra_body(extra);
    let failure = agent_on(provider).await.run("Go.").await.unwrap_err();
    assert!(failure.message.contains("Bad token [redacted]"), "{failure}");
    let sent = server.received().remove(0);
    assert!(sent.head.contains("authorization: Token tok-0123456789") && !sent.head.contains(KEY));
    assert_eq!(
        (&sent.json()["seed"], &sent.json()["stream_options"]),
        (&json!(7), &json!({ "include_usage": true, "x": 1 }))
    );
}

#[tokio::test]
async fn a_mistake_in_a_setup_stops_the_start() {
    let good = || Provider::compatible("test", "http://localhost/v1");
    for (provider, why) in [
        (Provider::named("antropic"), "one of: anthropic"),
        (good().header("x", "a\nb"), "HTTP doesn't allow"),
        (good().extra_body(json!([])), "JSON object"),
        (good().extra_body(json!({ "messages": [] })), "can't set `messages`"),
        (good().proxy("http://"), "the proxy is not an address"),
    ] {
        let error = Harness::builder().plugin(provider).start().await.unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
}

#[tokio::test]
async fn a_proxy_and_a_client_of_ones_own_are_used_and_follow_no_redirect() {
    let (proxy, target) = (Server::start([says("Relayed.")]).await, Server::start([]).await);
    assert_eq!(
        agent_on(target.provider().proxy(&proxy.url)).await.run("Go.").await.unwrap().text(),
        "Relayed."
    );
    assert!(proxy.received()[0].head.starts_with(&format!("POST {}/chat", target.url)));

    let server = Server::start([Response::status(302, "").header("location", &target.url)]).await;
    let provider = server
        .provider()
        .protocol(Anthropic)
        .http_client(|| reqwest::Client::builder().no_proxy().user_agent("mine"));
    assert_eq!(
        agent_on(provider).await.run("Go.").await.unwrap_err().code,
        ErrorCode::InvalidRequest
    );
    assert!(server.received()[0].head.contains("user-agent: mine") && target.received().is_empty());
}

#[tokio::test]
async fn the_catalogue_prices_replies_and_can_be_overruled() -> Result<()> {
    let rows =
        include_str!("../../src/provider/catalogue.tsv").lines().filter(|it| !it.starts_with('#'));
    assert_eq!(catalogue().filter(|(_, info)| info.price.is_some()).count(), rows.count());
    assert!(catalogue().filter(|(_, info)| info.context_window.is_some()).count() >= 40);

    let server = Server::start([respond(ChatCompletions, reply("", "Hi.", &[]))]).await;
    let own = Provider::named("zai")
        .base_url(&server.url)
        .model("*", ModelInfo::new().price(Price::new(1.0, 2.0)));
    let harness = Harness::builder().plugin(models()).plugin(own).start().await?;
    let registry = harness.context().get::<Models>().unwrap();
    let info = |name: &str| registry.describe(harness.context(), &name.parse().unwrap()).unwrap();
    assert_eq!(info("anthropic/Claude-Haiku-4-5-20251001").context_window, Some(200_000));
    assert_eq!(info("anthropic/claude-haiku-4-5-turbo"), ModelInfo::new());
    assert!(info("zai/glm-5.2").context_window.is_some());
    let usage = harness.agent("zai/glm-5.2").create().await?.run("Go.").await?.usage;
    assert_eq!(usage.cost, Some(Usd::from(17e-6)));
    Ok(())
}
