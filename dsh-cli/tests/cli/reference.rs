//! The pages of `docs/reference`, which are made from the code. `DSH_WRITE_DOCS=1` writes them anew.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use dsh_core::config::{Catalogue, Source};
use dsh_core::tool::Tools;
use syn::{Attribute, Expr, ExprLit, ImplItem, Item, Lit, Meta, Visibility};

use crate::support::*;

/// What every plugin of the tools needs.
const BASE: &str = "- insert: [{ name: local_world, config: { workspace: . } }, { name: commands }, { name: nothing }]";

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn check(page: &str, body: &str) {
    let (path, text) = (
        root().join("docs/reference").join(page),
        format!("<!-- Made from the code by dsh-cli/tests/cli/reference.rs. -->\n{body}"),
    );
    if std::env::var_os("DSH_WRITE_DOCS").is_some() {
        std::fs::write(&path, &text).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).is_ok_and(|it| it == text),
        "{page} is stale; run this test with DSH_WRITE_DOCS=1"
    );
}

/// Rustdoc as a table's cell: its first paragraph, without links.
fn cell(doc: &str) -> String {
    let first = Vec::from_iter(doc.split("\n\n").next().unwrap().split_whitespace())
        .join(" ")
        .replace('|', "\\|");
    let mut parts = first.split("](");
    let plain = String::from_iter(
        parts.next().into_iter().chain(parts.flat_map(|it| ["]", it.split_once(')').unwrap().1])),
    );
    let in_turns = plain.split('`').enumerate();
    Vec::from_iter(
        in_turns.map(|(at, it)| if at % 2 == 0 { it.replace(['[', ']'], "") } else { it.into() }),
    )
    .join("`")
}

fn text_of(value: &Expr) -> Option<String> {
    if let Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) = value {
        Some(text.value())
    } else {
        None
    }
}

fn doc_of(attributes: &[Attribute]) -> String {
    let lines = attributes.iter().filter(|it| it.path().is_ident("doc"));
    Vec::from_iter(lines.filter_map(|it| text_of(&it.meta.require_name_value().ok()?.value)))
        .join("\n")
}

/// The top-level items of each library, with its name.
fn items() -> Vec<(String, Item)> {
    let name = |path: &Path| path.file_name().unwrap().to_string_lossy().replace('-', "_");
    let list = |folder: &Path| {
        Vec::from_iter(std::fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()))
    };
    let crates = list(&root()).into_iter().filter(|it| it.join("src/lib.rs").exists());
    let (mut next, mut all) =
        (Vec::from_iter(crates.map(|it| (name(&it), it.join("src")))), Vec::new());
    while let Some((library, path)) = next.pop() {
        if path.is_dir() {
            next.extend(list(&path).into_iter().map(|it| (library.clone(), it)));
        } else if path.extension().is_some_and(|it| it == "rs") {
            let file = syn::parse_file(&std::fs::read_to_string(&path).unwrap());
            let file = file.unwrap_or_else(|error| panic!("{}: {error}", path.display()));
            all.extend(file.items.into_iter().map(|item| (library.clone(), item)));
        }
    }
    all
}

struct Declared {
    /// Such as `PreStep` in `dsh_core`.
    kind: String,
    doc: String,
    /// From `#[event(…)]`, or else from a trait.
    mode: Option<String>,
}

/// The public events by name: those for listeners, and those for the log.
fn events() -> [BTreeMap<String, Declared>; 2] {
    let (all, mut traits) = (items(), BTreeMap::<_, Vec<_>>::new());
    for (library, item) in &all {
        if let Item::Impl(block) = item
            && let (Some((path, ..)), syn::Type::Path(own)) = (&block.trait_, &*block.self_ty)
        {
            let name = block
                .items
                .iter()
                .find_map(|it| if let ImplItem::Const(it) = it { text_of(&it.expr) } else { None });
            let last = |path: &syn::Path| path.segments.last().unwrap().ident.to_string();
            traits.entry((library, last(&own.path))).or_default().push((last(path), name));
        }
    }
    let [mut heard, mut logged] = [BTreeMap::new(), BTreeMap::new()];
    for (library, item) in &all {
        let (name, attributes) = match item {
            Item::Struct(it) if matches!(it.vis, Visibility::Public(_)) => (&it.ident, &it.attrs),
            Item::Enum(it) if matches!(it.vis, Visibility::Public(_)) => (&it.ident, &it.attrs),
            _ => continue,
        };
        let own = traits.remove(&(library, name.to_string())).unwrap_or_default();
        let named_by = |wanted: &str| {
            own.iter().find(|(name, _)| name == wanted).and_then(|(_, it)| it.clone())
        };
        let derived = attributes.iter().find_map(|it| match &it.meta {
            Meta::List(list) if list.path.is_ident("event") => Some(list.tokens.to_string()),
            _ => None,
        });
        let modes = ["waterfall", "serial", "parallel", "bail"];
        let has_mode = |mode: &&str| {
            derived.as_ref().is_some_and(|it| it.contains(&format!(", {mode}")))
                || own.iter().any(|it| it.0.eq_ignore_ascii_case(mode))
        };
        let mode = modes.into_iter().find(has_mode).map(String::from);
        let doc = cell(&doc_of(attributes));
        let declared = Declared {
            kind: format!("`{name}` in `{library}`"),
            doc: doc.split_once("`: ").map_or(&*doc, |it| it.1).into(),
            mode,
        };
        match (
            derived.and_then(|it| Some(it.split('"').nth(1)?.to_owned())).or(named_by("Event")),
            named_by("CustomEvent"),
        ) {
            (Some(name), _) => heard.insert(name, declared),
            (_, Some(name)) => logged.insert(name, declared),
            _ => None,
        };
    }
    [heard, logged]
}

struct Nothing;

#[cordis::service]
impl dsh_core::memory::Retriever for Nothing {
    async fn retrieve(
        &self,
        _: &dsh_core::memory::Query,
    ) -> Result<Vec<dsh_core::memory::Passage>> {
        Ok(Vec::new())
    }
}

fn catalogue() -> Catalogue {
    let nothing = |ctx: Context| async move {
        Ok(ctx
            .provide::<dyn dsh_core::memory::Retriever>(std::sync::Arc::new(Nothing))
            .map(drop)?)
    };
    dsh_core::config::catalogue()
        .and(dsh_providers::config::catalogue())
        .and(dsh_tools::catalogue())
        .and(dsh_script::catalogue(&[]))
        .plugin("nothing", nothing)
}

#[tokio::test]
async fn the_event_map_is_current() {
    let live = User::new().await.dsh(&["plugins", "events"]).await.ok();
    let listeners = |event: &str| {
        let line = live.lines().find(|line| line.split(' ').next() == Some(event));
        let names = line.into_iter().flat_map(|it| it.split_once("): ").unwrap().1.split(", "));
        Vec::from_iter(BTreeSet::from_iter(
            names.filter_map(|it| it.rsplit("::").next()).filter(|it| !it.contains('{')),
        ))
        .join(", ")
    };
    let ([heard, logged], mut page) = (events(), String::from("# Events\n\n## For listeners\n\n"));
    page += "[The kernel's page](../kernel.md) has the modes. The last column has the plugins that listen in `dsh`.\n\n";
    page += "| Event | Type | Mode | When | Listeners |\n|---|---|---|---|---|\n";
    for (name, Declared { kind, doc, mode }) in heard {
        page += &format!(
            "| `{name}` | {kind} | {} | {doc} | {} |\n",
            mode.as_deref().unwrap_or("emit"),
            listeners(&name)
        );
    }
    page += "\n## In the log\n\nPlugins add these to [the built-in ones](../session-format.md).\n\n| Event | Type | Says |\n|---|---|---|\n";
    for (name, Declared { kind, doc, .. }) in logged {
        page += &format!("| `{name}` | {kind} | {doc} |\n");
    }
    check("events.md", &page);
}

/// Each with the schema of its config.
fn plugins(catalogue: &Catalogue) -> BTreeMap<String, Value> {
    let rule = |it: &Value| {
        Some((
            it["if"]["properties"]["name"]["const"].as_str()?.to_owned(),
            it["then"]["properties"]["config"].clone(),
        ))
    };
    catalogue.schema()["items"]["allOf"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(rule)
        .filter(|(name, _)| !name.contains(':'))
        .collect()
}

/// The rustdoc of the function or the type that has the plugin's name.
fn about(all: &[(String, Item)], library: &str, plugin: &str) -> String {
    let wanted = match plugin {
        "bare_standard" => {
            return "The preset `standard` without its plugins, which its bundle mounts as rows."
                .into();
        }
        "bare_ptc" | "bare_creator" => {
            return format!(
                "The preset `{}` without its plugins, which the bundle `script` mounts as rows.",
                &plugin[5..]
            );
        }
        "retry" => "retries".into(),
        "mcp" => "mcpserver".into(),
        other => other.replace('_', ""),
    };
    let is_own = |own: &str| {
        own == library.replace('-', "_") || (own, library) == ("dsh_session", "dsh-core")
    };
    let docs = all.iter().filter(|(own, _)| is_own(own)).filter_map(|(_, item)| match item {
        Item::Fn(it) if matches!(it.vis, Visibility::Public(_)) => {
            Some((0, &it.sig.ident, &it.attrs))
        }
        Item::Struct(it) if matches!(it.vis, Visibility::Public(_)) => {
            Some((1, &it.ident, &it.attrs))
        }
        _ => None,
    });
    let found = docs
        .filter(|(_, name, _)| name.to_string().replace('_', "").eq_ignore_ascii_case(&wanted))
        .min_by_key(|it| it.0);
    let doc =
        cell(&doc_of(found.unwrap_or_else(|| panic!("no public item is named like `{plugin}`")).2));
    let doc = doc.trim_start_matches("Plugin: ").replace(" See the module.", "");
    doc[..1].to_uppercase() + &doc[1..]
}

/// A table of an object's fields.
fn fields(schema: &Value) -> String {
    fn kind(schema: &Value) -> String {
        let either =
            ["oneOf", "anyOf", "enum", "type"].into_iter().find_map(|key| schema[key].as_array());
        match (either, schema["type"].as_str()) {
            _ if let Some(word) = schema.as_str().or(schema["const"].as_str()) => word.into(),
            (Some(all), _) => Vec::from_iter(
                all.iter().filter(|it| !it.is_null()).map(kind).filter(|it| it != "null"),
            )
            .join(" or "),
            (_, Some("array")) => format!("list of {}", kind(&schema["items"])),
            (_, other) => other.unwrap_or("any").into(),
        }
    }
    let all = BTreeMap::from_iter(schema["properties"].as_object().into_iter().flatten());
    let line = |(name, field): (&String, &Value)| {
        let needed = if schema["required"].as_array().is_some_and(|it| it.contains(&json!(name))) {
            ", required"
        } else {
            ""
        };
        format!(
            "| `{name}` | {}{needed} | {} |\n",
            kind(field),
            cell(field["description"].as_str().unwrap_or_default())
        )
    };
    if all.is_empty() {
        String::new()
    } else {
        format!(
            "\n| Field | Type | Is |\n|---|---|---|\n{}",
            String::from_iter(all.into_iter().map(line))
        )
    }
}

#[tokio::test]
async fn the_catalogue_of_tools_is_current() -> Result<()> {
    let mut page = String::from("# Tools\n\nEach plugin's tools, as the model is told of them.\n");
    let harness =
        Harness::from_config(catalogue(), Source::empty().bundle("core").patch("base", BASE))
            .start()
            .await?;
    let (ctx, loader) = (harness.context(), harness.loader().unwrap());
    for plugin in
        plugins(&dsh_tools::catalogue().and(dsh_script::catalogue(&[]))).into_keys().filter(|it| {
            !["coding_tools", "standard", "minimal"].contains(&&**it) && !it.starts_with("bare_")
        })
    {
        let row = json!({ "name": plugin, "config": (plugin == "creator_tools").then(|| json!({ "presets": "." })) });
        loader.edit(|it| it.create_row("shown", None, row)).await?;
        let tools = ctx.get::<Tools>().unwrap().schemas(ctx);
        page.extend((!tools.is_empty()).then(|| format!("\n## `{plugin}`\n")));
        page.extend(tools.iter().map(|it| {
            format!("\n### `{}`\n\n{}\n{}", it.name, cell(&it.description), fields(&it.parameters))
        }));
        loader.edit(|it| it.remove_row("shown")).await?;
    }
    check("tools.md", &page);
    Ok(())
}

#[tokio::test]
async fn the_catalogue_of_plugins_and_config_is_current() {
    let mut page = String::from(
        "# Plugins\n\nThe names that [config](../config.md) can use, each with the fields of its `config`.\n",
    );
    let all = items();
    let crates = [
        ("dsh-core", dsh_core::config::catalogue()),
        ("dsh-providers", dsh_providers::config::catalogue()),
        ("dsh-tools", dsh_tools::catalogue()),
        ("dsh-script", dsh_script::catalogue(&[])),
        ("dsh-server", dsh_server::catalogue()),
    ];
    for (name, catalogue) in crates {
        page += &format!("\n## {name}\n");
        for (plugin, schema) in plugins(&catalogue) {
            page +=
                &format!("\n### `{plugin}`\n\n{}\n{}", about(&all, name, &plugin), fields(&schema));
        }
    }
    check("plugins.md", &page);
}
