//! How the server knows that a writer's process is alive.
//!
//! A store holds one advisory lock, on a connection of its own, and writes that lock's number in each
//! session that it has open. The lock goes when the process dies, or sends no heartbeat for a lease.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{Failed, random};

pub(super) struct Presence {
    pub(super) number: i64,
    client: Arc<Client>,
    lease: Duration,
    /// It runs the connection and the heartbeat, and ends with either.
    task: AbortHandle,
}

impl Presence {
    pub(super) async fn new(
        config: &Config,
        tls: MakeRustlsConnect,
        lease: Duration,
    ) -> Result<Self, Failed> {
        let (client, connection) = config.connect(tls).await?;
        let (client, number) = (Arc::new(client), random());
        let beating = client.clone();
        let heartbeat = async move {
            tokio::time::sleep(lease / 3).await;
            while let Ok(Ok(())) = tokio::time::timeout(lease, beating.batch_execute("")).await {
                tokio::time::sleep(lease / 3).await;
            }
        };
        let task = tokio::spawn(async {
            futures_util::future::select(connection, Box::pin(heartbeat)).await;
        });
        let presence = Self { number, client, lease, task: task.abort_handle() };
        // A release that is lost in a server's crash doesn't matter, since the lock is lost too.
        let start = format!(
            "SET idle_session_timeout = {}; SET synchronous_commit = off; {};
             SELECT pg_advisory_lock({number})",
            lease.as_millis(),
            super::ISOLATION,
        );
        presence.client.batch_execute(&start).await?;
        Ok(presence)
    }

    pub(super) fn is_lost(&self) -> bool {
        self.task.is_finished()
    }

    /// Frees a session. If that fails the lock is given up, which frees it too.
    pub(super) async fn release(&self, id: &str, fence: i64) {
        let sql =
            "UPDATE dsh_sessions SET writer = NULL, fence = NULL WHERE id = $1 AND fence = $2";
        let parameters: [&(dyn tokio_postgres::types::ToSql + Sync); 2] = [&id, &fence];
        let released =
            tokio::time::timeout(self.lease, self.client.execute(sql, &parameters)).await;
        if !matches!(released, Ok(Ok(_))) {
            self.task.abort();
        }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.task.abort();
    }
}
