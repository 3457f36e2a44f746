use std::sync::Mutex;

use cordis::{Context, Event, Next};

#[derive(Event)]
#[event(name = "ping")]
struct Ping(u32);

#[derive(Event)]
#[event(name = "find", bail(u32))]
struct Find;

#[derive(Clone, Event)]
#[event(name = "save", parallel)]
struct Save;

#[derive(Clone, Event)]
#[event(name = "ask", serial(u32))]
struct Ask;

#[derive(Event)]
#[event(name = "open", waterfall(bool))]
struct Open;

struct Plain;

fn emit_by_value(ctx: Context) {
    ctx.on(|_: Ping| {});
}

fn emit_async(ctx: Context) {
    ctx.on(|_: &Ping| async {});
}

fn bail_without_option(ctx: Context) {
    ctx.on(|_: &Find| 7);
}

fn parallel_not_async(ctx: Context) {
    ctx.on(|_: &Save| {});
}

fn serial_without_option(ctx: Context) {
    ctx.on(|_: Ask| async { Ok(7) });
}

fn waterfall_without_next(ctx: Context) {
    ctx.on(|_: Open| async { Ok(true) });
}

fn waterfall_without_result(ctx: Context) {
    ctx.on(|_: Open, _: Next<Open>| async { true });
}

fn no_event(ctx: Context) {
    ctx.on(|_: &Plain| {});
}

fn no_annotation(ctx: Context) {
    ctx.on(|ping| println!("{}", ping.0));
}

fn capture_without_clone(ctx: Context, saves: Mutex<u32>) {
    ctx.on(|_: Save| async move {
        *saves.lock().unwrap() += 1;
        Ok(())
    });
}

fn main() {}
