//! What a command gets of its machine's environment. No list could name every secret, so this names the rest.

use std::io::{self, ErrorKind};

use dsh_core::world::Command;

pub(in crate::world) const PASSED: &[&str] = &[
    "ANDROID_HOME",
    "ASDF_DATA_DIR",
    "CARGO_HOME",
    "CC",
    "CONDA_PREFIX",
    "CXX",
    "DEVELOPER_DIR",
    "DOTNET_ROOT",
    "GEM_HOME",
    "GEM_PATH",
    "GOPATH",
    "GOROOT",
    "HOME",
    "JAVA_HOME",
    "LANG",
    "LANGUAGE",
    "LC_ALL",
    "LC_CTYPE",
    "LD_LIBRARY_PATH",
    "LOGNAME",
    "NODE_EXTRA_CA_CERTS",
    "NODE_PATH",
    "NVM_DIR",
    "PATH",
    "PKG_CONFIG_PATH",
    "PYENV_ROOT",
    "PYENV_VERSION",
    "PYTHONPATH",
    "RBENV_ROOT",
    "REQUESTS_CA_BUNDLE",
    "RUSTUP_HOME",
    "RUSTUP_TOOLCHAIN",
    "SDKROOT",
    "SHELL",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "TZ",
    "USER",
    "VIRTUAL_ENV",
    "VOLTA_HOME",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
];

/// The most that Linux takes in one argument.
const MAX_WORD_BYTES: usize = 128 * 1024 - 1;

pub(in crate::world) fn check_name(name: &str) -> io::Result<()> {
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if plain && name.starts_with(|c: char| !c.is_ascii_digit()) {
        return Ok(());
    }
    Err(io::Error::new(ErrorKind::InvalidInput, format!("{name:?} is not the name of a variable")))
}

/// Refuses what no process could be given.
pub(in crate::world) fn check(command: &Command) -> io::Result<()> {
    command.env.iter().try_for_each(|(name, _)| check_name(name))?;
    let values = command.env.iter().map(|(_, value)| value.expose());
    let mut words = command.args.iter().chain([&command.program]).map(String::as_str).chain(values);
    if words.any(|word| word.contains('\0') || word.len() > MAX_WORD_BYTES) {
        let why = "an argument or a variable has a NUL, or 128 KiB or more; put it in a file";
        return Err(io::Error::new(ErrorKind::InvalidInput, why));
    }
    Ok(())
}
