//! What can't be seen from outside: how much each step encodes.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Arc;

use dsh_core::prelude::*;
use dsh_core::session::{Failure, RequestHeader};
use dsh_core::testing::{ScriptedModel, say};
use parking_lot::Mutex;
use serde_json::Value;

use super::calls::WireCall;
use super::encode::{Encoder, Input, Target, encode};
use super::{anthropic, chat, gemini, responses};
use crate::http::Pieces;

thread_local!(static ENCODED: Cell<u64> = const { Cell::new(0) });

/// `E`, with a count of the bytes that it writes.
struct Counted<E>(PhantomData<E>);

fn counting(out: &mut Pieces, write: impl Fn(&mut Pieces)) {
    let mut alone = Pieces::default();
    write(&mut alone);
    ENCODED.set(ENCODED.get() + http_body::Body::size_hint(&alone.into_body("".into())).lower());
    write(out);
}

impl<E: Encoder> Encoder for Counted<E> {
    const ARRAY: &str = E::ARRAY;
    const USER_AT_ENDS: bool = E::USER_AT_ENDS;

    fn head(header: &RequestHeader, target: Target<'_>) -> Result<Value, Failure> {
        E::head(header, target)
            .inspect(|head| ENCODED.set(ENCODED.get() + head.to_string().len() as u64))
    }

    fn user(out: &mut Pieces, content: &[Input<'_>]) {
        counting(out, |out| E::user(out, content));
    }

    fn reply(out: &mut Pieces, message: &Message, calls: &[WireCall<'_>], target: Target<'_>) {
        counting(out, |out| E::reply(out, message, calls, target));
    }

    fn result(out: &mut Pieces, id: &str, name: &str, text: &str, is_error: bool) {
        counting(out, |out| E::result(out, id, name, text, is_error));
    }
}

/// The bytes that each step of a long turn encodes.
async fn bytes_by_step<E: Encoder>() -> Vec<u64> {
    let (steps, setup) = (Arc::new(Mutex::new(Vec::new())), Arc::default());
    let noted = steps.clone();
    let model = ScriptedModel::from_fn(move |request| {
        encode::<Counted<E>>(request, &setup).unwrap();
        noted.lock().push(ENCODED.take());
        say("Next.").call("echo", "{}")
    });
    let echo = Tool::new("echo", "Echoes.", |_: NoArgs| async { Ok(".".repeat(100)) });
    let harness = Harness::builder().plugin(model).start().await.unwrap();
    let agent = harness.agent("scripted/model").tool(echo).limits(|limits| limits.steps = 5000);
    agent.create().await.unwrap().run("Go.").await.unwrap();
    steps.lock().clone()
}

#[tokio::test]
async fn step_5000_encodes_no_more_than_step_2() {
    for steps in [
        bytes_by_step::<chat::Encoder>().await,
        bytes_by_step::<responses::Encoder>().await,
        bytes_by_step::<anthropic::Encoder>().await,
        bytes_by_step::<gemini::Encoder>().await,
    ] {
        assert!(steps.len() == 5000 && (100..500).contains(&steps[1]), "{:?}", &steps[..3]);
        assert!(steps[1..].iter().all(|bytes| *bytes == steps[1]));
    }
}
