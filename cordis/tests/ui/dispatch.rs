use cordis::{Context, Event, Next};

#[derive(Clone, Event)]
#[event(name = "ping")]
struct Ping;

#[derive(Clone, Event)]
#[event(name = "open", waterfall(bool))]
struct Open;

struct Plain;

fn emit_a_waterfall_event(ctx: Context) {
    ctx.emit(&Open);
}

fn bail_an_emit_event(ctx: Context) {
    let _ = ctx.bail(&Ping);
}

fn parallel_an_emit_event(ctx: Context) {
    let _ = ctx.parallel(Ping);
}

fn serial_an_emit_event(ctx: Context) {
    let _ = ctx.serial(Ping);
}

fn waterfall_an_emit_event(ctx: Context) {
    let _ = ctx.waterfall(Ping, |_| async { Ok(()) });
}

fn emit_what_is_no_event(ctx: Context) {
    ctx.emit(&Plain);
}

fn ask_about_what_is_no_event(ctx: Context) {
    ctx.has_listeners::<Plain>();
}

async fn next_twice(event: Open, next: Next<Open>) -> cordis::Result<bool> {
    next.run(event.clone()).await?;
    next.run(event).await
}

fn main() {}
