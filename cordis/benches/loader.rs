//! What it costs to change one row of many, beside parsing their file. It prints one JSON line for each size.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use cordis::loader::{Catalogue, Loader, Source};
use cordis::{Config, Context, Result, Root, TokioRuntime};

const ROUNDS: usize = 101;

#[derive(serde::Deserialize, schemars::JsonSchema)]
#[allow(dead_code, reason = "it is only to be read")]
struct Server {
    port: usize,
    host: String,
}

fn text(rows: usize, round: usize) -> String {
    let row = |at| {
        let port = if at == rows / 2 { round } else { at };
        format!(
            "- id: server-{at}\n  name: server\n  config:\n    port: {port}\n    host: host-{at}.example.com\n"
        )
    };
    (0..rows).map(row).collect()
}

fn median(mut all: Vec<f64>) -> f64 {
    all.sort_by(f64::total_cmp);
    all[all.len() / 2]
}

#[tokio::main]
async fn main() -> Result<()> {
    for rows in [1000, 20_000] {
        let (folder, starts) = (tempfile::tempdir()?, Arc::new(AtomicUsize::new(0)));
        let (path, count) = (folder.path().join("rows.yml"), starts.clone());
        let server = |_: Context, _: Config<Server>| async move {
            count.fetch_add(1, SeqCst);
            Ok(())
        };
        let catalogue = Catalogue::new().plugin_with::<Server, _>("server", server);
        let root = Root::new(TokioRuntime::new(tokio::runtime::Handle::current()));
        let loader = Loader::new(&root, catalogue.clone())?;
        let mut times = [(); 3].map(|()| Vec::new());
        for round in 0..=ROUNDS {
            let text = text(rows, round);
            std::fs::write(&path, &text)?;
            let start = Instant::now();
            granit_parser::Parser::new_from_str(&text).try_for_each(|event| event.map(drop))?;
            let scanned = Instant::now();
            drop(catalogue.compose(&Source::file(&path))?);
            let parsed = Instant::now();
            loader.load(Source::file(&path)).await?;
            let spans = [scanned - start, parsed - scanned, parsed.elapsed()];
            times
                .iter_mut()
                .zip(spans)
                .filter(|_| round > 0)
                .for_each(|(all, span)| all.push(span.as_secs_f64() * 1e3));
        }
        assert_eq!(starts.load(SeqCst), rows + ROUNDS, "each change starts one fiber");
        let [scan, parse, update] = times.map(median);
        println!(
            "{}",
            serde_json::json!({ "rows": rows, "scan_ms": scan, "parse_ms": parse, "update_ms": update })
        );
    }
    Ok(())
}
