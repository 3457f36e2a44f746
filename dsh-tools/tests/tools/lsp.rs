use dsh_core::lsp::Lsp;
use dsh_core::sandbox::Workspace;
use dsh_core::testing::{LspSample, check_lsp};
use dsh_providers::{LanguageServer, command_world, language_servers};

use crate::support::*;

const PYTHON: LspSample = LspSample {
    library: ("words.py", "def greet(name: str) -> str:\r\n    return name\r\n"),
    user: ("main app.py", "from words import greet\n\nprint('\u{1f980}', greet('Ada'))\n"),
};

const TYPESCRIPT: LspSample = LspSample {
    library: ("words.ts", "export function greet(name: string): string { return name; }\n"),
    user: (
        "main.ts",
        "import { greet } from './words';\n\nexport const all = ['\u{1f980}', greet('Ada')];\n",
    ),
};

async fn start<M>(world: impl IntoPlugin<M>) -> Result<User> {
    let modules = std::env::var("DSH_TEST_NODE_MODULES")?;
    let servers = language_servers([
        LanguageServer::new(format!("{modules}/.bin/pyright-langserver"), ["--stdio"])
            .language("python", ["py"]),
        LanguageServer::new(format!("{modules}/.bin/typescript-language-server"), ["--stdio"])
            .language("typescript", [".TS"]),
    ]);
    User::of(
        builder()
            .plugin(world)
            .plugin(servers)
            .plugin(dsh_tools::lsp_tool)
            .plugin(dsh_tools::shell_tool),
    )
    .await
}

async fn check(user: &User, sample: LspSample<'_>) -> Result<()> {
    let workspace = Workspace::of(&user.agent.local().unwrap()).await?;
    check_lsp(&*user.harness.context().get::<dyn Lsp>().unwrap(), &workspace, sample).await;
    Ok(())
}

#[tokio::test]
#[ignore = "needs the language servers in DSH_TEST_NODE_MODULES, user namespaces and bubblewrap"]
async fn two_real_servers_conform_in_the_sandbox_here_and_on_another_machine() -> Result<()> {
    let (here, there) = (tempfile::tempdir()?, tempfile::tempdir()?);
    std::fs::write(here.path().join("tsconfig.json"), "{}")?;
    let (local, remote) = (
        start(local_world(here.path())).await?,
        start(command_world(["env"], there.path())).await?,
    );
    check(&local, TYPESCRIPT).await?;
    check(&remote, PYTHON).await?;
    let wrong = (0..3000).map(|number| format!("export const n{number}: number = 'text';\n"));
    std::fs::write(here.path().join("wrong.ts"), String::from_iter(wrong))?;
    let found =
        local.ok("lsp", json!({ "operation": "diagnostics", "file_path": "wrong.ts" })).await;
    assert!(
        found.starts_with("Found 3000 problems") && found.contains("\nwrong.ts:1:14: Error"),
        "{found:.200}"
    );
    Ok(local.harness.shutdown().await.and(remote.harness.shutdown().await)?)
}

#[tokio::test]
#[ignore = "needs the language servers in DSH_TEST_NODE_MODULES, and user namespaces"]
async fn the_model_gets_places_with_their_code_and_problems() -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::write(
        folder.path().join("a.py"),
        "\u{feff}def twice(n: int) -> int:\n    return 2 * n\n\ntwice('x')\n",
    )?;
    let user = start(local_world(folder.path())).await?;
    let ask = async |operation| {
        user.ok(
            "lsp",
            json!({ "operation": operation, "file_path": "a.py", "line": 4, "character": 1 }),
        )
        .await
    };
    assert_eq!(ask("goToDefinition").await, "Found 1 place.\na.py:1:5: def twice(n: int) -> int:");
    assert!(ask("findReferences").await.ends_with("\na.py:4:1: twice('x')"));
    assert_has(&ask("hover").await, "def twice(n: int) -> int");
    assert!(ask("diagnostics").await.starts_with("Found 1 problem.\na.py:4:7: Error: "));
    user.fails("lsp", json!({ "operation": "hover", "file_path": "a.py" }), "needs `line`").await;
    user.fails(
        "lsp",
        json!({ "operation": "diagnostics", "file_path": "a.go" }),
        "only for the extensions [\"py\", \"ts\"]",
    )
    .await;
    Ok(user.harness.shutdown().await?)
}

#[tokio::test]
async fn a_server_that_fails_says_how_and_is_started_again() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let script = "if [ -e tried ]; then printf 'Usage: x\\n\\n'; sleep 600; fi; touch tried; echo 'no licence' >&2";
    let servers =
        language_servers([LanguageServer::new("sh", ["-c", script]).language("x", ["x"])]);
    let user =
        User::of(unconfined(folder.path()).plugin(servers).plugin(dsh_tools::lsp_tool)).await?;
    for why in ["no licence", "something other than a message"] {
        user.fails("lsp", json!({ "operation": "diagnostics", "file_path": "a.x" }), why).await;
    }
    Ok(())
}
