use std::sync::Arc;

use cordis::{Config, Context, Inject, Plugin, Result};

#[cordis::service(name = "db")]
struct Db;

struct Plain;

fn bad_parameter(root: Context) {
    async fn shop(_: Context, _: Arc<Db>) -> Result<()> {
        Ok(())
    }
    root.plugin(shop);
}

fn injects_what_is_no_service(root: Context) {
    async fn shop(_: Context, _: Inject<Plain>) -> Result<()> {
        Ok(())
    }
    root.plugin(shop);
}

fn config_without_deserialize(root: Context) {
    async fn shop(_: Context, _: Config<Plain>) -> Result<()> {
        Ok(())
    }
    root.plugin(shop);
}

fn no_context(root: Context) {
    async fn shop(_: Inject<Db>) -> Result<()> {
        Ok(())
    }
    root.plugin(shop);
}

fn no_result(root: Context) {
    async fn shop(_: Context) {}
    root.plugin(shop);
}

fn another_result(root: Context) {
    async fn shop(_: Context) -> std::io::Result<()> {
        Ok(())
    }
    root.plugin(shop);
}

impl Plugin for Plain {
    type Params = Db;

    async fn setup(&self, _: Context, _: Db) -> Result<()> {
        Ok(())
    }
}

fn capture_without_clone(root: Context, plain: Plain) {
    root.plugin(|_: Context| async move {
        let _kept = plain;
        Ok(())
    });
}

fn provides_what_is_no_service(ctx: Context) {
    let _ = ctx.provide(Arc::new(Plain));
}

fn intercepts_a_service_without_settings(ctx: Context) {
    let _ = ctx.intercept::<Db>(|_| {});
}

fn effect_without_disposer(ctx: Context) {
    ctx.effect(|| println!("on"));
}

fn task_with_a_value(ctx: Context) {
    ctx.spawn(async { "done" });
}

fn main() {}
