use std::sync::Arc;

use cordis::FiberState::{Active, Disposed, Failed, Pending};
use cordis::{BoxPlugin, Config, ConfigUpdate, Context, IntoPlugin, KernelError, Next, Root};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::*;

#[derive(Deserialize)]
struct Settings {
    #[serde(default)]
    ports: Vec<u16>,
}

fn server(log: &Log) -> BoxPlugin {
    let log = log.clone();
    let run = |_: Context, config: Config<Settings>| async move {
        log.push(format!("{:?}", config.ports));
        Ok(())
    };
    run.named("server")
}

fn port(port: i32) -> Value {
    json!({ "ports": [port] })
}

/// A server that has loaded with port 1, and the log of its later loads.
fn running(root: &Root) -> (cordis::Fiber, Log) {
    let log = Log::default();
    let fiber = root.plugin(server(&log).config(port(1)));
    assert_eq!(log.take(), ["[1]"]);
    (fiber, log)
}

#[tokio::test]
async fn absent_config_gets_its_defaults() {
    let ((root, _), log) = (kernel(), Log::default());
    root.plugin(server(&log)).await.unwrap();
    assert_eq!(log.take(), ["[]"]);
}

#[tokio::test]
async fn invalid_config_fails_the_load_without_a_setup_once_dependencies_are_there() {
    let ((root, _), log) = (kernel(), Log::default());
    let fiber = root.plugin(server(&log).config(json!({ "ports": [1, -1] })).needs::<Db>());
    assert_eq!(fiber.settled().await.unwrap(), Pending);

    root.provide(Arc::new(Db(1))).unwrap();
    assert_eq!(
        fiber.await.unwrap_err().to_string(),
        "plugin `server` failed: invalid config at `ports[1]`: \
         invalid value: integer `-1`, expected u16"
    );
    assert_eq!(log.take(), NOTHING);
}

#[tokio::test]
async fn invalid_config_names_each_bad_field() {
    #[derive(serde::Deserialize)]
    #[allow(dead_code, reason = "only reading them matters")]
    struct Settings {
        limits: std::collections::BTreeMap<String, u8>,
        name: String,
        nested: Option<Box<Settings>>,
        verbose: bool,
    }
    let (root, _) = kernel();
    let plugin = |_: cordis::Context, _: cordis::Config<Settings>| async { Ok(()) };
    let nested = json!({ "limits": {}, "name": 1, "verbose": true });
    let config = json!({ "limits": { "a": -1, "b": 1, "c": "x" }, "name": "n", "nested": nested, "verbose": 0 });
    let Err(cordis::KernelError::Failed { error, .. }) = root.plugin(plugin.config(config)).await
    else {
        panic!("the load fails");
    };
    let Some(cordis::KernelError::InvalidConfig(fields)) = error.downcast_ref() else {
        panic!("{error}")
    };
    let paths: Vec<_> = fields.iter().map(|(path, _)| path).collect();
    assert_eq!(paths, ["limits.a", "limits.c", "nested.name", "verbose"]);
}

#[tokio::test]
async fn a_restart_loads_with_the_latest_accepted_config() {
    let (root, _) = kernel();
    let (fiber, log) = running(&root);
    assert_eq!(fiber.restart().await.unwrap(), Active);
    assert_eq!(fiber.update(port(2)).await.unwrap(), Active);
    assert_eq!(fiber.restart().await.unwrap(), Active);
    assert_eq!(log.take(), ["[1]", "[2]", "[2]"]);
}

#[tokio::test]
async fn an_invalid_update_is_refused_and_forgotten_before_any_hook_sees_it() {
    let (root, reports) = kernel();
    let (fiber, log) = running(&root);
    root.on(|_: ConfigUpdate, _: Next<ConfigUpdate>| async { Err("a hook ran".into()) });

    assert_fails!(fiber.update(port(-1)).await, InvalidConfig { .. });
    assert_eq!(log.take(), NOTHING);
    fiber.restart().await.unwrap();
    assert_eq!(log.take(), ["[1]"]);
    assert_eq!(reports.take(), NOTHING);
}

#[tokio::test]
async fn a_hook_can_apply_an_update_in_place() {
    let (root, _) = kernel();
    let (fiber, log) = running(&root);
    let seen = log.clone();
    fiber.context().unwrap().on(|update: ConfigUpdate, _: Next<ConfigUpdate>| async move {
        seen.push(format!("{} takes {}", update.fiber.name(), update.config));
        Ok(())
    });

    assert_eq!(fiber.update(port(2)).await.unwrap(), Active);
    assert_eq!(log.take(), [r#"server takes {"ports":[2]}"#]);
    fiber.restart().await.unwrap();
    assert_eq!(log.take(), ["[2]"]);
}

#[tokio::test]
async fn a_hook_vetoes_an_update_by_failing_or_panicking() {
    let (root, _) = kernel();
    let (fiber, log) = running(&root);
    root.listen().once().on(|_: ConfigUpdate, _: Next<ConfigUpdate>| async { Err("no".into()) });
    root.listen().once().on(|_: ConfigUpdate, _: Next<ConfigUpdate>| async { boom() });

    for reason in ["no", "panicked: boom"] {
        let error = fiber.update(port(2)).await.unwrap_err();
        assert_eq!(error.to_string(), format!("the config update was refused: {reason}"));
    }
    fiber.restart().await.unwrap();
    assert_eq!(log.take(), ["[1]"]);
}

#[tokio::test]
async fn a_fibers_own_hook_can_rewrite_the_update_that_restarts_it() {
    let (root, reports) = kernel();
    let (fiber, log) = running(&root);
    fiber.context().unwrap().on(|mut update: ConfigUpdate, next: Next<ConfigUpdate>| {
        update.config = port(3);
        next.run(update)
    });
    assert_eq!(fiber.update(port(2)).await.unwrap(), Active);
    assert_eq!(log.take(), ["[3]"]);
    assert_eq!(reports.take(), NOTHING);
}

/// Holds the next update in a hook until the gate opens.
fn hold_next_update(root: &Root) -> Gate {
    let gate = Gate::default();
    let held = gate.clone();
    root.listen().once().on(|update: ConfigUpdate, next: Next<ConfigUpdate>| async move {
        held.wait().await;
        next.run(update).await
    });
    gate
}

#[tokio::test]
async fn a_slow_update_does_not_overtake_a_later_one() {
    let (root, _) = kernel();
    let ((fiber, log), gate) = (running(&root), hold_next_update(&root));
    let slow = fiber.update(port(2));
    fiber.update(port(3)).await.unwrap();
    gate.open();
    slow.await.unwrap();
    fiber.restart().await.unwrap();
    assert_eq!(log.take(), ["[3]", "[3]"]);
}

#[tokio::test]
async fn an_update_whose_fiber_is_disposed_during_a_hook_fails_as_inactive() {
    let (root, _) = kernel();
    let ((fiber, _), gate) = (running(&root), hold_next_update(&root));
    let update = fiber.update(port(2));
    assert_eq!(fiber.dispose().await.unwrap(), Disposed);
    gate.open();
    assert_fails!(update.await, Inactive);
}

#[tokio::test]
async fn in_other_states_an_update_is_stored_for_the_next_load_to_check() {
    let ((root, _), log) = (kernel(), Log::default());
    let fiber = root.plugin(server(&log).needs::<Db>());
    assert_eq!(fiber.update(port(-1)).await.unwrap(), Pending);
    root.provide(Arc::new(Db(1))).unwrap();
    assert_eq!(fiber.state(), Failed);

    let Err(KernelError::Failed { error, .. }) = fiber.update(port(-2)).await else { panic!() };
    assert!(error.to_string().contains("-2"), "{error}");
    assert_eq!(fiber.update(port(2)).await.unwrap(), Active);
    assert_eq!(log.take(), ["[2]"]);
}

#[tokio::test]
async fn of_the_updates_made_during_a_load_only_the_last_is_loaded() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let (seen, held) = (log.clone(), gate.clone());
    let setup = |_: Context, config: Config<u8>| async move {
        seen.push(config.0);
        held.wait().await;
        Ok(())
    };
    let fiber = root.plugin(setup.config(1));
    fiber.update(2);
    fiber.update(3);
    gate.open();
    assert_eq!(fiber.await.unwrap(), Active);
    assert_eq!(log.take(), ["1", "3"]);
}

#[tokio::test]
async fn a_refused_update_that_nobody_awaits_is_reported() {
    let (root, reports) = kernel();
    let (fiber, _) = running(&root);
    fiber.update(port(2));
    assert_eq!(reports.take(), NOTHING);

    fiber.update(port(-1));
    let invalid = "invalid config at `ports[0]`: invalid value: integer `-1`, expected u16";
    assert_eq!(reports.take(), [format!("Setup of server: {invalid}")]);
}

#[tokio::test(start_paused = true)]
async fn a_veto_that_comes_after_the_caller_has_gone_is_reported() {
    let (root, reports) = kernel();
    let ((fiber, _), gate) = (running(&root), hold_next_update(&root));
    root.on(|_: ConfigUpdate, _: Next<ConfigUpdate>| async { Err("no".into()) });
    fiber.update(port(2));
    gate.open();
    idle().await;
    assert_eq!(reports.take(), ["Setup of server: the config update was refused: no"]);
}
