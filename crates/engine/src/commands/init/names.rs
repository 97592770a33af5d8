//! Names for the tables and columns that `init` proposes: each is valid in the warehouse, and none is given twice.

use std::collections::HashSet;

use nightload_core::model::name;
use nightload_core::sql::Dialect;

pub const RESERVED_PREFIX: &str = "nightload_";

/// One namespace: the tables of a schema, or the columns of a table.
pub struct NameAllocator {
    dialect: &'static dyn Dialect,
    ignores_case: bool,
    allocated: HashSet<String>,
}

impl NameAllocator {
    pub fn for_tables(dialect: &'static dyn Dialect) -> Self {
        Self { dialect, ignores_case: true, allocated: HashSet::new() }
    }

    pub fn for_columns(dialect: &'static dyn Dialect) -> Self {
        Self { dialect, ignores_case: dialect.ignores_case_in_names(), allocated: HashSet::new() }
    }

    /// Marks `name` as allocated, and returns whether it was free.
    pub fn reserve(&mut self, name: &str) -> bool {
        self.allocated.insert(if self.ignores_case { name.to_lowercase() } else { name.to_owned() })
    }

    /// Returns `preferred` if it is valid and free, else as much of it as fits before a distinguishing suffix.
    pub fn allocate(&mut self, preferred: &str) -> String {
        let stem = match preferred.to_lowercase().starts_with(RESERVED_PREFIX) {
            true => format!("source_{preferred}"),
            false => preferred.to_owned(),
        };
        // A hash, unlike a number, keeps a shortened name the same when the source gains a similar one.
        let is_too_long = self.dialect.validate_identifier(&stem).is_err();
        let hash_suffix = if is_too_long { format!("_{}", name::build_short_hash(preferred)) } else { String::new() };
        let mut candidate = self.shorten(&stem, &hash_suffix);
        let mut number = 1;
        while !self.reserve(&candidate) {
            number += 1;
            candidate = self.shorten(&stem, &format!("{hash_suffix}_{number}"));
        }
        candidate
    }

    fn shorten(&self, stem: &str, suffix: &str) -> String {
        let mut stem = stem.to_owned();
        while self.dialect.validate_identifier(&format!("{stem}{suffix}")).is_err() && stem.pop().is_some() {}
        stem + suffix
    }
}

/// Returns `customer_sk` for the key `customer_id`, and for the key `id` of the table `customer`.
pub fn build_surrogate_key_name(key: &[String], table_name: &str) -> String {
    let prefix = match key {
        [column] => ["_id", "_ID", "ID", "Id"].iter().find_map(|suffix| column.strip_suffix(suffix)).unwrap_or(column),
        _ => table_name,
    };
    let is_generic = prefix.is_empty() || prefix.eq_ignore_ascii_case("id");
    format!("{}_sk", if is_generic { table_name } else { prefix })
}
