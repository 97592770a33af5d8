//! Relates the partitions that the log names to the ones that the catalog has now.
//!
//! The log names a partition but not its parent. Both lookups here are rare, and arise while the main connection is
//! busy with the log, so they open a connection of their own.
//!
//! Invariant: a change to a former partition of a captured table is a gap, and is never skipped.

use hashbrown::HashSet;
use nightload_core::connector::{CapturedTable, ConnectionString};
use nightload_core::model::TableName;
use nightload_core::sql::join_list;
use nightload_core::{Error, Result};

use super::pgoutput::Relation;
use crate::postgres::client::{Postgres, quote_text};

pub struct PartitionCatalog {
    connection_string: ConnectionString,
    publication: String,
    connection: Option<Postgres>,
    /// Relations that are known to be no partition of a captured table.
    unrelated: HashSet<u32>,
}

impl PartitionCatalog {
    pub fn new(connection_string: &ConnectionString, publication: &str) -> Self {
        Self {
            connection_string: connection_string.clone(),
            publication: publication.to_owned(),
            connection: None,
            unrelated: HashSet::new(),
        }
    }

    fn connect_once(&mut self) -> Result<&mut Postgres> {
        let connection = self.connection.take().map_or_else(|| Postgres::connect(&self.connection_string), Ok)?;
        Ok(self.connection.insert(connection))
    }

    /// Whether each of `partitions` joined its table in the transaction `xid` or a later one.
    pub fn are_added_since(&mut self, partitions: &[u32], xid: u32) -> Result<bool> {
        let row = self.connect_once()?.query_row(&format!(
            "SELECT bool_and(EXISTS (
                 SELECT FROM pg_partition_ancestors(leaf) JOIN pg_inherits i ON i.inhrelid = relid
                 WHERE age(i.xmin) BETWEEN 0 AND age('{xid}'::xid)))
             FROM unnest(ARRAY[{}]::oid[]) AS leaf",
            join_list(partitions, u32::to_string)
        ))?;
        Ok(row.is_true(0))
    }

    /// Fails with a gap if `relation`, which holds no rows of `captured_tables` now, did when its change was logged.
    pub fn require_unrelated(
        &mut self,
        oid: u32,
        relation: &Relation,
        captured_tables: &[CapturedTable],
    ) -> Result<()> {
        if self.unrelated.contains(&oid) {
            return Ok(());
        }
        let mut parents_with_gap = self.find_former_parents(oid, relation)?;
        parents_with_gap
            .retain(|parent| captured_tables.iter().any(|captured_table| captured_table.table.name == *parent));
        if parents_with_gap.is_empty() {
            self.unrelated.insert(oid);
            return Ok(());
        }
        let cause = format!(
            "{}: the partition {} was written and then detached or dropped, and the log does not say when",
            join_list(&parents_with_gap, TableName::to_string),
            relation.name
        );
        Err(Error::gap(parents_with_gap, cause))
    }

    /// The published partitioned tables that `relation` can have been a partition of.
    ///
    /// Otherwise it is a table that has left the publication. Such a table is told apart by its columns, and by being
    /// older than the parent's publication entry without having a name that starts with the parent's.
    fn find_former_parents(&mut self, oid: u32, relation: &Relation) -> Result<Vec<TableName>> {
        let publication = quote_text(&self.publication);
        let columns = join_list(&relation.columns, |column| quote_text(&column.name));
        let schema = quote_text(relation.name.schema.as_deref().unwrap_or_default());
        let name = quote_text(&relation.name.name);
        let rows = self.connect_once()?.query(&format!(
            "WITH published AS (
                 SELECT c.oid, c.relkind, n.nspname, c.relname, r.oid AS entry
                 FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
                 JOIN pg_class c ON c.oid = r.prrelid JOIN pg_namespace n ON n.oid = c.relnamespace
                 WHERE p.pubname = {publication}
             )
             SELECT nspname, relname, nspname = {schema} AND starts_with({name}, relname)
             FROM published CROSS JOIN LATERAL (
                 SELECT count(*) FILTER (WHERE is_logged) AS logged_count,
                        count(*) FILTER (WHERE attisdropped) AS dropped_count,
                        max(attnum) FILTER (WHERE is_logged) AS last_logged,
                        min(attnum) FILTER (WHERE NOT is_logged AND NOT attisdropped AND attgenerated = '') AS first_missing
                 FROM pg_attribute, LATERAL (SELECT attname::text = ANY (ARRAY[{columns}]::text[])) AS x (is_logged)
                 WHERE attrelid = published.oid AND attnum > 0) AS shape
             WHERE relkind = 'p' AND logged_count > 0
               AND (starts_with({name}, relname) AND logged_count * 2 >= {count}
                       AND ({oid}::oid > entry OR NOT EXISTS (SELECT FROM pg_class WHERE oid = {oid}::oid))
                    OR {oid}::oid > entry AND logged_count + dropped_count >= {count}
                       AND coalesce(first_missing > last_logged, true))
               AND NOT EXISTS (SELECT FROM published WHERE oid = {oid}::oid OR nspname = {schema} AND relname = {name})
               AND NOT EXISTS (SELECT FROM pg_partition_ancestors({oid}::oid) WHERE relid::oid IN (SELECT oid FROM published))",
            count = relation.columns.len()
        ))?;
        let has_name_match = rows.iter().any(|row| row.is_true(2));
        let parents = rows.iter().filter(|row| row.is_true(2) || !has_name_match);
        Ok(parents.map(|row| TableName::new(row.get_text(0), row.get_text(1))).collect())
    }
}
