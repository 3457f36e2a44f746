//! The seam for keys and other secrets. Whoever needs one asks each time, so it can rotate.
//!
//! ```
//! use std::sync::Arc;
//!
//! use dsh_core::credentials::{Credentials, Secret};
//! use dsh_core::prelude::*;
//!
//! struct Vault;
//!
//! #[cordis::service]
//! impl Credentials for Vault {
//!     async fn get(&self, name: &str) -> Result<Option<Secret>> {
//!         Ok((name == "DEEPSEEK_API_KEY").then(|| Secret::from("from the vault")))
//!     }
//! }
//!
//! let builder = Harness::builder().provide::<dyn Credentials>(Arc::new(Vault));
//! ```

use std::fmt;

use cordis::Result;
use secrecy::{ExposeSecret, SecretString};

/// Where secrets come from.
#[cordis::service(name = "credentials")]
pub trait Credentials {
    /// The present value of `name`, which is written like `DEEPSEEK_API_KEY`. An error must not quote
    /// any value.
    async fn get(&self, name: &str) -> Result<Option<Secret>>;
}

/// Text that doesn't show in `Debug`, can't be serialised, and is wiped when it is dropped. White space
/// around it is not part of it.
#[derive(Clone)]
pub struct Secret(SecretString);

impl Secret {
    pub(crate) fn exact(text: &str) -> Self {
        Self(text.into())
    }

    /// The text.
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl<T: AsRef<str>> From<T> for Secret {
    fn from(text: T) -> Self {
        Self(text.as_ref().trim().into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[redacted]")
    }
}
