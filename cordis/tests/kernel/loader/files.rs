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
    let watch = app.loader.watch();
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
