//! Amounts of money.

use std::fmt;
use std::ops::Add;

use serde::{Deserialize, Serialize};

const NANOS_PER_DOLLAR: f64 = 1e9;

/// US dollars, to a billionth, so that sums are exact. In JSON it is a number of dollars.
///
/// ```
/// use dsh_session::Usd;
///
/// let sum = Usd::from(0.1) + Usd::from(0.2);
/// assert_eq!((sum, sum.to_string()), (Usd::from(0.3), "$0.3".to_owned()));
/// ```
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(from = "f64", into = "f64")]
pub struct Usd(u64);

impl Usd {
    /// Nothing.
    pub const ZERO: Self = Self(0);

    /// What is left after `other`, or nothing.
    #[must_use]
    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

/// A negative amount, or one that is no number, is zero.
impl From<f64> for Usd {
    fn from(dollars: f64) -> Self {
        Self((dollars * NANOS_PER_DOLLAR).round() as u64)
    }
}

impl From<Usd> for f64 {
    fn from(Usd(nanos): Usd) -> Self {
        nanos as f64 / NANOS_PER_DOLLAR
    }
}

impl Add for Usd {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("$")?;
        f64::from(*self).fmt(f)
    }
}
