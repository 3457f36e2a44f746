use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use dsh_core::cordis::{Context, Inject, Plugin, Result};
use dsh_core::credentials::Secret;
use dsh_core::session::Sessions;
use dsh_core::session::store::StoreError;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::PostgresStore;

/// Plugin: keeps sessions in the [PostgreSQL database](PostgresStore) at `url`, which is written
/// `postgres://user:password@host/database` or as `key=value` pairs. Needs the `postgres` feature.
///
/// A connection to another machine must use TLS, with a certificate that is valid for the host, unless
/// `url` has `sslmode=disable`. One to this machine uses TLS if `url` has `sslmode=require`.
///
/// ```no_run
/// use dsh_core::prelude::*;
///
/// # #[tokio::main] async fn main() -> Result<()> {
/// let store = dsh_providers::postgres_store(std::env::var("DATABASE_URL")?).pool_size(32);
/// let harness = Harness::builder().store(store).start().await?;
/// # Ok(()) }
/// ```
pub fn postgres_store(url: impl Into<String>) -> Postgres {
    let (lease, timeout) = (Duration::from_secs(30), Duration::from_secs(30));
    Postgres { url: url.into().into(), ca_file: None, pool_size: 16, lease, timeout }
}

/// How to reach a PostgreSQL database. See [`postgres_store`].
#[derive(Debug, Clone)]
#[must_use = "it does nothing until it is mounted or connected"]
pub struct Postgres {
    url: Secret,
    ca_file: Option<PathBuf>,
    pub(super) pool_size: usize,
    pub(super) lease: Duration,
    pub(super) timeout: Duration,
}

impl Postgres {
    /// Trusts the certificate authorities in this PEM file, in place of the system's.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self { ca_file: Some(path.into()), ..self }
    }

    /// Sets the most connections in the pool, which is 16 by default. The store keeps one more.
    pub fn pool_size(self, connections: usize) -> Self {
        Self { pool_size: connections.max(1), ..self }
    }

    /// Sets how long this process may be frozen or cut off before others can take its sessions. The
    /// default is 30 seconds. A process that dies frees them at once.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease: lease.clamp(Duration::from_millis(100), Duration::from_secs(86_400)), ..self }
    }

    /// Sets how long anything but a removal, an import or a migration may take. The default is 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Connects, and brings the tables up to date.
    ///
    /// # Errors
    /// If the server can't be reached or refuses, or a newer version has migrated the database.
    pub async fn connect(&self) -> Result<PostgresStore, StoreError> {
        let config = self.config()?;
        let tls = self.tls(&config).map_err(StoreError::Other)?;
        PostgresStore::connect(self.clone(), config, tls).await
    }

    fn config(&self) -> Result<Config, StoreError> {
        // The client knows neither of these modes, and `require` is checked as strictly here.
        let modes = ["sslmode=verify-full", "sslmode=verify-ca"];
        let url = self.url.expose().to_owned();
        let url = modes.iter().fold(url, |url, mode| url.replace(mode, "sslmode=require"));
        // The parser's own message may quote a part of the password.
        let mut config: Config = url.parse().map_err(|_| {
            StoreError::other(
                "the PostgreSQL URL can't be read; write `postgres://user:password@host/database`, \
                 percent-encode the password, and give a root certificate with `.ca_file(…)`",
            )
        })?;
        if config.get_ssl_mode() == SslMode::Prefer {
            let plain = is_local(&config) && self.ca_file.is_none();
            config.ssl_mode(if plain { SslMode::Disable } else { SslMode::Require });
        }
        if config.get_application_name().is_none() {
            config.application_name("dsh");
        }
        Ok(config)
    }

    fn tls(&self, config: &Config) -> Result<MakeRustlsConnect> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let mut roots = RootCertStore::empty();
        let tls = match &self.ca_file {
            _ if config.get_ssl_mode() == SslMode::Disable => tls.with_root_certificates(roots),
            None => tls.with_platform_verifier()?,
            Some(path) => {
                let unreadable = |why: &dyn std::fmt::Display| format!("{}: {why}", path.display());
                let pem = std::fs::read(path).map_err(|error| unreadable(&error))?;
                let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem);
                for certificate in CertificateDer::pem_slice_iter(pem) {
                    let certificate = certificate.map_err(|error| unreadable(&error))?;
                    roots.add(certificate).map_err(|error| unreadable(&error))?;
                }
                if roots.is_empty() {
                    return Err(unreadable(&"it has no certificate in PEM form").into());
                }
                tls.with_root_certificates(roots)
            }
        };
        Ok(MakeRustlsConnect::new(tls.with_no_client_auth()))
    }
}

fn is_local(config: &Config) -> bool {
    let local = |host: &Host| match host {
        Host::Tcp(name) => {
            name.eq_ignore_ascii_case("localhost")
                || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        }
        #[cfg(unix)]
        Host::Unix(_) => true,
    };
    config.get_hosts().iter().all(local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback)
}

impl Plugin for Postgres {
    type Params = Inject<Sessions>;

    async fn setup(&self, ctx: Context, sessions: Inject<Sessions>) -> Result<()> {
        sessions.register_store(&ctx, self.connect().await?)?;
        Ok(())
    }

    fn name(&self) -> &str {
        "dsh_providers::postgres_store"
    }
}

#[cfg(test)]
mod tests {
    use super::{SslMode, postgres_store};

    #[test]
    fn only_this_machine_or_an_explicit_mode_goes_without_tls() {
        let cases = [
            ("postgres://db.example/app", SslMode::Require),
            ("postgres://db.example/app?sslmode=prefer", SslMode::Require),
            ("postgres://db.example/app?sslmode=verify-full", SslMode::Require),
            ("postgres://localhost,db.example/app", SslMode::Require),
            ("host=localhost hostaddr=192.0.2.1", SslMode::Require),
            ("postgres://localhost/app?sslmode=require", SslMode::Require),
            ("postgres://db.example/app?sslmode=disable", SslMode::Disable),
            (" postgres://[::1]/app\r\n", SslMode::Disable),
            ("host=/run/postgresql", SslMode::Disable),
        ];
        for (url, mode) in cases {
            assert_eq!(
                postgres_store(url).config().ok().map(|it| it.get_ssl_mode()),
                Some(mode),
                "{url}"
            );
        }
    }
}
