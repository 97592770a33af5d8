//! Tables and columns, as a catalog describes them or as a warehouse should create them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::static_text::{StaticText, deserialize_static_text};
use super::{Cascade, ColumnMask, Equality, Normalization, TableName, Type, WireFormat, name};
use crate::Result;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub ty: Type,
    /// The database that `native`, `collation` and `default` are written for; empty for a column of our own.
    #[serde(deserialize_with = "deserialize_static_text")]
    pub engine: StaticText,
    /// The type in that database's SQL.
    pub native: String,
    pub collation: Option<String>,
    /// A collation that orders the column, and that `collation` does not name. `None` if it sorts by code point.
    pub sort_collation: Option<String>,
    /// Each cell says which type it has, and `ty` is only what was declared.
    pub is_dynamically_typed: bool,
    pub nullable: bool,
    /// How `=` compares the column's text.
    pub text_comparison: TextComparison,
    /// What `=` ignores beyond `fold`.
    pub equality: Equality,
    /// Set if the source has no such column, and the loader computes it from another.
    #[serde(skip)]
    pub normalization: Option<Arc<Normalization>>,
    /// Set if the loader replaces the source's values. The other fields then describe the masked values.
    #[serde(with = "super::mask::shared_mask")]
    pub mask: Option<Arc<ColumnMask>>,
    /// The labels of an enum, in its order.
    pub enum_labels: Vec<String>,
    /// One id for each of `enum_labels`. A label that is renamed keeps its id.
    pub enum_label_ids: Vec<u32>,
    pub wire_format: WireFormat,
    /// The database numbers the rows in this column.
    pub identity: bool,
    /// The database derives the value, so it cannot be written.
    pub computed: bool,
    pub default: Option<String>,
    /// What rows that are older than the column hold in it.
    pub initial_value: InitialValue,
    /// Tells a column from an earlier one of the same name.
    pub id: i64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum InitialValue {
    #[default]
    Unknown,
    Null,
    Cell(Vec<u8>),
}

/// Which differences between two texts a comparison ignores.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TextComparison {
    pub case: CaseSensitivity,
    pub trailing_spaces: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CaseSensitivity {
    #[default]
    Exact,
    IgnoreAscii,
    Ignore,
}

impl TextComparison {
    pub fn is_exact(self) -> bool {
        self == Self::default()
    }

    /// What this ignores and `other` does not.
    pub fn subtract(self, other: Self) -> Self {
        Self {
            case: if self.case > other.case { self.case } else { CaseSensitivity::Exact },
            trailing_spaces: self.trailing_spaces && !other.trailing_spaces,
        }
    }
}

impl Column {
    pub fn new(name: impl Into<String>, ty: Type) -> Self {
        Self {
            name: name.into(),
            ty,
            engine: "",
            native: String::new(),
            collation: None,
            sort_collation: None,
            is_dynamically_typed: false,
            nullable: true,
            text_comparison: TextComparison::default(),
            equality: Equality::Plain,
            normalization: None,
            mask: None,
            enum_labels: Vec::new(),
            enum_label_ids: Vec::new(),
            wire_format: WireFormat::Standard,
            identity: false,
            computed: false,
            default: None,
            initial_value: InitialValue::Unknown,
            id: 0,
        }
    }

    /// Whether it can serve as a cursor or an `at`. SQLite keeps times in columns of any type.
    pub fn is_time(&self) -> bool {
        self.ty.is_date_or_timestamp() || self.is_dynamically_typed && matches!(self.ty, Type::Text(_) | Type::Other)
    }

    /// The column that this one is normalized from, or else this one.
    pub fn get_original(&self) -> &Self {
        self.normalization.as_ref().map_or(self, |normalization| &normalization.source)
    }

    /// Whether it can serve as a cursor that counts, as a serial id does.
    pub fn is_whole_number(&self) -> bool {
        self.ty.is_integer() || matches!(self.ty, Type::Decimal(Some((_, 0))))
    }

    /// Whether an insert must give it a value.
    pub fn needs_value(&self) -> bool {
        !self.nullable && !self.identity && !self.computed && self.default.is_none()
    }

    /// A column for the same values, with no constraint or default.
    pub fn copy_without_constraints(&self, name: impl Into<String>) -> Self {
        Self { name: name.into(), nullable: true, identity: false, computed: false, default: None, ..self.clone() }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub name: TableName,
    pub is_view: bool,
    /// A partition, whose rows its parent has too.
    pub is_partition: bool,
    /// It has a trigger or a rule that is not nightload's.
    #[serde(skip)]
    pub has_triggers: bool,
    pub columns: Vec<Column>,
    /// Indexes that cover every row and name only plain columns, the primary key among them.
    pub indexes: Vec<Index>,
    pub foreign_keys: Vec<ForeignKey>,
    /// Those of `foreign_keys` whose changes to this table's rows are missing from the log.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unlogged_cascades: Vec<Cascade>,
    pub estimated_rows: u64,
    /// Set if the database keeps the table's past versions, in a table that the login can see.
    pub system_versioning: Option<SystemVersioning>,
}

/// The history table of a system-versioned table, and the period columns that both have. Their values are UTC.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SystemVersioning {
    pub history_table: TableName,
    pub valid_from: String,
    pub valid_to: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Index {
    pub columns: Vec<String>,
    pub primary: bool,
    /// Unique after every row that is written, which a deferrable constraint is not.
    pub unique: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ForeignKey {
    pub columns: Vec<String>,
    pub parent: TableName,
    pub parent_columns: Vec<String>,
}

impl Table {
    pub fn new(name: TableName) -> Self {
        Self {
            name,
            is_view: false,
            is_partition: false,
            has_triggers: false,
            columns: Vec::new(),
            indexes: Vec::new(),
            foreign_keys: Vec::new(),
            unlogged_cascades: Vec::new(),
            estimated_rows: 0,
            system_versioning: None,
        }
    }

    pub fn primary_key(&self) -> Option<&[String]> {
        self.indexes.iter().find(|index| index.primary).map(|index| index.columns.as_slice())
    }

    /// Whether the database keeps `columns` unique.
    pub fn enforces_unique(&self, columns: &[&str]) -> bool {
        self.indexes.iter().any(|index| index.unique && index.columns.iter().all(|c| columns.contains(&c.as_str())))
    }

    /// The column that a user's spelling means, if any.
    pub fn find_column(&self, requested: &str) -> Result<Option<&Column>> {
        Ok(name::find_name(requested, self.column_names())?.map(|index| &self.columns[index]))
    }

    /// The index of the column that a user's spelling means.
    pub fn require_column_index(&self, requested: &str) -> Result<usize> {
        name::require_name("column", requested, self.column_names()).map_err(|error| error.add_context(&self.name))
    }

    fn column_names(&self) -> impl Iterator<Item = &str> + Clone {
        self.columns.iter().map(|column| column.name.as_str())
    }
}
