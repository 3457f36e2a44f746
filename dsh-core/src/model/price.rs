//! What a model's tokens cost.

use dsh_session::{Usage, Usd};

/// A model's prices, in US dollars for a million tokens.
///
/// ```
/// use dsh_core::model::Price;
/// use dsh_core::session::{Usage, Usd};
///
/// let price = Price::new(3.0, 15.0).cache_read(0.3).above(200_000, Price::new(6.0, 22.5));
/// assert_eq!(price.of(&Usage::new(1_000, 100)), Some(Usd::from(0.0045)));
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct Price {
    rates: Rates,
    long: Option<(u64, Rates)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
struct Rates {
    input: f64,
    output: f64,
    cache_read: f64,
    cache_write: f64,
}

impl Price {
    /// For a model that costs nothing, such as a local one.
    pub const FREE: Self = Self::new(0.0, 0.0);

    /// Cached tokens cost as much as other input until their prices are set.
    pub const fn new(input: f64, output: f64) -> Self {
        Self { rates: Rates { input, output, cache_read: input, cache_write: input }, long: None }
    }

    /// Sets the price of input that is read from the cache.
    pub const fn cache_read(self, cache_read: f64) -> Self {
        Self { rates: Rates { cache_read, ..self.rates }, ..self }
    }

    /// Sets the price of input that is written to the cache.
    pub const fn cache_write(self, cache_write: f64) -> Self {
        Self { rates: Rates { cache_write, ..self.rates }, ..self }
    }

    /// Sets the price of a whole request whose input has more than `tokens`.
    pub const fn above(self, tokens: u64, price: Self) -> Self {
        Self { long: Some((tokens, price.rates)), ..self }
    }

    /// What one reply cost. `None` unless both its input and its output were counted.
    pub fn of(&self, usage: &Usage) -> Option<Usd> {
        let (input, output) = usage.input_tokens.zip(usage.output_tokens)?;
        let long = self.long.filter(|(tokens, _)| input > *tokens);
        let rates = long.map_or(self.rates, |(_, rates)| rates);
        let read = usage.cache_read_tokens.unwrap_or(0);
        let written = usage.cache_write_tokens.unwrap_or(0);
        let parts = [
            (input.saturating_sub(read).saturating_sub(written), rates.input),
            (read, rates.cache_read),
            (written, rates.cache_write),
            (output, rates.output),
        ];
        Some(Usd::from(parts.iter().map(|(tokens, rate)| *tokens as f64 * rate).sum::<f64>() / 1e6))
    }
}
