// How the results of the built-in tools look.

/** @param {Ui} ui */
export default function ({ h, renderer, diff, markdown, api, guard, open }) {
  renderer((call) => /^(bash|terminal_|job_)/.test(call.name), ({ arguments: { command }, text }) =>
    h("pre", { class: "terminal", tabindex: 0 }, command && h("span", { class: "command" }, `$ ${command}\n`), text));

  renderer((call) => ["run_code", "workflow"].includes(call.name), ({ arguments: { code, script }, text }) => [
    markdown(h("div"), `~~~~~~~~ts\n${code ?? script}\n~~~~~~~~`),
    h("pre", { tabindex: 0 }, text),
  ]);

  renderer((call) => typeof call.meta?.diff == "string", ({ meta }) => diff(meta.diff));
  renderer((call) => typeof call.meta?.display == "string", ({ meta }) => h("pre", {}, meta.display));

  renderer((call) => typeof call.meta?.subagent == "string", ({ meta, text, session }) => {
    const visit = async () => open((await api(`${session.path}/subagents/${encodeURIComponent(meta.subagent)}`)).id);
    return h("div", { class: "padded" }, markdown(h("div"), text), h("button", { onclick: guard(visit) }, `Open ${meta.subagent}`));
  });
}
