//! The one error type: a stable code, the cause, and the fix.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Written into receipts, so a name never changes. `docs/reference/receipts.md` lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Usage,
    ConfigInvalid,
    PolicyInvalid,
    LedgerInvalid,
    AboveCeiling,
    EngineUnavailable,
    EngineUnsupported,
    HardeningDropped,
    ImageNotPinned,
    ImageMissing,
    GuestMissing,
    KeyMissing,
    SecretMissing,
    WorkspaceInvalid,
    NothingPending,
    NoRecord,
    Ambiguous,
    ApplyConflict,
    ApplySensitive,
    SessionBusy,
    SessionInvalid,
    SetupFailed,
    ServiceFailed,
    TurnEnded,
    PortUnavailable,
    CopyFailed,
    FileNotFound,
    FileExists,
    FileTooLarge,
    PermissionDenied,
    IsADirectory,
    NotADirectory,
    ApplyFailed,
    CommandNotFound,
    CommandNotExecutable,
    NotInstalled,
    PackageInvalid,
    PackageDenied,
    NeedsConfirmation,
    DownloadFailed,
    BuildFailed,
    ToolFailed,
    NoAnswer,
    ReceiptInvalid,
    TimedOut,
    EngineFull,
    EngineFailed,
    GuestFailed,
    StateFailed,
    WorkspaceFailed,
    OutputFailed,
    Interrupted,
    RunnerDied,
}

impl Code {
    pub fn name(self) -> String {
        crate::events::name_of(self)
    }

    /// A refusal would be repeated if nothing were changed; a failure might not be.
    pub fn is_refusal(self) -> bool {
        !matches!(
            self,
            Self::ApplyFailed
                | Self::DownloadFailed
                | Self::SetupFailed
                | Self::ServiceFailed
                | Self::PortUnavailable
                | Self::CopyFailed
                | Self::SessionBusy
                | Self::BuildFailed
                | Self::ToolFailed
                | Self::NoAnswer
                | Self::TimedOut
                | Self::EngineFull
                | Self::EngineFailed
                | Self::GuestFailed
                | Self::StateFailed
                | Self::WorkspaceFailed
                | Self::OutputFailed
                | Self::Interrupted
                | Self::RunnerDied
        )
    }
}

/// The message may quote an agent, so it is escaped where it is shown.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    pub code: Code,
    pub message: String,
    /// Shown beneath the message, one to a line.
    pub details: Vec<String>,
    pub fix: Option<String>,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            details: Vec::new(),
            fix: None,
        }
    }

    pub fn usage(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Code::Usage, message).fix(fix)
    }

    /// For a build that leaves a cargo feature out.
    #[cfg(not(all(feature = "kubernetes", feature = "packages", feature = "keychain")))]
    pub fn built_without(code: Code, feature: &str) -> Self {
        Self::new(
            code,
            format!("this agentnode was built without the feature `{feature}`"),
        )
        .fix("build it with its default features")
    }

    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self {
            fix: Some(fix.into()),
            ..self
        }
    }

    pub fn details(self, details: impl IntoIterator<Item = String>) -> Self {
        Self {
            details: details.into_iter().collect(),
            ..self
        }
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

pub trait Context<T> {
    /// Names the step that failed, and keeps the cause after it.
    fn context<S: Display>(self, code: Code, step: impl FnOnce() -> S) -> Result<T>;
}

impl<T, E: std::error::Error> Context<T> for Result<T, E> {
    fn context<S: Display>(self, code: Code, step: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|cause| Error::new(code, format!("{}: {}", step(), causes(&cause))))
    }
}

/// An error and those beneath it, without the repeats that wrappers add.
pub fn causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
