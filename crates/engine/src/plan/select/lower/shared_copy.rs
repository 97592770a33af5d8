//! A plain copy in the package that queries can read in place of a replica.
//!
//! Invariant: after each batch, its live rows are exactly those of its source table.

use nightload_core::model::Column;
use nightload_core::sql::Dialect;

use crate::plan::Input;

pub struct SharedCopy {
    pub config_index: usize,
    pub input: Input,
    /// The columns that have the name and the values that a replica's would have.
    pub columns: Vec<Column>,
}

impl SharedCopy {
    /// Whether it is a copy of `input` that has `read_columns`, and can index those among `indexed_names`.
    pub fn can_serve(
        &self,
        dialect: &dyn Dialect,
        input: &Input,
        read_columns: &[&Column],
        indexed_names: &[&str],
    ) -> bool {
        let has_column = |read: &&Column| {
            let is_indexed = indexed_names.contains(&read.name.as_str());
            let native = if is_indexed { &dialect.map_column(read, true).native } else { &read.native };
            self.columns.iter().any(|own| own.name == read.name && own.native == *native)
        };
        self.input.table.name == input.table.name
            && self.input.capture == input.capture
            && read_columns.iter().all(has_column)
    }
}
