//! Objects that users attach to a warehouse table, such as an index or a grant.
//!
//! Invariant: when its table is replaced, an attachment is created again, unless one of its columns is gone.

use nightload_core::model::Table;
use nightload_core::{Error, ErrorKind, Result};

pub struct Attachment {
    /// What messages call it, such as `index by_city`.
    pub label: String,
    pub create_sql: String,
    /// If the new table lacks one of these, the attachment is dropped with that column.
    pub columns: Vec<String>,
}

impl Attachment {
    /// Reads the label, the SQL, and the columns as a JSON array or NULL.
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub fn from_record(row: &nightload_core::connector::Record) -> Result<Self> {
        let columns = row.get_optional(2).map(serde_json::from_str).transpose()?.unwrap_or_default();
        Ok(Self { label: row.get_text(0).to_owned(), create_sql: row.get_text(1).to_owned(), columns })
    }

    /// Creates `attachments` again on `table`, which describes the new table.
    pub fn restore_all(attachments: &[Self], table: &Table, mut execute: impl FnMut(&str) -> Result<()>) -> Result<()> {
        for attachment in attachments {
            let label = format!("{} on {}", attachment.label, table.name);
            match attachment.columns.iter().find(|name| table.columns.iter().all(|column| column.name != **name)) {
                Some(name) => log::warn!("{label} is dropped, because the table no longer has the column `{name}`"),
                None => execute(&attachment.create_sql).map_err(|error| explain_unrestorable(&label, error))?,
            }
        }
        Ok(())
    }
}

/// `error` is the warehouse's refusal to create the object called `label` again.
pub fn explain_unrestorable(label: &str, error: Error) -> Error {
    match error.kind {
        ErrorKind::Transient | ErrorKind::Interrupted => error,
        _ => Error::setup(
            format!("{label} cannot be preserved through the schema change: {}", error.cause),
            "drop it, run again, and then create it for the new columns",
        ),
    }
}

/// Fails if there is any of `labels`, which name objects that a replacement of their table would lose.
#[cfg(any(feature = "sqlite", feature = "sqlserver"))]
pub fn require_no_dependents(labels: impl Iterator<Item = String>) -> Result<()> {
    let labels: Vec<_> = labels.collect();
    if labels.is_empty() {
        return Ok(());
    }
    Err(Error::setup(
        format!("the table cannot be replaced, because that would lose {}", labels.join(", ")),
        "drop what is named, run again, and then create it again; `reload` without --replace keeps the table",
    ))
}
