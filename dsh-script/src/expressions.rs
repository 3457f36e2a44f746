//! The `!!js` expressions of config.

use std::time::{Duration, Instant};

use dsh_core::cordis::Result;
use dsh_core::cordis::loader::Evaluator;
use rquickjs::{CatchResultExt, Context, Function, Runtime};
use serde_json::{Map, Value};

const MAX_TIME: Duration = Duration::from_secs(1);
const MAX_MEMORY: usize = 32 << 20;
const MAX_STACK: usize = 256 << 10;

/// Data enters as JSON and the expression as a function's body, so neither is spliced into code of ours.
const RUN: &str = r#"(source, variables, services) => {
    const env = JSON.parse(variables), ctx = JSON.parse(services);
    try {
        const value = new Function("env", "process", "ctx", `"use strict"; return (${source}\n);`)(env, { env }, ctx);
        return JSON.stringify({ value }, (_, part) => {
            if (typeof part == "number" && !isFinite(part)) throw `it gives ${part}; is a variable not set?`;
            if (typeof part == "function" || part instanceof Promise) throw "it gives a function or a promise, not data";
            return part;
        });
    } catch (error) {
        return JSON.stringify({ error: String(error) });
    }
}"#;

/// Evaluates `!!js` in config. An expression sees this process's variables as `env` or `process.env`, and the values
/// of its row's services as `ctx`. It has no files, network or imports, and gets a second and 32 MiB. `undefined`
/// reads as null.
///
/// ```
/// use dsh_core::cordis::loader::{Catalogue, Evaluator};
/// use dsh_script::Expressions;
///
/// let catalogue = Catalogue::new().evaluator(Expressions);
/// assert_eq!(Expressions.evaluate("Number(env.NO_SUCH_PORT ?? 8080)", &Default::default()).unwrap(), 8080);
/// ```
#[derive(Debug, Clone, Copy)]
pub struct Expressions;

impl Evaluator for Expressions {
    fn evaluate(&self, source: &str, services: &Map<String, Value>) -> Result<Value> {
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?.into()))
        });
        let data =
            [Value::Object(variables.collect()), services.clone().into()].map(|it| it.to_string());
        let (runtime, start) = (Runtime::new()?, Instant::now());
        runtime.set_memory_limit(MAX_MEMORY);
        runtime.set_max_stack_size(MAX_STACK);
        runtime.set_interrupt_handler(Some(Box::new(move || start.elapsed() > MAX_TIME)));
        let answer = Context::full(&runtime)?.with(|js| {
            let run = js
                .eval::<Function, _>(RUN)
                .and_then(|run| run.call::<_, String>((source, &data[0], &data[1])));
            run.catch(&js).map_err(|error| match start.elapsed() > MAX_TIME {
                true => "it took more than a second".into(),
                false => error.to_string(),
            })
        })?;
        let mut answer: Map<String, Value> = serde_json::from_str(&answer)?;
        match answer.get("error").and_then(Value::as_str) {
            Some(error) => Err(format!("{error:.500}").into()),
            None => Ok(answer.remove("value").unwrap_or_default()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn evaluate(source: &str) -> Result<Value> {
        Expressions
            .evaluate(source, &Map::from_iter([("fs".into(), json!({ "workspace": "/src" }))]))
    }

    #[test]
    fn it_sees_variables_and_services_and_no_more() -> Result<()> {
        let all = "{ a: process.env.CARGO_PKG_NAME, b: [`${ctx.fs.workspace}/x`, 1.5], c: typeof require + typeof fetch } // It.";
        assert_eq!(
            evaluate(all)?,
            json!({ "a": "dsh-script", "b": ["/src/x", 1.5], "c": "undefinedundefined" })
        );
        assert_eq!(evaluate("env.NO_SUCH_VARIABLE")?, Value::Null);
        Ok(())
    }

    #[test]
    fn a_bad_one_is_an_error() {
        for (source, saying) in [
            ("1 +", "SyntaxError"),
            ("nowhere", "nowhere is not defined"),
            ("Number(env.NO_SUCH_VARIABLE)", "it gives NaN"),
            ("(async () => 1)()", "a promise"),
            ("(() => { for (;;) try { for (;;); } catch {} })()", "more than a second"),
            ("'x'.repeat(1e8).split('')", "out of memory"),
            ("(function again() { again() })()", "stack"),
        ] {
            let error = evaluate(source).map(drop).map_err(|error| error.to_string());
            assert!(
                error.as_ref().is_err_and(|error| error.contains(saying)),
                "{source}: {error:?}"
            );
        }
    }
}
