//! The time of `dsh run` from start to exit: one `read` call and an answer, from a server that replies at once.

#![allow(
    dead_code,
    missing_docs,
    clippy::unwrap_used,
    reason = "it shares the tests' user and server"
)]

#[path = "../tests/cli/support.rs"]
mod support;

#[tokio::main]
async fn main() {
    let user = support::User::new().await;
    user.write("project/f", &".".repeat(1024));
    let mut times = Vec::new();
    for _ in 0..21 {
        let start = std::time::Instant::now();
        support::assert_has(&user.run(&[r#"call read {"file_path":"f"}"#]).await.ok(), "....");
        times.push(start.elapsed());
    }
    times.sort();
    println!("dsh run: median {:.1?}, slowest {:.1?}", times[10], times[20]);
}
