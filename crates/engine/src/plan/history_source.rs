//! The source tables from which a target's first load reads past versions.

use nightload_core::model::{Column, Table, Type};

use super::ScanId;

#[derive(Debug, Clone)]
pub struct HistorySource {
    /// At least one, and at most one for each table alias.
    pub archives: Vec<Archive>,
}

/// The past versions of the target's source table, or of a table that it joins.
#[derive(Debug, Clone)]
pub struct Archive {
    pub scan: ScanId,
    pub table: Table,
    /// The fields of the current table that the target needs. `table` has the column of each.
    pub field_indexes: Vec<usize>,
    pub valid_from: Column,
    pub valid_to: Column,
    /// The database writes it, so its times are UTC and a version ends exactly where the next one starts.
    pub is_system_versioned: bool,
}

impl HistorySource {
    pub fn find_archive(&self, scan: ScanId) -> Option<&Archive> {
        self.archives.iter().find(|archive| archive.scan == scan)
    }
}

impl Archive {
    /// Whether the times of its rows can be read without knowing the source's time zone.
    pub fn has_time_zone(&self) -> bool {
        [&self.valid_from, &self.valid_to].into_iter().all(|column| self.is_absolute(column))
    }

    /// Whether the period's `column` holds instants or UTC, and not local times.
    pub fn is_absolute(&self, column: &Column) -> bool {
        self.is_system_versioned || matches!(column.ty, Type::Instant(_))
    }

    /// The type in which a value of the period's `column` is staged and compared.
    pub fn get_period_type(column: &Column) -> Type {
        if matches!(column.ty, Type::Instant(_)) { Type::INSTANT } else { Type::Timestamp(6) }
    }
}
