//! The context windows and prices of well-known models.

use std::collections::HashMap;
use std::sync::LazyLock;

use dsh_core::model::{ModelInfo, Price};

static MODELS: LazyLock<HashMap<(&str, &str), ModelInfo>> = LazyLock::new(|| rows().collect());

fn rows() -> impl Iterator<Item = ((&'static str, &'static str), ModelInfo)> {
    include_str!("catalogue.tsv").lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
        let mut cells = line.split('\t');
        let (name, window) = (cells.next()?.split_once('/')?, cells.next()?.parse().ok());
        let numbers: Vec<f64> = cells.map(str::parse).collect::<Result<_, _>>().ok()?;
        let price = |rates: &[f64]| {
            let [input, output, read, write] = *rates.first_chunk()?;
            Some(Price::new(input, output).cache_read(read).cache_write(write))
        };
        let mut info = ModelInfo::new();
        info.context_window = window;
        info.price = match numbers.get(4..)? {
            [tokens, long @ ..] => Some(price(&numbers)?.above(*tokens as u64, price(long)?)),
            [] => price(&numbers),
        };
        Some((name, info))
    })
}

/// The models whose price is known without being told, each as `provider/model` in lower case.
///
/// The figures are list prices from the [genai-prices](https://github.com/pydantic/genai-prices) data. Where
/// a price depends on the hour, it is the highest.
///
/// ```
/// let (_, flash) = dsh_providers::catalogue().find(|(name, _)| name == "deepseek/deepseek-flash").unwrap();
/// assert_eq!(flash.context_window, Some(1_000_000));
/// ```
pub fn catalogue() -> impl Iterator<Item = (String, ModelInfo)> {
    rows().map(|((provider, model), info)| (format!("{provider}/{model}"), info))
}

/// A snapshot that is not listed, such as `NAME-20260301`, is taken for its model.
pub(super) fn find(provider: &str, model: &str) -> Option<ModelInfo> {
    let model = model.to_ascii_lowercase();
    let undated = ["-00000000", "-0000-00-00"].into_iter().find_map(|shape| {
        let (name, date) = model.split_at_checked(model.len().checked_sub(shape.len())?)?;
        date.chars()
            .map(|c| if c.is_ascii_digit() { '0' } else { c })
            .eq(shape.chars())
            .then_some(name)
    });
    let models: &HashMap<(&str, &str), _> = &MODELS;
    [Some(model.as_str()), undated]
        .into_iter()
        .flatten()
        .find_map(|name| models.get(&(provider, name)))
        .copied()
}
