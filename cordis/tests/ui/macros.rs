use cordis::{Event, service};

#[service]
struct Unnamed;

#[service("db")]
struct BareName;

#[service(title = "db")]
struct UnknownOption;

#[service(name = db)]
struct UnquotedName;

#[service(name = "function")]
fn function() {}

#[service(name = "greeter")]
trait Greeter {
    async fn greet(&self);
}

#[service(name = "english")]
impl Greeter for Unnamed {
    async fn greet(&self) {}
}

#[service]
impl BareName {}

struct WithoutTheAttribute;

impl Greeter for WithoutTheAttribute {
    async fn greet(&self) {}
}

#[derive(Event)]
struct UnnamedEvent;

#[derive(Event)]
#[event("bare")]
struct BareEventName;

#[derive(Event)]
#[event(name = "unknown", broadcast)]
struct UnknownMode;

#[derive(Event)]
#[event(name = "two", emit, bail(u32))]
struct TwoModes;

#[derive(Event)]
#[event(name = "emit", emit(u32))]
struct EmitWithResult;

#[derive(Event)]
#[event(name = "waterfall", waterfall)]
struct NoResult;

#[derive(Event)]
#[event(name = "serial", serial(u32))]
struct NotClone;

fn main() {}
