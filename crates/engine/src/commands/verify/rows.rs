//! Compares one table's rows in the source and in the warehouse, in bounded memory.
//!
//! Both sides are streamed and hashed. Rows fall into buckets by key, and only the buckets whose checksums differ are
//! read again, key by key.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};

use nightload_core::Result;
use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::{Connection, Scan};
use nightload_core::model::{Column, Row, Rows, describe_key};
use nightload_core::sql::{Expr, Select};
use nightload_core::threads::resume_if_panicked;

use super::hashing::{hash_fields, hash_values};
use super::pending_keys::PendingKeys;
use super::report::{Comparison, Problem};
use crate::apply::{CopyScreen, list_quarantined_keys};
use crate::config::DeletePolicy;
use crate::pipeline::{KeyHasher, RowHasher, RowReader};
use crate::plan::Input;
use crate::plan::model::Field;
use crate::sqlgen::StatementBuilder;
use crate::state::TableQuarantine;

const BUCKET_COUNT: usize = 1 << 14;

/// A set of rows, whatever their order.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Checksum {
    pub row_count: u64,
    hash_sum: u64,
}

impl Checksum {
    pub fn add_row(&mut self, row_hash: u64) {
        self.row_count += 1;
        self.hash_sum = self.hash_sum.wrapping_add(row_hash);
    }
}

/// One side's rows with one key.
#[derive(Default)]
struct KeyRows {
    checksum: Checksum,
    /// The hash of the cursor's value, if that column is loaded.
    cursor_hash: Option<u64>,
    description: String,
}

pub struct KeyDifference {
    source: KeyRows,
    warehouse: KeyRows,
}

pub struct BucketComparison {
    pub source_row_count: u64,
    /// The buckets that differ, in groups that fit the memory budget. Each has a flag for every bucket.
    pub unequal_groups: Vec<Vec<bool>>,
}

pub struct RowComparer<'a> {
    pub builder: StatementBuilder<'a>,
    input: &'a Input,
    pub reader: RowReader,
    /// Both sides are read in the warehouse's types.
    columns: Vec<Column>,
}

impl<'a> RowComparer<'a> {
    pub fn new(builder: StatementBuilder<'a>, input: &'a Input, skips_bad_rows: bool) -> Self {
        let screen = skips_bad_rows.then(|| CopyScreen::new(builder).into());
        let columns = builder.target.fields.iter().map(Field::get_compared_column).collect();
        Self {
            builder,
            input,
            reader: RowReader::new(input, builder.build_row_converter()).with_screen(screen),
            columns,
        }
    }

    /// The target's rows that are compared.
    pub fn build_warehouse_scan(&self) -> Scan {
        let table = self.builder.target.name.clone();
        Scan { table, columns: self.columns.clone(), from: self.builder.scan_live_rows() }
    }

    /// Streams both sides at once. Each visitor gets a row and the hash of its key.
    fn scan_both_sides<V: FnMut(Row<'_>, u128) -> Result<()> + Send>(
        &self,
        source: &mut dyn Connection,
        warehouse: &mut dyn Connection,
        visitors: [V; 2],
    ) -> Result<()> {
        let target = self.builder.target;
        let [mut visit_source_row, mut visit_warehouse_row] = visitors.map(|mut visit| {
            let mut hasher = KeyHasher::default();
            move |row: Row<'_>| {
                check_cancellation()?;
                // A malformed key in the warehouse matches none of the source's.
                visit(row, hasher.hash_key(row, &self.columns, &target.key).unwrap_or(0))
            }
        });
        let live_rows = self.builder.scan_live_rows();
        let source_table = Select::scan_unaliased(&self.input.table.name);
        std::thread::scope(|scope| {
            let warehouse_scan =
                scope.spawn(|| warehouse.scan_rows(&self.columns, &live_rows, &mut visit_warehouse_row));
            let source_result = self.read_source(source, &source_table, &mut visit_source_row);
            let warehouse_result = resume_if_panicked(warehouse_scan.join());
            source_result.and(warehouse_result.map_err(|error| error.add_context(&target.name)))
        })
    }

    fn read_source(
        &self,
        source: &mut dyn Connection,
        from: &Select,
        mut visit: impl FnMut(Row<'_>) -> Result<()>,
    ) -> Result<()> {
        self.reader.read_rows(source, from, &mut Rows::default(), |rows| {
            visit(Row::new(rows.bytes()))?;
            rows.clear();
            Ok(())
        })
    }

    pub fn compare_buckets(
        &self,
        source: &mut dyn Connection,
        warehouse: &mut dyn Connection,
        max_keys: usize,
    ) -> Result<BucketComparison> {
        let mut checksums = [(); 2].map(|()| vec![Checksum::default(); BUCKET_COUNT]);
        let visitors = checksums.each_mut().map(|checksums| {
            let mut hasher = RowHasher::new(self.builder.target);
            move |row: Row<'_>, key_hash: u128| {
                checksums[get_bucket(key_hash)].add_row(hasher.hash_row(row)?);
                Ok(())
            }
        });
        self.scan_both_sides(source, warehouse, visitors)?;

        let [source_checksums, warehouse_checksums] = checksums;
        let mut unequal_groups = Vec::<Vec<bool>>::new();
        let mut free_keys = 0;
        for (bucket, (source, warehouse)) in source_checksums.iter().zip(&warehouse_checksums).enumerate() {
            if source == warehouse {
                continue;
            }
            let key_count = (source.row_count + warehouse.row_count) as usize;
            if key_count > free_keys {
                unequal_groups.push(vec![false; BUCKET_COUNT]);
                free_keys = max_keys;
            }
            free_keys = free_keys.saturating_sub(key_count);
            if let Some(group) = unequal_groups.last_mut() {
                group[bucket] = true;
            }
        }
        let source_row_count = source_checksums.iter().map(|checksum| checksum.row_count).sum();
        Ok(BucketComparison { source_row_count, unequal_groups })
    }

    /// The keys in `buckets` whose rows differ, by their hash.
    pub fn compare_keys(
        &self,
        source: &mut dyn Connection,
        warehouse: &mut dyn Connection,
        buckets: &[bool],
    ) -> Result<HashMap<u128, KeyDifference>> {
        let natural_key = &self.builder.target.get_natural_key();
        let cursor_index = self.input.columns.iter().position(|column| Some(column) == self.input.cursor.as_ref());
        let mut sides = [(); 2].map(|()| HashMap::<u128, KeyRows>::new());
        let visitors = sides.each_mut().map(|keys| {
            let mut buffer = Vec::new();
            move |row: Row<'_>, key_hash: u128| {
                if !buckets[get_bucket(key_hash)] {
                    return Ok(());
                }
                let rows = keys.entry(key_hash).or_insert_with(|| KeyRows {
                    description: describe_key(row, &self.columns, natural_key),
                    ..KeyRows::default()
                });
                rows.checksum.add_row(hash_fields(self.builder, row, &mut buffer)?);
                if let Some(index) = cursor_index {
                    rows.cursor_hash = Some(hash_values([(row.cell(index), &self.columns[index])], &mut buffer)?);
                }
                Ok(())
            }
        });
        self.scan_both_sides(source, warehouse, visitors)?;

        let [source_keys, mut warehouse_keys] = sides;
        let mut differences = HashMap::new();
        for (key_hash, source) in source_keys {
            let warehouse = warehouse_keys.remove(&key_hash).unwrap_or_default();
            if source.checksum != warehouse.checksum {
                differences.insert(key_hash, KeyDifference { source, warehouse });
            }
        }
        for (key_hash, warehouse) in warehouse_keys {
            differences.insert(key_hash, KeyDifference { source: KeyRows::default(), warehouse });
        }
        Ok(differences)
    }

    /// Removes the keys whose cursor has moved to where the next run reads, and returns their number.
    pub fn remove_keys_ahead_of_cursor(
        &self,
        source: &mut dyn Connection,
        saved_cursor: Option<&str>,
        differences: &mut HashMap<u128, KeyDifference>,
    ) -> Result<u64> {
        let Some(cursor) = &self.input.cursor else { return Ok(0) };
        let dialect = source.get_table_dialect(&self.input.table.name);
        let is_ahead =
            saved_cursor.map(|saved| crate::pipeline::build_cursor_condition(dialect, cursor, saved)).transpose()?;
        let from = Select::scan_unaliased(&self.input.table.name).add_filter(Expr::all(is_ahead));
        let original_count = differences.len();
        let mut hasher = KeyHasher::default();
        self.read_source(source, &from, |row| {
            let key_hash = hasher.hash_key(row, &self.columns, &self.builder.target.key)?;
            let has_moved = |KeyDifference { source, warehouse }: &KeyDifference| {
                source.cursor_hash.is_none() || source.cursor_hash != warehouse.cursor_hash
            };
            if differences.get(&key_hash).is_some_and(has_moved) {
                differences.remove(&key_hash);
            }
            check_cancellation()
        })?;
        Ok((original_count - differences.len()) as u64)
    }

    /// The hashes of the keys that `keep` protects.
    pub fn read_kept_keys(&self, warehouse: &mut dyn Connection) -> Result<HashSet<u128>> {
        let mut key_hashes = HashSet::new();
        if self.builder.target.keep.is_none() {
            return Ok(key_hashes);
        }
        let columns = self.builder.target.list_compared_key_columns();
        let key_indexes: Vec<_> = (0..columns.len()).collect();
        let mut hasher = KeyHasher::default();
        warehouse.scan_rows(&columns, &self.builder.scan_kept_rows(), &mut |row| {
            key_hashes.insert(hasher.hash_key(row, &columns, &key_indexes)?);
            Ok(())
        })?;
        Ok(key_hashes)
    }

    /// The hashes of the keys in `quarantine`.
    pub fn hash_quarantined_keys(&self, quarantine: &TableQuarantine) -> HashSet<u128> {
        let columns = self.builder.target.list_compared_key_columns();
        let key_indexes: Vec<_> = (0..columns.len()).collect();
        let mut hasher = KeyHasher::default();
        let keys = list_quarantined_keys(self.builder, quarantine, |_| true);
        // A malformed key has no row in the warehouse, and the scan of the source skips it.
        keys.iter().flat_map(|key| hasher.hash_key(key, &columns, &key_indexes)).collect()
    }

    pub fn report_differences(
        &self,
        differences: HashMap<u128, KeyDifference>,
        pending_keys: &PendingKeys,
        comparison: &mut Comparison,
    ) {
        let mut keys = Vec::new();
        for (key_hash, KeyDifference { source, warehouse }) in differences {
            if pending_keys.contains(key_hash) {
                comparison.pending += 1;
                continue;
            }
            let description = if source.checksum.row_count > 0 { source.description } else { warehouse.description };
            keys.push((description, source.checksum.row_count, warehouse.checksum.row_count));
        }
        // Shorter keys first puts numbers in their order.
        keys.sort_by(|(left, ..), (right, ..)| (left.len(), left).cmp(&(right.len(), right)));
        for (key, source_count, warehouse_count) in keys {
            let problem = match source_count.cmp(&warehouse_count) {
                Ordering::Less if source_count == 0 && self.builder.target.deletes == DeletePolicy::Ignore => continue,
                Ordering::Less => Problem::Extra,
                Ordering::Greater => Problem::Missing,
                Ordering::Equal => Problem::Different,
            };
            comparison.add_problem(problem, source_count.abs_diff(warehouse_count).max(1), || key);
        }
    }
}

fn get_bucket(key_hash: u128) -> usize {
    key_hash as usize % BUCKET_COUNT
}
