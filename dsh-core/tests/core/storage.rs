use dsh_core::budget::{Budget, Ledger};
use dsh_core::prelude::*;
use dsh_core::settings::PluginSettings;
use dsh_core::storage::{Storage, Table};
use dsh_core::testing::{ScriptedModel, check_ledger, say};
use futures_util::future::try_join_all;

use crate::support::assert_fails;

async fn on_files(folder: &tempfile::TempDir) -> Result<Harness> {
    let model = ScriptedModel::from_fn(|_| say("Yes.").usage(60, 0));
    let builder = Harness::builder().plugin(model).store(jsonl_store(folder.path()));
    Ok(builder.plugin(Budget::per_owner().tokens(100)).start().await?)
}

fn table<T>(harness: &Harness) -> Result<Table<T>>
where
    T: serde::Serialize + serde::de::DeserializeOwned,
{
    Ok(Table::new(harness.context().get::<dyn Storage>().ok_or("no storage")?, "test"))
}

#[tokio::test]
async fn a_shared_budget_outlasts_its_process_and_goes_with_its_owner() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let ask_in_a_new_process = async || -> Result<EndReason> {
        let harness = on_files(&folder).await?;
        let agent = harness.agent("scripted/model").owner("ann").create().await?;
        let reason = agent.run("Well?").await?.reason;
        harness.shutdown().await?;
        Ok(reason)
    };
    assert_eq!(ask_in_a_new_process().await?, EndReason::Completed);
    assert_eq!(ask_in_a_new_process().await?, EndReason::Completed);
    let spent = EndReason::Limit { limit: "tokens per owner".into() };
    assert_eq!(ask_in_a_new_process().await?, spent);

    on_files(&folder).await?.erase_owner("ann").await?;
    assert_eq!(ask_in_a_new_process().await?, EndReason::Completed);
    Ok(())
}

#[tokio::test]
async fn the_ledger_on_files_keeps_its_contract() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let harness = on_files(&folder).await?;
    check_ledger(&*harness.context().get::<dyn Ledger>().ok_or("no ledger")?).await;
    Ok(())
}

#[tokio::test]
async fn updates_from_two_processes_all_count() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (one, other) = (on_files(&folder).await?, on_files(&folder).await?);
    let tables = [table::<u32>(&one)?, table(&other)?];
    try_join_all(tables.iter().cycle().take(20).map(|it| it.update("n", |n| *n += 1))).await?;
    tables[0].set("m", &7).await?;
    assert_eq!(tables[1].get("n").await?, Some(20));
    assert_eq!(tables[1].keys().await?, ["m", "n"]);
    assert_eq!((tables[0].remove("n").await?, tables[1].remove("n").await?), (true, false));
    Ok(())
}

#[tokio::test]
async fn a_table_refuses_what_it_could_not_give_back() -> Result<()> {
    let harness = Harness::builder().start().await?;
    let (numbers, texts) = (table::<f64>(&harness)?, table::<String>(&harness)?);
    numbers.set("n", &1.5).await?;
    assert_fails(numbers.set("n", &f64::NAN).await, "can't be read back");
    assert_fails(numbers.get("a\0").await, "no control character");
    assert_fails(texts.set("n", &"x".repeat(16 << 20)).await, "at most 16 MiB");
    assert_fails(texts.update("n", |text| text.push('x')).await, "doesn't fit");
    assert_eq!(numbers.get("n").await?, Some(1.5));
    Ok(())
}

#[tokio::test]
async fn settings_outlast_their_process_and_only_what_was_changed_is_kept() -> Result<()> {
    #[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize, JsonSchema)]
    struct Weather {
        days: u8,
        hours: u8,
    }
    let folder = tempfile::tempdir()?;
    let start = async |default| {
        let harness = on_files(&folder).await?;
        let settings = harness.context().get::<PluginSettings>().ok_or("no settings")?;
        let own = settings.register(
            harness.context(),
            "weather",
            Weather { days: default, hours: default },
        )?;
        Ok::<_, Error>((harness, settings, own))
    };
    let (first, settings, _) = start(1).await?;
    let update = |changes| settings.update(first.context(), "weather", changes);
    update(json!({ "days": 7, "hours": 7 })).await?;
    update(json!({ "hours": 1 })).await?;
    assert_fails(update(json!({ "days": 8, "hours": 999 })).await, "hours: invalid value");
    assert_fails(
        update(json!({ "Days": 8 })).await,
        r#"there is no `Days`, only ["days", "hours"]"#,
    );

    let (second, settings, own) = start(2).await?;
    assert_eq!(own.get().await?, Weather { days: 7, hours: 2 });
    assert_eq!(settings.list(second.context()).await?[0].value, json!({ "days": 7, "hours": 2 }));
    Ok(())
}
