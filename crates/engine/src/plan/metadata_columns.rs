//! The columns that nightload maintains in a target besides the source's values.
//!
//! Invariant: a role's name is its key under `columns` in the package file and in stored metadata, so it never changes.

use std::fmt;

use nightload_core::Result;
use nightload_core::model::{Column, DateTimeValue, Type, Value};
use nightload_core::sql::Dialect;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MetadataRole {
    SurrogateKey,
    ValidFrom,
    ValidTo,
    IsCurrent,
    IsDeleted,
    DeletedAt,
    IsInferred,
    ChangedAt,
    RunId,
    BatchId,
    /// The key of a table that has none. It is one of the target's fields.
    RowHash,
    /// A dimension's surrogate key. It belongs to one of the target's lookups.
    Lookup,
}

impl MetadataRole {
    /// The roles that can be added to a table that has rows.
    pub const ADDABLE: [Self; 7] = [
        Self::SurrogateKey,
        Self::IsDeleted,
        Self::DeletedAt,
        Self::IsInferred,
        Self::ChangedAt,
        Self::RunId,
        Self::BatchId,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::SurrogateKey => "surrogate_key",
            Self::ValidFrom => "valid_from",
            Self::ValidTo => "valid_to",
            Self::IsCurrent => "is_current",
            Self::IsDeleted => "is_deleted",
            Self::DeletedAt => "deleted_at",
            Self::IsInferred => "is_inferred",
            Self::ChangedAt => "changed_at",
            Self::RunId => "run_id",
            Self::BatchId => "batch_id",
            Self::RowHash => "row_hash",
            Self::Lookup => "lookup",
        }
    }

    pub fn get_type(self) -> Type {
        match self {
            Self::SurrogateKey | Self::RunId | Self::BatchId | Self::Lookup => Type::Int64,
            Self::IsCurrent | Self::IsDeleted | Self::IsInferred => Type::Bool,
            Self::ValidFrom | Self::ValidTo | Self::DeletedAt | Self::ChangedAt => Type::INSTANT,
            Self::RowHash => Type::Uuid,
        }
    }

    /// The column as nightload creates it. Its default gives a bulk-loaded row the state of a live first version.
    pub fn build_column(self, dialect: &dyn Dialect, name: &str, open_until: Option<DateTimeValue>) -> Result<Column> {
        let default = match self {
            Self::IsCurrent => Some(Value::Bool(true)),
            Self::IsDeleted | Self::IsInferred => Some(Value::Bool(false)),
            Self::ValidFrom => Some(Value::Instant(DateTimeValue::MIN_VALID_FROM)),
            Self::ValidTo => open_until.map(|time| Value::Instant(time.floor(6))),
            _ => None,
        };
        let mut column = dialect.map_column(&Column::new(name, self.get_type()), true);
        column.identity = self == Self::SurrogateKey;
        column.nullable = !column.identity && (default.is_none() || self == Self::ValidTo);
        column.default = default.map(|value| dialect.render_literal(value, &column)).transpose()?;
        Ok(column)
    }
}

impl fmt::Display for MetadataRole {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

/// The metadata columns that a table has.
#[derive(Debug, Clone, Default)]
pub struct MetadataColumns {
    pub surrogate_key: Option<Column>,
    pub valid_from: Option<Column>,
    pub valid_to: Option<Column>,
    pub is_current: Option<Column>,
    pub is_deleted: Option<Column>,
    pub deleted_at: Option<Column>,
    pub is_inferred: Option<Column>,
    pub changed_at: Option<Column>,
    pub run_id: Option<Column>,
    pub batch_id: Option<Column>,
}

/// The columns that are present with their roles, borrowed by `as_ref` or `as_mut`.
macro_rules! list_columns {
    ($columns:expr, $borrow:ident) => {
        [
            (MetadataRole::SurrogateKey, $columns.surrogate_key.$borrow()),
            (MetadataRole::ValidFrom, $columns.valid_from.$borrow()),
            (MetadataRole::ValidTo, $columns.valid_to.$borrow()),
            (MetadataRole::IsCurrent, $columns.is_current.$borrow()),
            (MetadataRole::IsDeleted, $columns.is_deleted.$borrow()),
            (MetadataRole::DeletedAt, $columns.deleted_at.$borrow()),
            (MetadataRole::IsInferred, $columns.is_inferred.$borrow()),
            (MetadataRole::ChangedAt, $columns.changed_at.$borrow()),
            (MetadataRole::RunId, $columns.run_id.$borrow()),
            (MetadataRole::BatchId, $columns.batch_id.$borrow()),
        ]
        .into_iter()
        .filter_map(|(role, column)| Some((role, column?)))
    };
}

impl MetadataColumns {
    pub fn iter(&self) -> impl Iterator<Item = (MetadataRole, &Column)> {
        list_columns!(self, as_ref)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (MetadataRole, &mut Column)> {
        list_columns!(self, as_mut)
    }
}
