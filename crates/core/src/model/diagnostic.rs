//! One diagnostic of `check`.

use std::fmt::Display;

use serde::Serialize;

use super::TableName;
use crate::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Ok,
    Warning,
    /// Fails `check`, though loading can go on or will see to it.
    Risk,
    /// Loading cannot start.
    Blocker,
}

#[derive(Debug, Clone, Serialize)]
pub struct Diagnostic {
    pub severity: Severity,
    pub text: String,
    pub remedy: Option<String>,
    /// The source table that this rules out, if it is about one table and not the server.
    #[serde(skip)]
    pub table: Option<TableName>,
}

impl Diagnostic {
    pub fn ok(text: impl Display) -> Self {
        Self { severity: Severity::Ok, text: text.to_string(), remedy: None, table: None }
    }

    pub fn new(severity: Severity, text: impl Display, remedy: impl Display) -> Self {
        Self { severity, text: text.to_string(), remedy: Some(remedy.to_string()), table: None }
    }

    pub fn warning(text: impl Display) -> Self {
        Self { severity: Severity::Warning, ..Self::ok(text) }
    }

    pub fn for_table(self, table: &TableName) -> Self {
        Self { table: Some(table.clone()), ..self }
    }

    /// Fails with the first blocker.
    pub fn require_no_blockers(diagnostics: Vec<Self>) -> Result<()> {
        let mut blockers = diagnostics.into_iter().filter(|diagnostic| diagnostic.severity == Severity::Blocker);
        let Some(first) = blockers.next() else { return Ok(()) };
        let others = match blockers.count() {
            0 => String::new(),
            count => format!("\n`nightload check` lists {count} more"),
        };
        Err(Error::setup(first.text, first.remedy.unwrap_or_default() + &others))
    }
}

impl From<Error> for Diagnostic {
    fn from(error: Error) -> Self {
        Self { severity: Severity::Blocker, text: error.cause, remedy: error.remedy, table: None }
    }
}
