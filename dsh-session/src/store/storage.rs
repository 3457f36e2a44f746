//! What a store keeps beside sessions: values by key, for state that belongs to no one log.

use super::StoreError;
use crate::Owner;

/// A set of keys, such as one plugin's. Those of an owner go when that owner is erased.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Domain {
    /// Its name.
    pub name: String,
    /// Whose data it is. Each owner has a domain of this name to themselves.
    pub owner: Option<Owner>,
}

/// Keeps text by key, durably. Every [`SessionStore`](super::SessionStore) is one. Plugins use it through
/// `dsh_core::storage::Table`, which keeps names within 1 KiB and free of control characters.
///
/// Test an implementation with `testing::check_storage`.
#[cordis::service(name = "storage")]
pub trait Storage {
    /// The value of `key`.
    async fn get(&self, domain: Domain, key: String) -> Result<Option<String>, StoreError>;

    /// If the value of `key` is `old`, makes it `new` and returns true. That is one atomic change, across
    /// processes too. `None` is no value.
    async fn swap(
        &self,
        domain: Domain,
        key: String,
        old: Option<String>,
        new: Option<String>,
    ) -> Result<bool, StoreError>;

    /// The keys that have a value, in any order.
    async fn keys(&self, domain: Domain) -> Result<Vec<String>, StoreError>;
}
