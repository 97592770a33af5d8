//! Generated columns in a replica identity. From PostgreSQL 18 on, UPDATE and DELETE fail on a published table whose
//! identity has one that is not published. A stored column can be published; a virtual one cannot.
//!
//! Invariant: after `setup`, no table of the publication has such a column.

use nightload_core::Result;
use nightload_core::connector::CapturedTable;
use nightload_core::model::Severity::{Blocker, Risk};
use nightload_core::model::{Diagnostic, TableName};

use crate::postgres::client::{Postgres, build_leaf_relation, quote_text};

pub const MIN_SERVER_VERSION: i32 = 180_000;
pub const UNPUBLISH_REMEDY: &str =
    "drop the virtual column, add a primary key on the `key` columns, or set capture = \"full\" or \"timestamp\"";

pub struct Conflict {
    pub table: TableName,
    /// The table itself or one of its partitions, as SQL.
    leaf: String,
    pub is_published: bool,
    pub repair: Repair,
}

pub enum Repair {
    /// Sets `publish_generated_columns` on the publication.
    PublishStoredColumns,
    /// The statement that replaces `REPLICA IDENTITY FULL` by an index that has the key.
    AlterIdentity(String),
    Unpublish,
}

/// The conflicts that `captured_tables` have in the publication `name`, or would have once they are added to it.
pub fn find_conflicts(postgres: &mut Postgres, name: &str, captured_tables: &[CapturedTable]) -> Result<Vec<Conflict>> {
    if postgres.client.get_server_version() < MIN_SERVER_VERSION {
        return Ok(Vec::new());
    }
    let rows = postgres.query(&format!(
        "SELECT DISTINCT ordinal - 1, leaf.oid::regclass, leaf.oid, a.attgenerated = 'v', r.oid IS NOT NULL
         FROM {} JOIN pg_attribute a ON a.attrelid = leaf.oid AND a.attgenerated <> '' AND NOT a.attisdropped
         LEFT JOIN pg_publication p ON p.pubname = {}
         LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid = requested.oid
         WHERE (a.attgenerated = 'v' OR p.pubgencols <> 's') AND (leaf.relreplident = 'f' OR EXISTS (
             SELECT FROM pg_index i WHERE i.indrelid = leaf.oid AND a.attnum = ANY (i.indkey[:i.indnkeyatts - 1])
             AND CASE leaf.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END))
         ORDER BY 1, 3, 4",
        build_leaf_relation(captured_tables.iter().map(|captured_table| &captured_table.table)),
        quote_text(name)
    ))?;
    let mut conflicts = Vec::new();
    for row in rows {
        let captured_table = &captured_tables[row.parse::<usize>(0)?];
        let leaf = row.get_text(1).to_owned();
        let repair = if !row.is_true(3) {
            Repair::PublishStoredColumns
        } else if let Some(identity) = find_index_identity(postgres, captured_table, row.parse(2)?)? {
            Repair::AlterIdentity(format!("ALTER TABLE {leaf} REPLICA IDENTITY {identity}"))
        } else {
            Repair::Unpublish
        };
        conflicts.push(Conflict {
            table: captured_table.table.name.clone(),
            leaf,
            is_published: row.is_true(4),
            repair,
        });
    }
    Ok(conflicts)
}

/// The argument of `REPLICA IDENTITY` for an index of the table `leaf_oid` that has the key of `captured_table`.
fn find_index_identity(
    postgres: &mut Postgres,
    captured_table: &CapturedTable,
    leaf_oid: u32,
) -> Result<Option<String>> {
    let indexes = postgres.query(&format!(
        "SELECT CASE WHEN i.indisprimary THEN 'DEFAULT' ELSE format('USING INDEX %I', c.relname) END, json_agg(a.attname)
         FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
         JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = ANY (i.indkey[:i.indnkeyatts - 1])
         WHERE i.indrelid = {leaf_oid} AND i.indisunique AND i.indimmediate AND i.indisvalid
         AND i.indpred IS NULL AND i.indexprs IS NULL
         GROUP BY i.indisprimary, c.relname HAVING bool_and(a.attnotnull AND a.attgenerated = '')
         ORDER BY i.indisprimary DESC, c.relname"
    ))?;
    for index in indexes {
        let columns: Vec<String> = serde_json::from_str(index.get_text(1))?;
        let has_key =
            captured_table.key.iter().all(|column_index| columns.contains(&captured_table.columns[*column_index].name));
        if has_key && !captured_table.key.is_empty() {
            return Ok(Some(index.get_text(0).to_owned()));
        }
    }
    Ok(None)
}

impl Conflict {
    /// A published table is no blocker, since `setup` must be able to repair it.
    pub fn to_diagnostic(&self) -> Option<Diagnostic> {
        let leaf = &self.leaf;
        if self.is_published {
            let text = format!(
                "{leaf} has an unpublished generated column in its replica identity, so the application's UPDATE and DELETE fail"
            );
            let action = match &self.repair {
                Repair::PublishStoredColumns => "publishes stored generated columns".to_owned(),
                Repair::AlterIdentity(statement) => format!("runs {statement}"),
                Repair::Unpublish => format!("removes {} from the publication", self.table),
            };
            return Some(Diagnostic::new(Risk, text, format!("run `nightload setup`, which {action}")));
        }
        let remedy = match &self.repair {
            Repair::PublishStoredColumns => return None,
            Repair::AlterIdentity(statement) => format!("{statement};"),
            Repair::Unpublish => UNPUBLISH_REMEDY.to_owned(),
        };
        let text = format!(
            "{leaf} has a virtual column in its replica identity, so publishing it would make the application's UPDATE and DELETE fail"
        );
        Some(Diagnostic::new(Blocker, text, remedy).for_table(&self.table))
    }
}
