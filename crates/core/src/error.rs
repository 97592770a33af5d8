//! One error type, with a cause and a remedy for the user.
//!
//! Invariant: only its typed fields decide the exit code, a retry or a snapshot. No code reads its text.

use std::fmt;
use std::sync::Arc;

use crate::table_name::TableName;

pub type Result<T, E = Error> = std::result::Result<T, E>;

pub const INVALID_DATA_REMEDY: &str = "correct or delete the row in the source and run again; or give the warehouse \
    column a type that holds the value, exclude the column, or make the expression accept the value";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// A lost connection, a deadlock: the same work may succeed in a moment.
    Transient,
    Failed,
    /// Wrong usage, package file or database set-up.
    Setup,
    /// A value that the warehouse cannot store, or a row for which an expression fails. A retry cannot help.
    InvalidData,
    /// The source can no longer tell what changed.
    Gap,
    /// A key has a value that needs normalized key columns. The loader plans again, with them.
    IrregularKey,
    /// The log inserts a key that a table which ignores deletes still has. Only a snapshot can tell whether the source
    /// has deleted the earlier row, so the loader takes one.
    ReusedKey,
    /// The log has DDL that may have changed rows without logging them. The loader reconciles those tables.
    Rewritten,
    /// Another process is loading the package.
    Busy,
    /// Another process has replaced this loader's fencing token.
    Fenced,
    /// The user asked to stop.
    Interrupted,
}

#[derive(Debug, Clone)]
pub struct Error {
    pub kind: ErrorKind,
    pub cause: String,
    pub remedy: Option<String>,
    /// For `ErrorKind::Gap`: the source tables that lost changes. Empty means all of them.
    /// For `ErrorKind::IrregularKey` and `ErrorKind::ReusedKey`: the source table whose key it is. For `ErrorKind::Rewritten`: the altered table.
    pub lost_tables: Vec<TableName>,
    /// The warehouse table of a failed statement, for the loader to name in the user's terms.
    pub table: Option<Box<TableName>>,
    /// The failed conversion, without the context that `add_context` adds to `cause`.
    pub conversion: Option<Box<ConversionError>>,
    /// For `ErrorKind::InvalidData`: the source still has the bad row, so screening the log cannot get past it.
    pub is_row_current: bool,
    /// For `ErrorKind::InvalidData`, if the row is known.
    pub row_location: Option<Box<RowLocation>>,
    /// For `ErrorKind::Setup`: the login lacks a privilege.
    pub is_permission_denied: bool,
    /// A row breaks a constraint of the warehouse.
    pub is_constraint_violation: bool,
    /// The driver's or library's error, whose text `cause` includes.
    pub source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

/// Where a bad row is, in terms that the warehouse's readers may see.
#[derive(Debug, Clone)]
pub struct RowLocation {
    pub table: TableName,
    /// `None` if no target shows it.
    pub key: Option<String>,
    pub column: String,
}

impl Error {
    pub fn new(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        let cause = cause.to_string();
        Self {
            kind,
            cause,
            remedy: None,
            lost_tables: Vec::new(),
            table: None,
            conversion: None,
            is_row_current: false,
            row_location: None,
            is_permission_denied: false,
            is_constraint_violation: false,
            source: None,
        }
    }

    pub fn invalid_data(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidData, cause).remedy(INVALID_DATA_REMEDY)
    }

    pub fn failed(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Failed, cause)
    }

    pub fn transient(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Transient, cause)
    }

    pub fn setup(cause: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Setup, cause).remedy(remedy)
    }

    /// Changes to `lost` are gone; an empty list stands for every table.
    pub fn gap(lost: impl IntoIterator<Item = TableName>, cause: impl fmt::Display) -> Self {
        Self { lost_tables: lost.into_iter().collect(), ..Self::new(ErrorKind::Gap, cause) }
            .remedy("run `nightload reload`, or set on_gap = \"reload\" to have that done unattended")
    }

    pub fn remedy(self, remedy: impl fmt::Display) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }

    pub fn with_source(self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }

    /// Says where the error happened.
    pub fn add_context(self, location: impl fmt::Display) -> Self {
        Self { cause: format!("{location}: {}", self.cause), ..self }
    }

    /// The cause for the run log, which the warehouse's readers may query. A database's message about a bad row can quote
    /// a value that only the loader may read, such as the input of `md5(t.ssn)`.
    pub fn get_public_cause(&self) -> String {
        if self.kind != ErrorKind::InvalidData {
            return self.cause.clone();
        }
        let location = match self.row_location.as_deref() {
            Some(RowLocation { table, key: Some(key), column }) => format!("{table}: key {key}: column `{column}`"),
            Some(RowLocation { table, key: None, column }) => format!("{table}: column `{column}`"),
            None => "a source row".to_owned(),
        };
        format!("{location} cannot be loaded; the loader's own log has the details")
    }

    pub fn exit_code(&self) -> u8 {
        match self.kind {
            ErrorKind::Transient | ErrorKind::Failed | ErrorKind::Interrupted | ErrorKind::Rewritten => 1,
            ErrorKind::Setup | ErrorKind::InvalidData | ErrorKind::IrregularKey | ErrorKind::ReusedKey => 2,
            ErrorKind::Gap => 3,
            ErrorKind::Busy | ErrorKind::Fenced => 5,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.remedy.as_ref().map_or(Ok(()), |remedy| write!(f, "\nremedy: {remedy}"))
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

/// A value that its column cannot hold exactly.
#[derive(Debug, Clone, PartialEq)]
pub struct ConversionError(pub String);

impl From<ConversionError> for Error {
    fn from(error: ConversionError) -> Self {
        Self { conversion: Some(Box::new(error.clone())), ..Self::invalid_data(error.0) }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::failed(&error).with_source(error)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::failed(format!("stored state is unreadable: {error}")).with_source(error)
    }
}

impl From<jiff::Error> for Error {
    fn from(error: jiff::Error) -> Self {
        Self::failed(&error).with_source(error)
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    #[test]
    fn context_keeps_the_source_and_names_no_lost_table() {
        let error = Error::from(std::io::Error::from(std::io::ErrorKind::StorageFull)).add_context("orders");
        let source = error.source().and_then(|source| source.downcast_ref::<std::io::Error>());
        assert_eq!(source.map(std::io::Error::kind), Some(std::io::ErrorKind::StorageFull));
        assert!(error.cause.starts_with("orders: ") && error.lost_tables.is_empty());
        assert_eq!(error.exit_code(), 1);
    }
}
