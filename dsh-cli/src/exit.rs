//! How the program ends, if not well.

use std::fmt::Display;
use std::process::ExitCode;

use dsh_core::SetupError;
use dsh_core::config::LoadError;
use dsh_core::session::store::StoreError;

use crate::terminal::note;

pub(crate) struct Exit {
    code: u8,
    /// Empty if there is nothing to add.
    pub(crate) why: String,
}

impl Exit {
    pub(crate) fn failed(why: impl Display) -> Self {
        Self { code: 1, why: why.to_string() }
    }

    /// Bad arguments, or bad config.
    pub(crate) fn usage(why: impl Display) -> Self {
        Self { code: 2, why: why.to_string() }
    }

    pub(crate) fn waiting(why: impl Display) -> Self {
        Self { code: 3, why: why.to_string() }
    }

    pub(crate) fn report(self) -> ExitCode {
        if !self.why.is_empty() {
            note(&format!("dsh: {}", self.why));
        }
        self.code.into()
    }
}

impl From<LoadError> for Exit {
    fn from(error: LoadError) -> Self {
        Self::usage(error)
    }
}

impl From<SetupError> for Exit {
    fn from(error: SetupError) -> Self {
        match error {
            SetupError::Store(error) => Self::failed(error),
            SetupError::UnknownPreset { name, known } => Self::usage(format_args!(
                "the config has no preset `{name}`; it has {}",
                known.join(", ")
            )),
            other => Self::usage(other),
        }
    }
}

macro_rules! failures {
    ($($error:ty),*) => {$(
        impl From<$error> for Exit {
            fn from(error: $error) -> Self {
                Self::failed(error)
            }
        }
    )*};
}
failures!(
    std::io::Error,
    serde_json::Error,
    dsh_core::Error,
    dsh_core::session::Failure,
    StoreError
);
