//! Who gets in.

use dsh_server::Slots;

use super::*;

fn filled(path: &str, session: &str) -> String {
    let path = path
        .replace("/sessions/{id}", session)
        .replace("{name}", "agent-1")
        .replace("{ask}", "a")
        .replace("{seq}", "9");
    format!("/api{path}")
}

#[tokio::test]
async fn every_route_refuses_no_token_a_wrong_one_and_foreign_sites() {
    let app = App::new().await.by("");
    let session = app.by("ada").session().await;
    let module = app.by("ada").get("/info").await["modules"][0].as_str().unwrap().to_owned();
    let mut routes = Vec::from_iter(
        app.by("ada")
            .operations()
            .await
            .into_iter()
            .map(|(method, path, _)| (method, filled(&path, &session))),
    );
    routes.extend(
        ["", "?token=wrong", "/ui/app.js", &format!("/{module}"), "/api/openapi.json", "/none"]
            .map(|it| (Method::GET, it.into())),
    );
    assert!(routes.len() > 25);
    let (good, port) = (format!("Bearer {TOKEN}"), app.url.split([':', '/']).nth(4).unwrap());
    for (method, path) in routes {
        for (headers, expected) in [
            (vec![], 401),
            (vec![("authorization", "Bearer 0123456789abcdeF")], 401),
            (vec![("authorization", "Bearer ")], 401),
            (vec![("cookie", &*format!("dsh-{port}=wrong; dsh-1={TOKEN}"))], 401),
            (vec![("authorization", &*good), ("origin", "http://other.example")], 403),
            (vec![("authorization", &*good), ("origin", "http://127.0.0.1:1")], 403),
            (vec![("authorization", &*good), ("origin", "null")], 403),
            (vec![("authorization", &*good), ("host", "other.example")], 403),
            (
                vec![
                    ("authorization", &*good),
                    ("host", "localhost.other.example"),
                    ("origin", "http://localhost.other.example"),
                ],
                403,
            ),
        ] {
            let request = headers
                .iter()
                .fold(app.request(method.clone(), &path), |request, (name, value)| {
                    request.header(*name, *value)
                });
            assert_eq!(
                request.send().await.unwrap().status(),
                expected,
                "{method} {path} with {headers:?}"
            );
        }
    }
    let embedded = app
        .request(Method::GET, "/api/info")
        .header("authorization", &good)
        .header("sec-fetch-site", "same-site");
    assert_eq!(embedded.send().await.unwrap().status(), 403);
}

#[tokio::test]
async fn no_route_shows_or_touches_what_is_not_the_caller_s() -> Result<()> {
    let app = App::new().await;
    let own = app.session().await;
    app.says(&own, r#"subagent {"prompt":"A secret."}"#).await;
    let child = path_of(&app.get(&format!("{own}/subagents/agent-1")).await);
    let unserved = app.harness.preset("admin").owner("bob").create().await?;
    let elsewhere = app.harness.preset("helper").owner("bob").params(1).create().await?;
    let (before, bob) = (app.get(&own).await["len"].clone(), app.by("bob"));
    for session in [
        own.clone(),
        child,
        format!("/sessions/{}", unserved.id()),
        format!("/sessions/{}", elsewhere.id()),
        "/sessions/none".into(),
    ] {
        for (method, path, _) in
            app.operations().await.into_iter().filter(|it| it.1.contains("{id}"))
        {
            let path = filled(&path, &session);
            for request in [
                bob.request(method.clone(), &path),
                app.by("").request(method.clone(), &path).bearer_auth(TOKEN),
            ] {
                let response = request.body(r#"{"text":"Hi"}"#).send().await?;
                assert_eq!(
                    (response.status().as_u16(), &*response.text().await?),
                    (404, r#"{"error":"there is no such session"}"#),
                    "{method} {path}"
                );
            }
        }
    }
    assert_eq!(bob.get("/sessions?q=secret").await, json!({ "sessions": [], "next": null }));
    assert_eq!(bob.send(Method::POST, "/sessions", json!({ "preset": "admin" })).await.0, 400);
    assert_eq!(
        bob.send(Method::POST, "/sessions", json!({ "model": "scripted/dear" })).await.0,
        400
    );
    assert_eq!(bob.send(Method::GET, "/runtime", json!({})).await.0, 403);
    assert_eq!(
        app.send(Method::POST, &format!("{own}/commands"), json!({ "line": "/plan" })).await.0,
        403
    );
    assert_eq!(bob.ok(Method::DELETE, "/owner", json!({})).await["sessions"], 2);
    assert_eq!(app.get(&own).await["len"], before);
    Ok(())
}

#[tokio::test]
async fn the_first_visit_trades_the_token_for_a_cookie() -> Result<()> {
    let app = App::of(harness(Server::new(["helper"]).allow_host("App.example"))).await.by("");
    let visit = || app.request(Method::GET, &format!("?token={TOKEN}"));
    assert!(
        visit().header("host", "other.example").send().await?.headers().get("set-cookie").is_none()
    );
    let traded = visit().send().await?;
    assert_eq!((traded.status().as_u16(), traded.headers()["location"].to_str()?), (303, "/agent"));
    let (cookie, rules) = traded.headers()["set-cookie"].to_str()?.split_once("; ").unwrap();
    assert_eq!(rules, "Path=/agent; HttpOnly; SameSite=Lax");
    let page = app.request(Method::GET, "").header("cookie", cookie).send().await?;
    assert!(
        page.headers()["content-security-policy"]
            .to_str()?
            .starts_with("default-src 'none'; script-src 'self';")
    );
    assert!(page.text().await?.contains("./&#97;&#103;&#101;&#110;&#116;/ui/app.js"));
    let named = app
        .request(Method::GET, "/api/runtime")
        .bearer_auth(TOKEN)
        .header("host", "app.example")
        .header("origin", "https://app.example");
    assert!(named.send().await?.text().await?.contains(r#""plugin":"server""#));
    assert_eq!(
        app.request(Method::GET, &format!("/api/info?token={TOKEN}")).send().await?.status(),
        401
    );
    Ok(())
}

#[tokio::test]
async fn bodies_and_streams_have_limits() {
    let app = App::of(harness(Server::new(["helper"]).max_body(1000).max_streams(3, 2))).await;
    let (session, bob) = (app.session().await, app.by("bob"));
    assert_eq!(
        app.send(Method::POST, &format!("{session}/prompts"), json!({ "text": "x".repeat(1000) }))
            .await
            .0,
        413
    );
    let status = async |app: &App, session: &str| {
        app.request(Method::GET, &format!("/api{session}/events")).send().await.unwrap().status()
    };
    let (first, _second) = (app.stream(&session, 0).await, app.stream(&session, 0).await);
    assert_eq!(status(&app, &session).await, 429);
    let bobs = bob.session().await;
    let _third = bob.stream(&bobs, 0).await;
    assert_eq!(status(&bob, &bobs).await, 429);
    drop(first);
    eventually(async || status(&bob, &bobs).await == 200).await;
}

#[tokio::test]
async fn a_module_goes_with_its_plugin() -> Result<()> {
    let app = App::new().await;
    let modules = async || {
        Vec::from_iter(
            app.get("/info").await["modules"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| format!("/{}", it.as_str().unwrap())),
        )
    };
    let before = modules().await;
    let fiber = app.harness.context().plugin(|ctx: Context, slots: Inject<Slots>| async move {
        Ok(slots.register(&ctx, "mine", "// Mine.").map(drop)?)
    });
    fiber.settled().await?;
    let added = modules().await.into_iter().find(|it| !before.contains(it)).unwrap();
    assert_eq!(app.request(Method::GET, &added).send().await?.text().await?, "// Mine.");
    fiber.dispose().await?;
    assert_eq!(
        (modules().await, app.request(Method::GET, &added).send().await?.status().as_u16()),
        (before, 404)
    );
    Ok(())
}

#[test]
fn the_plugins_unload_without_a_trace() {
    let with = Harness::builder().plugin(Preset::new("helper").model("scripted/model"));
    cordis::testing::check_plugins([
        Server::new(["helper"]).into_plugin(),
        dsh_server::web_ui.into_plugin(),
    ])
    .dependencies(with)
    .cases(24)
    .run();
}

#[tokio::test]
async fn markdown_becomes_a_tree_in_which_markup_is_text_and_nothing_is_fetched() {
    let texts = json!([
        "<b onclick=x>*a*</b> [l](javascript:x) ![i](https://example.com/a.png)",
        ">".repeat(5000) + "deep"
    ]);
    let trees = App::new().await.post("/markdown", json!({ "texts": texts })).await;
    let image =
        json!({ "tag": "a", "href": "https://example.com/a.png", "children": ["Image: ", "i"] });
    let children = json!(["<b onclick=x>", { "tag": "em", "children": ["a"] }, "</b>", " ", { "tag": "span", "children": ["l"] }, " ", image]);
    assert_eq!(trees[0], json!([{ "tag": "p", "children": children }]));
    assert!(trees[1].to_string().contains("deep"));
}
