//! The tree as text, JSON and a diagram, and the spans around user code.

use std::sync::Arc;

use cordis::{Context, Event, Inject, IntoPlugin, Result, Root};
use parking_lot::Mutex;
use serde_json::json;
use tracing::span::{Attributes, Id, Record};

#[cordis::service(name = "db")]
struct Db;

#[cordis::service(name = "mail")]
struct Mail;

#[derive(Clone, Event)]
#[event(name = "order/placed", parallel)]
struct Placed;

async fn store(ctx: Context) -> Result<()> {
    ctx.provide(Arc::new(Db))?;
    ctx.on(|_: Placed| async { Ok(()) });
    Ok(())
}

async fn shop(ctx: Context, _: Inject<Db>) -> Result<()> {
    ctx.listen().priority(5).on(|_: Placed| async { Ok(()) });
    ctx.defer(|| {}).label("till");
    ctx.plugin((|_: Context, _: Inject<Mail>| async { Ok(()) }).named("receipts"));
    Ok(())
}

fn town() -> Root {
    let root = Root::tokio();
    root.plugin(store.named("store"));
    root.plugin(shop.named("shop"));
    root.plugin(
        (|_: Context| async { Err("no\u{1b} stamps".into()) }).named("post").provides::<Mail>(),
    );
    root
}

/// Writes each place in this file as `HERE`.
fn unplaced(text: &str) -> String {
    let mut parts = text.split(file!());
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, rest| {
        text + "HERE" + rest.trim_start_matches(|c: char| c == ':' || c.is_ascii_digit())
    })
}

#[tokio::test]
async fn the_text_shows_states_effects_causes_providers_and_listeners() {
    let expected = "\
root #1: active (HERE)
  store #2: active (HERE)
    - service db (HERE)
    - listener order/placed (HERE)
  shop #3: active (HERE)
    - listener order/placed (HERE)
    - effect till (HERE)
    receipts #4: pending (HERE)
      ! it needs `mail` from `post`, which failed: no  stamps
  post #5: failed (HERE)
    ! no  stamps
service db: from store #2, for shop #3
service mail: from no one, for receipts #4
event order/placed (parallel): shop #3, store #2
";
    assert_eq!(unplaced(&town().fiber().inspect().to_string()), expected);
}

#[tokio::test]
async fn the_json_of_a_subtree_holds_its_own_fibers_and_points_outside() {
    let root = town();
    let shop = root.fiber().effects().swap_remove(1).child.unwrap();
    let text = unplaced(&serde_json::to_string(&shop.inspect()).unwrap());
    let effect = |kind: &str, label: &str| json!({ "kind": kind, "label": label, "busy": false, "location": "HERE" });
    let mut listener = effect("listener", "order/placed");
    (listener["event"], listener["mode"], listener["priority"]) =
        (json!("order/placed"), json!("parallel"), json!(5));
    let unmet = json!({ "service": "mail", "through": [], "cause": { "failed": ["post", "no\u{1b} stamps"] } });
    let expected = json!({
        "fibers": [
            {
                "id": 3, "parent": 1, "depth": 0, "plugin": "shop", "location": "HERE",
                "state": "active", "error": null, "unmet": [],
                "effects": [listener, effect("effect", "till"), effect("plugin", "receipts")],
            },
            {
                "id": 4, "parent": 3, "depth": 1, "plugin": "receipts", "location": "HERE",
                "state": "pending", "error": null, "unmet": [unmet], "effects": [],
            },
        ],
        "services": [
            { "name": "db", "provider": 2, "dependents": [3] },
            { "name": "mail", "provider": null, "dependents": [4] },
        ],
        "events": [{ "name": "order/placed", "mode": "parallel", "listeners": [3] }],
    });
    assert_eq!(serde_json::from_str::<serde_json::Value>(&text).unwrap(), expected);
}

#[tokio::test]
async fn the_diagram_links_everything_and_a_name_stays_a_label() {
    let root = Root::tokio();
    root.plugin(store.named("a\"]\n<b>"));
    root.plugin((|_: Context, _: Inject<Db>| async { Ok(()) }).named("user"));
    let expected = r#"flowchart LR
  f1["root (active)"]:::active
  f2["a#34;#93; #60;b#62; (active)"]:::active
  f1 --- f2
  f3["user (active)"]:::active
  f1 --- f3
  s0(["db"])
  f2 ==> s0
  s0 ==> f3
  e0{{"order/placed"}}
  e0 -.-> f2
  classDef pending stroke-dasharray:4
  classDef failed stroke:#d00,stroke-width:3px
"#;
    assert_eq!(root.fiber().inspect().to_mermaid(), expected);
}

#[tokio::test]
async fn a_disposer_that_is_running_is_marked() {
    let root = Root::tokio();
    root.defer(std::future::pending::<()>).label("drain").dispose();
    assert_eq!(
        unplaced(&root.fiber().inspect().to_string()),
        "root #1: active (HERE)\n  - effect drain (HERE, running)\n"
    );
}

#[tokio::test]
async fn a_long_pending_chain_is_shown_in_size_proportional_to_it() {
    let root = Root::tokio();
    for link in 1..=20_000u64 {
        let own = root.isolate_as::<Db>(link).isolate_as::<Mail>(link + 1);
        let next = root.isolate_as::<Mail>(link + 1).isolate_as::<Db>(link + 1);
        own.plugin((|_: Context, _: Inject<Db>| async { Ok(()) }).named("a").provides::<Mail>());
        next.plugin((|_: Context, _: Inject<Mail>| async { Ok(()) }).named("b").provides::<Db>());
    }
    let tree = root.fiber().inspect();
    let longest = tree
        .fibers
        .iter()
        .flat_map(|fiber| &fiber.diagnosis.unmet)
        .map(|unmet| unmet.through.len())
        .max();
    assert_eq!((tree.fibers.len(), longest), (40_001, Some(8)));
}

/// Notes the span that each event of this file is in.
#[derive(Default)]
struct Spans {
    made: Mutex<Vec<String>>,
    entered: Mutex<Vec<usize>>,
    heard: Arc<Mutex<Vec<String>>>,
}

impl tracing::Subscriber for Spans {
    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let mut text = span.metadata().name().to_owned();
        span.record(&mut |field: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            text += &format!(" {field}={value:?}");
        });
        let mut made = self.made.lock();
        made.push(unplaced(&text));
        Id::from_u64(made.len() as u64)
    }

    fn event(&self, event: &tracing::Event<'_>) {
        if event.metadata().target() == module_path!() {
            let span = self.entered.lock().last().map(|index| self.made.lock()[*index].clone());
            self.heard.lock().push(span.unwrap_or_default());
        }
    }

    fn enter(&self, span: &Id) {
        self.entered.lock().push(span.into_u64() as usize - 1);
    }

    fn exit(&self, _: &Id) {
        self.entered.lock().pop();
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}
}

#[tokio::test]
async fn setups_tasks_listeners_and_disposers_run_in_spans_that_name_their_plugin() -> Result<()> {
    async fn note() -> Result<()> {
        tokio::task::yield_now().await;
        tracing::info!("here");
        Ok(())
    }
    let spans = Spans::default();
    let heard = spans.heard.clone();
    // With a single subscriber, a call site that another thread reaches first is cached as off.
    let _second = tracing::Dispatch::new(Spans::default());
    let _subscribed = tracing::subscriber::set_default(spans);

    let root = Root::tokio();
    let plugin = |ctx: Context| async move {
        note().await?;
        let (done, ended) = tokio::sync::oneshot::channel();
        ctx.spawn(async { note().await.map(|()| _ = done.send(())) });
        ctx.on(|_: Placed| note());
        ctx.defer(note);
        Ok(ended.await?)
    };
    root.plugin(plugin.named("p")).await?;
    root.parallel(Placed).await?;
    root.shutdown().await?;
    let expected = [
        r#"setup plugin="p" at=HERE"#,
        r#"task plugin="p" at=HERE"#,
        r#"listener event="order/placed" plugin="p" at=HERE"#,
        r#"dispose plugin="p" at=HERE"#,
    ];
    assert_eq!(*heard.lock(), expected);
    Ok(())
}
