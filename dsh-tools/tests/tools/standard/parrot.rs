//! A model that does what its prompt says. The tests of `dsh-script` use it too.

use dsh_core::session::{Request, Role, Source};
use dsh_core::testing::{ScriptedReply, say};

/// Each line `TOOL {…}` of a prompt is a call, and `say TEXT` is the answer. `hang` never ends, and results are echoed.
pub fn parrot(request: &Request) -> ScriptedReply {
    let mut input =
        Vec::from_iter(request.history().iter().rev().take_while(|it| it.role != Role::Assistant));
    input.reverse();
    let Some(prompt) = input.iter().rfind(|it| it.source == Source::User).map(|it| it.text())
    else {
        let results = Vec::from_iter(input.iter().filter_map(|it| Some(it.tool_result()?.text())));
        return say(if results.is_empty() { "Noted.".into() } else { results.join("\n") });
    };
    let calls = Vec::from_iter(
        prompt
            .lines()
            .filter_map(|line| line.split_once(' ').filter(|(_, it)| it.starts_with('{'))),
    );
    match prompt.strip_prefix("say ") {
        Some(text) => say(text),
        None if prompt == "hang" => ScriptedReply::default().hang(),
        None if calls.is_empty() => say(format!("Heard: {prompt}")),
        None => calls
            .into_iter()
            .fold(ScriptedReply::default(), |reply, (tool, arguments)| reply.call(tool, arguments)),
    }
}
