//! Where shared budgets are counted.

use std::sync::Arc;

use cordis::{Context, Inject, Result};
use futures_channel::oneshot;
use parking_lot::Mutex;

use super::Spend;
use crate::storage::{Storage, Table};
use crate::tool::name::stable_hash;

/// The accounts of the budgets that sessions [share](super::Budget::per_key). While it is missing or
/// fails, their requests fail.
#[cordis::service(name = "ledger")]
pub trait Ledger {
    /// Adds `spend`, which may be nothing, to `account` as one atomic change, and returns its new total.
    /// An account that is not known yet is empty. After an error the same `spend` is added again.
    async fn add(&self, account: &str, spend: Spend) -> Result<Spend>;
}

#[derive(Clone)]
struct StoredLedger {
    ctx: Context,
    totals: Table<Spend>,
    /// Accounts share these by the hash of their names.
    queues: Arc<[Queue; 16]>,
}

/// Charges that come while one is written are written together next, so a busy account costs few syncs.
#[derive(Default)]
struct Queue {
    waiting: Mutex<Vec<Payment>>,
    writing: async_lock::Mutex<()>,
}

struct Payment {
    account: String,
    spend: Spend,
    total: oneshot::Sender<Result<Spend>>,
}

impl StoredLedger {
    fn table(&self, account: &str) -> Table<Spend> {
        self.totals.clone().of(account.strip_prefix("owner:").map(Into::into))
    }

    fn queue(&self, account: &str) -> &Queue {
        &self.queues[stable_hash(account) as usize % self.queues.len()]
    }

    async fn write(&self, account: &str) {
        let queue = self.queue(account);
        let _turn = queue.writing.lock().await;
        let payments =
            Vec::from_iter(queue.waiting.lock().extract_if(.., |it| it.account == account));
        if payments.is_empty() {
            return;
        }
        let mut before = Spend::NOTHING;
        let add = |total: &mut Spend| {
            before = *total;
            payments.iter().for_each(|payment| *total += payment.spend);
        };
        let written = self.table(account).update(account, add).await;
        for Payment { spend, total, .. } in payments {
            before += spend;
            total.send(written.clone().map(|_| before)).ok();
        }
    }
}

#[cordis::service]
impl Ledger for StoredLedger {
    async fn add(&self, account: &str, spend: Spend) -> Result<Spend> {
        if spend == Spend::NOTHING {
            return Ok(self.table(account).get(account).await?.unwrap_or_default());
        }
        let (sender, total) = oneshot::channel();
        let (own, account) = (self.clone(), account.to_owned());
        // The write is for others too, so it must not end with this caller.
        self.ctx.spawn(async move {
            let payment = Payment { account: account.clone(), spend, total: sender };
            own.queue(&account).waiting.lock().push(payment);
            own.write(&account).await;
        });
        total.await.map_err(|_| "the ledger was unloaded")?
    }
}

/// Plugin: provides a [`Ledger`] in the harness's [storage](crate::storage). It is the base plugin
/// `ledger`.
///
/// # Errors
/// If the service is provided already.
pub async fn ledger(ctx: Context, storage: Inject<dyn Storage>) -> Result<()> {
    let totals = Table::new(storage.0, "ledger");
    ctx.provide::<dyn Ledger>(Arc::new(StoredLedger {
        ctx: ctx.clone(),
        totals,
        queues: Default::default(),
    }))?;
    Ok(())
}
