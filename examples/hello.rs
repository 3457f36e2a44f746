//! The smallest agent: one tool and one question. It needs `DEEPSEEK_API_KEY`.

use dsh_core::prelude::*;

/// Current weather in a city.
#[tool]
async fn weather(city: String) -> Result<String> {
    Ok(format!("18 °C and clear in {city}"))
}

#[tokio::main]
async fn main() -> Result<()> {
    let harness = Harness::builder().plugin(dsh_providers::models()).start().await?;
    let agent = harness.agent("deepseek/deepseek-flash").tool(weather).create().await?;
    println!("{}", agent.run("Do I need a coat in Oslo?").await?.text());
    Ok(())
}
