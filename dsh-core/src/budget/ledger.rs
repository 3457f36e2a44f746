//! Where shared budgets are counted.

use std::collections::HashMap;
use std::sync::Arc;

use cordis::{Context, Result};
use parking_lot::Mutex;

use super::Spend;

/// The accounts of the budgets that sessions [share](super::Budget::per_key). While it is missing or
/// fails, their requests fail.
#[cordis::service(name = "ledger")]
pub trait Ledger {
    /// Adds `spend`, which may be nothing, to `account` as one atomic change, and returns its new total.
    /// An account that is not known yet is empty. After an error the same `spend` is added again.
    async fn add(&self, account: &str, spend: Spend) -> Result<Spend>;
}

#[derive(Default)]
struct MemoryLedger(Mutex<HashMap<String, Spend>>);

#[cordis::service]
impl Ledger for MemoryLedger {
    async fn add(&self, account: &str, spend: Spend) -> Result<Spend> {
        let mut accounts = self.0.lock();
        let total = accounts.entry(account.to_owned()).or_default();
        *total += spend;
        Ok(*total)
    }
}

/// Plugin: provides a [`Ledger`] in memory, which counts from the start of this process. It is the base
/// plugin `ledger`.
///
/// # Errors
/// If the service is provided already.
pub async fn memory_ledger(ctx: Context) -> Result<()> {
    ctx.provide::<dyn Ledger>(Arc::new(MemoryLedger::default()))?;
    Ok(())
}
