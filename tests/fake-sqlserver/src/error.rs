//! Server errors, and how much of the work in hand each one ends.

use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

/// An error as the client sees it. Numbers are SQL Server's, except for [`Error::NOT_MODELLED`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub number: i32,
    pub message: String,
}

/// What an error ends when `XACT_ABORT` is off.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Reach {
    Statement,
    Batch,
    Transaction,
    Connection,
}

impl Error {
    /// The request may be valid T-SQL, but this server cannot run it.
    pub const NOT_MODELLED: i32 = 99_999;
    pub(crate) const CANCELLED: i32 = 3617;
    pub(crate) const DISCONNECTED: i32 = -1;

    pub fn new(number: i32, message: impl Into<String>) -> Self {
        Self { number, message: message.into() }
    }

    pub(crate) fn not_modelled(what: impl fmt::Display) -> Self {
        Self::new(Self::NOT_MODELLED, format!("The fake server does not model {what}."))
    }

    pub(crate) fn syntax(near: impl fmt::Display) -> Self {
        Self::new(102, format!("Incorrect syntax near '{near}'."))
    }

    pub(crate) fn protocol(what: impl fmt::Display) -> Self {
        Self::new(4002, format!("The incoming TDS stream is incorrect: {what}."))
    }

    pub(crate) fn reach(&self) -> Reach {
        match self.number {
            Self::DISCONNECTED | 4002 | 40613 | 40501 | 40197 => Reach::Connection,
            241 | 245 | 1205 | 3952 | 3960 | 3961 | 8114 | 8169 => Reach::Transaction,
            100..=209 | 257 | 313 | 402 | 468 | 4104 | 4145 | 8117 | 8155 | 8156 => Reach::Batch,
            Self::CANCELLED | Self::NOT_MODELLED | 50_001.. => Reach::Batch,
            _ => Reach::Statement,
        }
    }

    pub(crate) fn severity(&self) -> u8 {
        match self.number {
            1205 => 13,
            229 | 262 | 2601 | 2627 | 18456 => 14,
            102 => 15,
            _ if self.reach() == Reach::Connection => 20,
            _ => 16,
        }
    }
}

/// Shorthand for returning a numbered error with a formatted message.
macro_rules! fail {
    ($number:expr, $($message:tt)*) => {
        return Err($crate::error::Error::new($number, format!($($message)*)))
    };
}
pub(crate) use fail;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Msg {}: {}", self.number, self.message)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(Self::DISCONNECTED, error.to_string())
    }
}

impl From<openssl::error::ErrorStack> for Error {
    fn from(error: openssl::error::ErrorStack) -> Self {
        Self::new(Self::DISCONNECTED, error.to_string())
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            // Writers queue for our own locks, so SQLite only refuses one whose snapshot is stale.
            Some(rusqlite::ErrorCode::DatabaseBusy) => {
                Self::new(3960, "Snapshot isolation transaction aborted due to update conflict.")
            }
            _ => Self::not_modelled(format!("this statement (SQLite says: {error})")),
        }
    }
}

impl From<sqlparser::parser::ParserError> for Error {
    fn from(error: sqlparser::parser::ParserError) -> Self {
        Self::new(102, format!("Incorrect syntax: {error}"))
    }
}
