use std::fs;
use std::time::Duration;

use cordis::loader::Refused;

use super::*;

fn db(number: u32) -> String {
    format!("- {{ id: db, name: db, config: {{ number: {number} }} }}\n")
}

#[tokio::test]
async fn an_include_is_found_from_its_file_made_if_missing_and_patched_in_place() -> Result<()> {
    let (app, folder) = (App::new(), tempfile::tempdir()?);
    let at = |name| folder.path().join(name);
    let main = |number| {
        format!(
            "- id: sub\n  name: cordis:include\n  config:\n    path: more/rows.yml\n    initial: [{{ id: a, name: made }}, {{ id: b, name: made }}]\n    \
         patches: [{{ id: a, config: {{ number: {number} }} }}]"
        )
    };
    fs::write(at("main.yml"), main(1))?;
    catalogue(&app.log).compose(&Source::file(at("main.yml")))?;
    assert!(!at("more").exists());
    app.loader.load(Source::file(at("main.yml"))).await?;
    assert_eq!(sorted(app.log.take()), ["+sub:a 1", "+sub:b 0"]);
    assert_eq!(
        fs::read_to_string(at("more/rows.yml"))?,
        "- id: a\n  name: made\n- id: b\n  name: made\n"
    );

    fs::write(at("main.yml"), main(2))?;
    app.loader.edit(|same| same).await?;
    assert_eq!(app.log.take(), ["-sub:a 1", "+sub:a 2"]);
    let across = app.loader.edit(|it| it.patch("p", "- { id: 'sub:a', disabled: true }")).await;
    assert!(across.unwrap_err().to_string().contains("there is no row `sub:a`"));

    fs::write(
        at("more/rows.yml"),
        "- { id: a, name: made }\n- { name: 'cordis:include', config: { path: ../main.yml } }",
    )?;
    let error = app.loader.edit(|same| same).await.unwrap_err().to_string();
    assert!(
        error.contains("rows.yml:2: these files include each other")
            && error.matches("main.yml").count() == 2,
        "{error}"
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_watch_follows_files_as_editors_save_them() -> Result<()> {
    let (app, folder) = (App::new(), tempfile::tempdir()?);
    let at = |name| folder.path().join(name);
    let log = app.log.clone();
    app.root.on(move |refused: &Refused| {
        log.push(format!("refused {:?}", refused.paths[0].file_name().unwrap()))
    });
    let after = async |millis| {
        tokio::time::sleep(Duration::from_millis(millis)).await;
        app.log.take()
    };
    fs::write(at("app.yml"), db(1))?;
    let watch = app.loader.watch(&app.root);
    app.loader.load(Source::file(at("app.yml")).optional_patch_file(at("later/patch.yml"))).await?;
    assert_eq!(after(1100).await, ["+db 1"]);

    // Each of these states is seen, but none twice.
    for half in ["", "- { id: db, na", "[]"] {
        fs::write(at("app.yml"), half)?;
        assert_eq!(after(200).await, NOTHING);
    }
    fs::remove_file(at("app.yml"))?;
    assert_eq!(after(200).await, NOTHING);
    fs::write(at("app.yml~"), db(2)).and(fs::rename(at("app.yml~"), at("app.yml")))?;
    assert_eq!(after(1000).await, ["-db 1", "+db 2"]);

    fs::create_dir(at("later")).and(fs::write(at("later/patch.yml"), "- { id: bd }"))?;
    assert_eq!(after(2000).await, ["refused \"patch.yml\""]);
    fs::write(at("later/patch.yml"), "- { id: db, disabled: true }")?;
    assert_eq!(after(1000).await, ["-db 2"]);
    fs::remove_dir_all(at("later"))?;
    assert_eq!(after(1000).await, ["+db 2"]);

    watch.dispose().await?;
    fs::write(at("app.yml"), db(3))?;
    assert_eq!(after(1000).await, NOTHING);
    Ok(())
}

/// A loader on `app.yml` whose plugin `slow` takes a minute to start, and then fails if its number is 13.
fn slow_app(folder: &std::path::Path, rows: &str) -> Result<(App, Source)> {
    let mut app = App::new();
    let (log, handle) = (app.log.clone(), Arc::new(std::sync::OnceLock::<Loader>::new()));
    let slow = |ctx: Context, config: Config<Numbered>| async move {
        ctx.runtime().sleep(Duration::from_secs(60)).await;
        log.push(format!("slow {}", config.number));
        if config.number == 13 { Err("unlucky".into()) } else { Ok(()) }
    };
    let loader = handle.clone();
    let watcher = |ctx: Context| async move {
        loader.get().unwrap().watch(&ctx);
        Ok(())
    };
    let plugins =
        catalogue(&app.log).plugin_with::<Numbered, _>("slow", slow).plugin("watcher", watcher);
    app.loader = handle.get_or_init(|| Loader::new(&app.root, plugins).unwrap()).clone();
    fs::write(folder.join("app.yml"), rows)?;
    Ok((app, Source::file(folder.join("app.yml"))))
}

#[tokio::test(start_paused = true)]
async fn undoing_a_watch_waits_for_its_load() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (app, source) = slow_app(folder.path(), "[]")?;
    app.loader.load(source).await?;
    let watch = app.loader.watch(&app.root);
    fs::write(folder.path().join("app.yml"), "- name: slow")?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    watch.dispose().await?;
    assert_eq!(app.log.take(), ["slow 0"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_load_or_its_rollback_can_unload_the_watch_that_began_it() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (app, source) = slow_app(folder.path(), "- name: watcher")?;
    let save = |rows| fs::write(folder.path().join("app.yml"), rows);
    let in_time = |load| tokio::time::timeout(Duration::from_secs(600), load);
    app.loader.load(source).await?;
    save("- name: slow")?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    in_time(app.loader.settled()).await??;
    assert_eq!(app.log.take(), ["slow 0"]);

    // Each of these loads mounts a watch, which begins the next load, and is then rolled back.
    save("[{ name: watcher }, { name: slow, config: { number: 13 } }]")?;
    let failing = app.loader.edit(|same| same);
    tokio::time::sleep(Duration::from_secs(1)).await;
    save("- { name: slow, config: { number: 1 } }")?;
    assert!(tokio::time::timeout(Duration::from_secs(600), failing).await?.is_err());
    in_time(app.loader.settled()).await??;
    in_time(app.loader.settled()).await??;
    assert_eq!(app.log.take(), ["slow 13", "slow 0", "slow 13", "slow 0", "slow 1"]);
    Ok(())
}
