//! Creates, alters and drops the publication and its slot.
//!
//! Invariant: the slot is never older than the publication, and no published table has a replica identity that makes
//! the application's writes fail.

use std::time::Duration;

use hashbrown::HashMap;
use nightload_core::cancellation::sleep_unless_cancelled;
use nightload_core::connector::{CapturedTable, Record};
use nightload_core::model::{Table, TableName};
use nightload_core::sql::{Dialect, join_list};
use nightload_core::{Error, ErrorKind, Result};

use super::identity::Repair;
use super::locks::LOCK_TIMEOUT;
use super::slot::build_slot_filter;
use super::{failover, identity, locks, slot};
use crate::postgres::client::{Postgres, PostgresDialect, build_leaf_relation, quote_text};

/// Returns, by OID, the index of the captured table of each table and partition that stores rows.
pub fn map_leaves(postgres: &mut Postgres, captured_tables: &[CapturedTable]) -> Result<HashMap<u32, usize>> {
    let rows = postgres.query(&format!(
        "SELECT leaf.oid, ordinal - 1 FROM {}",
        build_leaf_relation(captured_tables.iter().map(|captured_table| &captured_table.table))
    ))?;
    rows.iter().map(|row| Ok((row.parse(0)?, row.parse(1)?))).collect()
}

/// The publication `p` sends every change to the table `r`.
pub const PUBLISHES_ALL_CHANGES: &str =
    "p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate AND NOT p.pubviaroot
    AND to_jsonb(r) ->> 'prqual' IS NULL AND to_jsonb(r) ->> 'prattrs' IS NULL";

/// A standby creates a slot only once the primary has logged its open transactions, which an idle one does not.
const STANDBY_SLOT_HINT: &str = "If this waits, run `SELECT pg_log_standby_snapshot()` on the primary.";

/// The statements that `setup` still has to run.
#[derive(Default)]
pub struct SetupScript {
    /// A slot cannot read log from before its publication, so an older one goes first.
    drop_slot: Option<String>,
    /// `ALTER TABLE` statements for replica identities that make the application's writes fail.
    alter_identities: Vec<String>,
    /// Tables that leave the publication for the same reason.
    unpublishable: Vec<TableName>,
    publish: Vec<String>,
    /// The tables that `publish` adds or removes.
    locked_tables: Vec<TableName>,
    is_standby: bool,
    is_new: bool,
    was_recreated: bool,
    create_slot: Option<String>,
}

pub fn plan_setup(postgres: &mut Postgres, name: &str, captured_tables: &[CapturedTable]) -> Result<SetupScript> {
    let rows = postgres.query(&format!(
        "SELECT n.nspname, c.relname, {PUBLISHES_ALL_CHANGES}, p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate AND NOT p.pubviaroot,
                to_jsonb(p) ->> 'pubgencols' = 's'
         FROM pg_publication p LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid
         LEFT JOIN pg_class c ON c.oid = r.prrelid LEFT JOIN pg_namespace n ON n.oid = c.relnamespace WHERE p.pubname = {}",
        quote_text(name)
    ))?;
    let mut script = SetupScript { is_new: rows.is_empty(), ..SetupScript::default() };
    if captured_tables.is_empty() {
        return Ok(script);
    }
    script.is_standby = is_standby(postgres)?;
    script.was_recreated = is_newer_than_slot(postgres, name)?;
    let needs_slot = script.is_new || script.was_recreated || slot::find_slot(postgres, name)?.is_none();

    let mut needs_options = rows.iter().any(|row| !row.is_true(3));
    for conflict in identity::find_conflicts(postgres, name, captured_tables)? {
        match conflict.repair {
            Repair::PublishStoredColumns => needs_options = true,
            Repair::AlterIdentity(statement) if conflict.is_published => script.alter_identities.push(statement),
            Repair::AlterIdentity(_) => {}
            Repair::Unpublish => script.unpublishable.push(conflict.table),
        }
    }
    // Altering the options is a gap, so those of an upgraded server are otherwise renewed only along with the slot.
    let can_publish_generated = postgres.client.get_server_version() >= identity::MIN_SERVER_VERSION;
    needs_options |= needs_slot && can_publish_generated && rows.iter().any(|row| !row.is_true(4));

    // On 18, updates fail if a full replica identity has a generated column that is not published.
    let generated = if can_publish_generated { ", publish_generated_columns = stored" } else { "" };
    let options =
        format!("publish = 'insert, update, delete, truncate', publish_via_partition_root = false{generated}");
    if script.is_new {
        script.publish.push(format!("CREATE PUBLICATION {name} WITH ({options})"));
    } else if needs_options {
        script.publish.push(format!("ALTER PUBLICATION {name} SET ({options})"));
    }
    let names = captured_tables.iter().map(|captured_table| &captured_table.table.name);
    let expected: Vec<_> = names.filter(|table| !script.unpublishable.contains(table)).collect();
    script.plan_table_changes(name, &rows, &expected);
    if needs_slot {
        script.plan_slot(postgres, name)?;
    }
    Ok(script)
}

/// Whether a restore or an operator has created the publication again. The slot would fail on the log in between.
fn is_newer_than_slot(postgres: &mut Postgres, name: &str) -> Result<bool> {
    let rows = postgres.query(&format!(
        "SELECT FROM pg_publication p, pg_replication_slots WHERE pubname = slot_name AND {} AND age(catalog_xmin) >= {}
         AND obj_description(p.oid, 'pg_publication') IS DISTINCT FROM {PUBLICATION_COMMENT}",
        build_slot_filter(name),
        build_row_age("p")
    ))?;
    Ok(!rows.is_empty())
}

impl SetupScript {
    /// Makes the publication hold exactly `expected`. `published` is the result of the first query of `plan_setup`.
    fn plan_table_changes(&mut self, name: &str, published: &[Record], expected: &[&TableName]) {
        let mut kept = Vec::new();
        let mut dropped = Vec::new();
        for row in published.iter().filter(|row| row.get_optional(1).is_some()) {
            let table = TableName::new(row.get_text(0), row.get_text(1));
            let publishes_all_changes = row.is_true(2);
            if publishes_all_changes && expected.contains(&&table) {
                kept.push(table);
            } else {
                dropped.push(table);
            }
        }
        let added = expected.iter().copied().filter(|table| !kept.contains(table)).cloned().collect();
        for (verb, tables) in [("DROP", dropped), ("ADD", added)] {
            if !tables.is_empty() {
                let table_list = join_list(&tables, |table| PostgresDialect.render_table_name(table));
                self.publish.push(format!("ALTER PUBLICATION {name} {verb} TABLE {table_list}"));
                self.locked_tables.extend(tables);
            }
        }
    }

    fn plan_slot(&mut self, postgres: &mut Postgres, name: &str) -> Result<()> {
        let exists =
            !postgres.query(&format!("SELECT FROM pg_replication_slots WHERE {}", build_slot_filter(name)))?.is_empty();
        self.drop_slot = exists.then(|| {
            format!(
                "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE {}",
                build_slot_filter(name)
            )
        });
        let create = format!("SELECT pg_create_logical_replication_slot('{name}', 'pgoutput'");
        self.create_slot = Some(if self.is_standby {
            // On the primary, nobody would read the slot. On the standby, it must not precede the publication.
            format!("{create}) FROM pg_publication WHERE pubname = '{name}' AND pg_is_in_recovery()")
        } else if postgres.client.get_server_version() >= failover::MIN_SERVER_VERSION {
            format!("{create}, failover => true)")
        } else {
            format!("{create})")
        });
        Ok(())
    }
}

fn is_standby(postgres: &mut Postgres) -> Result<bool> {
    Ok(postgres.query_row("SELECT pg_is_in_recovery()")?.is_true(0))
}

/// SQL for the age in transactions of the catalog row `alias`. A frozen row keeps its `xmin`, whose age turns negative
/// after 2^31 transactions; it is then NULL, as the row is older than any open transaction or slot.
fn build_row_age(alias: &str) -> String {
    format!("CASE WHEN age({alias}.xmin) > 0 THEN age({alias}.xmin) END")
}

/// SQL for the comment on the publication `p`. Its OID distinguishes it from a restored one.
const PUBLICATION_COMMENT: &str = "'Read by nightload (' || p.oid || '). Remove it with `nightload teardown`.'";

/// This runs in a transaction of its own, whose id tells [`wait_for_earlier_writers`] which transactions are older than
/// the change.
fn build_comment_statement(name: &str) -> String {
    format!(
        "DO $$BEGIN EXECUTE format('COMMENT ON PUBLICATION {name} IS %L',\n    \
         (SELECT {PUBLICATION_COMMENT} FROM pg_publication p WHERE pubname = '{name}')); END$$"
    )
}

impl SetupScript {
    fn build_comment_statement(&self, name: &str) -> Option<String> {
        (self.was_recreated || !self.publish.is_empty()).then(|| build_comment_statement(name))
    }

    pub fn render_sql(&self, name: &str) -> String {
        let mut ddl = Vec::new();
        for statement in &self.alter_identities {
            ddl.push(format!("BEGIN;\n{LOCK_TIMEOUT};\n{statement};\nCOMMIT"));
        }
        if !self.publish.is_empty() {
            ddl.push(format!("BEGIN;\n{LOCK_TIMEOUT};\n{};\nCOMMIT", self.publish.join(";\n")));
        }
        ddl.extend(self.build_comment_statement(name));

        let create_heading = format!("On the standby, once it has replayed the publication. {STANDBY_SLOT_HINT}");
        let sections = [
            ("On the standby", self.drop_slot.as_slice()),
            ("On the primary", ddl.as_slice()),
            (create_heading.as_str(), self.create_slot.as_slice()),
        ];
        let mut text = String::new();
        for (heading, statements) in sections {
            if self.is_standby && !statements.is_empty() {
                text += &format!("-- {heading}\n");
            }
            text.extend(statements.iter().map(|statement| format!("{statement};\n")));
        }
        text
    }

    pub fn execute(&self, postgres: &mut Postgres, name: &str) -> Result<()> {
        if self.is_standby && (self.build_comment_statement(name).is_some() || !self.alter_identities.is_empty()) {
            return Err(Error::setup(
                format!("the source is a standby, on which the publication {name} cannot be created or altered"),
                "run each part of the script from `nightload setup --print` on the server that it names",
            ));
        }
        for statement in &self.alter_identities {
            log::warn!("running {statement}, since the application's UPDATE and DELETE fail without it");
            postgres.execute(&format!("{LOCK_TIMEOUT}; {statement}"))?;
        }
        if let Some(drop_slot) = &self.drop_slot {
            slot::retry_while_busy(|| postgres.execute(drop_slot))?;
        }
        if !self.publish.is_empty() {
            locks::alter_publication(postgres, &self.publish, &self.locked_tables)?;
        }
        self.build_comment_statement(name).map_or(Ok(()), |sql| postgres.execute(&sql))?;
        self.create_slot(postgres, name)?;
        let Some(table) = self.unpublishable.first() else { return Ok(()) };
        Err(Error::setup(
            format!(
                "{table} was removed from the publication, since a virtual column in its replica identity made \
                 the application's UPDATE and DELETE fail"
            ),
            identity::UNPUBLISH_REMEDY,
        ))
    }

    fn create_slot(&self, postgres: &mut Postgres, name: &str) -> Result<()> {
        let Some(create_slot) = &self.create_slot else { return Ok(()) };
        if self.is_standby {
            log::info!("creating the slot {name} on the standby. {STANDBY_SLOT_HINT}");
        }
        // Creating a slot waits for open transactions, but blocks none.
        let created = postgres.execute(&format!("SET LOCAL lock_timeout = '20s'; {create_slot}"));
        if created.is_err() && self.is_new {
            postgres.execute(&format!("DROP PUBLICATION {name}"))?;
        }
        created.map_err(|error| match error.kind {
            ErrorKind::Transient => error.add_context("a slot cannot be made while an older transaction is open"),
            _ => error,
        })
    }
}

/// What a transaction wrote before its table was published never reaches the slot, so a copy must wait to see it.
pub fn wait_for_earlier_writers(postgres: &mut Postgres, name: &str, tables: &[&Table]) -> Result<()> {
    let publication_age = format!("least({}, {})", build_row_age("r"), build_row_age("d"));
    let published = format!(
        "{} JOIN pg_publication_rel r ON r.prrelid = requested.oid
         JOIN pg_publication p ON p.oid = r.prpubid AND p.pubname = {}
         LEFT JOIN pg_description d ON d.objoid = p.oid AND d.classoid = 'pg_publication'::regclass",
        build_leaf_relation(tables.iter().copied()),
        quote_text(name)
    );
    // A standby knows which transactions are open on the primary, but not which tables they have written.
    let earlier_writers = format!(
        "SELECT x.pid, x.transactionid FROM {published}
         JOIN pg_locks w ON w.relation = leaf.oid AND w.mode = 'RowExclusiveLock'
         JOIN pg_locks x ON x.virtualtransaction = w.virtualtransaction AND x.locktype = 'transactionid' AND x.granted
         WHERE age(x.transactionid) > {publication_age}
         UNION ALL
         SELECT NULL, oldest FROM {published} CROSS JOIN xid(pg_snapshot_xmin(pg_current_snapshot())) AS oldest
         WHERE pg_is_in_recovery() AND age(oldest) > {publication_age} LIMIT 1"
    );
    for poll_count in 0_u64.. {
        let Some(writer) = postgres.query(&earlier_writers)?.pop() else { break };
        if poll_count % 300 == 10 {
            let process = writer.get_optional(0).map_or_else(String::new, |pid| format!(" of process {pid}"));
            log::info!("waiting for transaction {}{process}, which is older than the publication", writer.get_text(1));
        }
        sleep_unless_cancelled(Duration::from_millis(100))?;
    }
    Ok(())
}

pub fn tear_down_capture(postgres: &mut Postgres, name: &str) -> Result<Vec<String>> {
    let find_publication = format!("SELECT 'publication' FROM pg_publication WHERE pubname = '{name}'");
    let drop_slots = format!(
        "SELECT 'replication slot', pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE {}",
        build_slot_filter(name)
    );
    let sql = if is_standby(postgres)? {
        if !postgres.query(&find_publication)?.is_empty() {
            log::warn!("the source is a standby; to finish, run on the primary: DROP PUBLICATION {name};");
        }
        drop_slots
    } else {
        // Dropping the slot cannot be rolled back, so it comes last.
        format!("{LOCK_TIMEOUT}; {find_publication}; DROP PUBLICATION IF EXISTS {name}; {drop_slots}")
    };
    let removed = slot::retry_while_busy(|| postgres.query_results(&sql)).map_err(|error| match error.kind {
        ErrorKind::Setup => error.remedy("have the login that ran `nightload setup` run `nightload teardown`"),
        _ => error,
    })?;
    Ok(removed.iter().flatten().rev().map(|row| format!("{} {name}", row.get_text(0))).collect())
}
