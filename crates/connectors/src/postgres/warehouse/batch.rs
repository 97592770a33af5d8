//! Sends statements as one multi-statement query.
//!
//! Invariant: `Batch::copy_inputs` has one entry for each COPY in the SQL, in the same order.

use std::slice::from_ref;

use nightload_core::model::TableName;
use nightload_core::sql::{Dialect, JoinHint, Statement};
use nightload_core::{Error, Result};

use super::bulk_load::{CopyInput, find_nul_error, render_bulk_load};
use super::parallel_query::{render_parallel_insert, supports_parallel_insert};
use super::schema_change::with_lock_timeout;
use super::{PostgresWarehouse, privileges};
use crate::common::row_counts::{RowCountCollector, STATEMENT_MARKER};
use crate::common::temporary_tables::Preparation;
use crate::postgres::client::libpq::Reply;
use crate::postgres::dialect::{PostgresDialect, quote_text};

/// A tenth of the server's default sample, which would take a tenth of a first load's time.
const PROVISIONAL_STATISTICS_TARGET: u32 = 10;
/// A sample of 900 rows shows whether the keys of a temporary table repeat.
const TEMPORARY_STATISTICS_TARGET: u32 = 3;

struct Batch<'a> {
    sql: String,
    copy_inputs: Vec<CopyInput<'a>>,
}

impl PostgresWarehouse {
    /// Takes one round trip, and one more for each COPY. Returns the row count of each statement.
    pub(super) fn execute_batch(&mut self, statements: &[Statement]) -> Result<Vec<u64>> {
        let mut batch = Batch { sql: self.pending_begin.unwrap_or_default().to_owned(), copy_inputs: Vec::new() };
        for statement in statements {
            self.append_statement(statement, &mut batch).map_err(|error| statement.add_table_context(error))?;
        }
        self.pending_begin = None;
        let client = &mut self.postgres.client;
        client.send_query(&batch.sql)?;

        let mut copy_inputs = batch.copy_inputs.into_iter();
        let mut collector = RowCountCollector::new(statements.iter().collect());
        loop {
            let statement = collector.get_current_statement();
            let add_context = |error| collector.add_table_context(statement.and_then(find_nul_error).unwrap_or(error));
            match client.read_reply().map_err(add_context)? {
                None => return collector.into_row_counts(),
                Some(Reply::Done { rows, touched }) => match rows.first() {
                    Some(row) if row.get_text(0) == STATEMENT_MARKER => collector.record_marker(),
                    Some(row) if collector.expects_count_row() => collector.record_row_count(row.parse(0)?),
                    _ => collector.record_row_count(touched),
                },
                Some(Reply::Copying) => match (copy_inputs.next(), statement) {
                    (Some(input), Some(Statement::BulkLoad { .. })) => input.send_data(client)?,
                    _ => return Err(Error::failed("a step cannot COPY to or from the client")),
                },
            }
        }
    }

    fn append_statement<'a>(&mut self, statement: &'a Statement, batch: &mut Batch<'a>) -> Result<()> {
        if let Some(hint) = statement.get_join_hint().filter(|hint| *hint != self.join_hint) {
            batch.sql += &render_planner_settings(hint);
            self.join_hint = hint;
        }
        let render_statement = || PostgresDialect.render_statement(statement);
        let sql = match statement {
            Statement::BulkLoad { table, columns, key, rows, .. } => {
                let (sql, copy_input) = render_bulk_load(table, columns, key, rows)?;
                batch.copy_inputs.extend(copy_input);
                sql
            }
            Statement::CreateTemporaryTable { table, .. } => {
                // The definition starts by dropping the table.
                let definition = render_statement()?;
                match self.temporary_tables.acquire_table(table, &definition) {
                    Preparation::Create | Preparation::Recreate => definition,
                    Preparation::Truncate => format!("TRUNCATE {}", PostgresDialect.render_table_name(table)),
                    Preparation::Reuse => String::new(),
                }
            }
            Statement::Insert { table, columns, query, joins: JoinHint::ParallelScan }
                if supports_parallel_insert(columns) =>
            {
                render_parallel_insert(table, columns, query)?
            }
            Statement::CreateTable { table, kind, .. } if kind.is_private() => {
                format!("{}; {}", render_statement()?, privileges::render_revoke(from_ref(table)))
            }
            Statement::RenameTable { table, kind, new_kind, .. } if kind.is_private() && !new_kind.is_private() => {
                format!("{}; {}", privileges::render_default_grants(table), render_statement()?)
            }
            Statement::AddColumn { .. } | Statement::DropIndex { .. } | Statement::DropTable { .. } => {
                with_lock_timeout(&render_statement()?)
            }
            Statement::Analyze(table) if table.schema.is_some() => {
                with_statistics_target(&render_provisional_analyze(table), PROVISIONAL_STATISTICS_TARGET)
            }
            Statement::Analyze(_) => with_statistics_target(&render_statement()?, TEMPORARY_STATISTICS_TARGET),
            _ => render_statement()?,
        };
        batch.sql += &format!("{sql}\n;SELECT '{STATEMENT_MARKER}';");
        Ok(())
    }
}

/// An ANALYZE that lists its columns leaves the table's count of changes, so autovacuum follows with a full sample.
fn render_provisional_analyze(table: &TableName) -> String {
    let body = format!(
        "BEGIN EXECUTE (
             SELECT format('ANALYZE %s (%s)', attrelid::regclass, string_agg(quote_ident(attname), ', '))
             FROM pg_attribute WHERE attrelid = {}::regclass AND attnum > 0 AND NOT attisdropped GROUP BY attrelid);
         END",
        quote_text(&PostgresDialect.render_table_name(table))
    );
    format!("DO {}", quote_text(&body))
}

fn with_statistics_target(sql: &str, target: u32) -> String {
    format!("SET LOCAL default_statistics_target = {target}; {sql}; SET LOCAL default_statistics_target TO DEFAULT")
}

/// With `JoinHint::Seek`, groups are sorted and not hashed, so that later index lookups run in key order.
pub(super) fn render_planner_settings(hint: Option<JoinHint>) -> String {
    let allows_seek = !matches!(hint, Some(JoinHint::Scan | JoinHint::ParallelScan));
    let allows_scan = hint.is_none() || !allows_seek;
    let allows_hash_aggregate = hint != Some(JoinHint::Seek);
    let allows_sort = hint != Some(JoinHint::SeekAndAggregate);
    // Joins keep their written order, or an underestimated anti join would run over a whole table first.
    let collapse_limit = if allows_scan { "DEFAULT" } else { "1" };
    format!(
        "SET LOCAL enable_nestloop = {allows_seek}; SET LOCAL enable_hashjoin = {allows_scan}; \
         SET LOCAL enable_mergejoin = {allows_scan}; SET LOCAL enable_material = {allows_scan}; \
         SET LOCAL enable_hashagg = {allows_hash_aggregate}; SET LOCAL enable_sort = {allows_sort}; \
         SET LOCAL join_collapse_limit = {collapse_limit};"
    )
}
