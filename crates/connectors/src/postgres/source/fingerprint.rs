//! Reads from the catalog what the log does not show: changes to the publication, and DDL that alters rows.
//!
//! Invariant: tokens and their cause texts are stored in the warehouse, so their spelling never changes.

use nightload_core::connector::{CaptureFingerprint, CaptureStatus, CapturedTable, Rewrite};
use nightload_core::model::{Column, Table, Type};
use nightload_core::{Error, Result};

use super::publication::PUBLISHES_ALL_CHANGES;
use crate::postgres::client::{Postgres, build_leaf_relation, build_oid_relation, quote_text};

pub fn inspect_capture(
    postgres: &mut Postgres,
    name: &str,
    captured_tables: &[CapturedTable],
) -> Result<Vec<CaptureStatus>> {
    let tables = || captured_tables.iter().map(|captured_table| &captured_table.table);
    let requested = build_oid_relation(tables().map(|table| &table.name));
    // A row's xmin changes with each ALTER of it, even one that is later undone. A partition that was created as one
    // still has a column row from the command that made its row type; an attached one does not. Unlike its parent, a
    // partition can be UNLOGGED for a while, of which its new file is the only trace.
    let results = postgres.query_results(&format!(
        "SELECT ordinal - 1, requested.oid, p.oid || '/' || p.xmin, r.oid
         FROM {requested} JOIN pg_publication_rel r ON r.prrelid = requested.oid JOIN pg_publication p ON p.oid = r.prpubid
         WHERE p.pubname = {} AND {PUBLISHES_ALL_CHANGES};
         SELECT ordinal - 1, leaf.oid || '/' || (SELECT xmin FROM pg_inherits WHERE inhrelid = leaf.oid AND leaf.oid <> requested.oid),
                leaf.relfilenode, columns.versions,
                NOT EXISTS (SELECT FROM pg_inherits WHERE inhparent = leaf.oid) AND (leaf.oid = requested.oid
                    OR columns.born AND leaf.relfilenode = leaf.oid AND leaf.relpersistence = 'p')
         FROM {} JOIN pg_type t ON t.oid = leaf.reltype CROSS JOIN LATERAL (
             SELECT md5(string_agg(a.xmin::text, ',' ORDER BY attnum)) AS versions, bool_or(a.xmin = t.xmin AND a.cmin = t.cmin) AS born
             FROM pg_attribute a WHERE attrelid = leaf.oid AND attnum > 0) AS columns
         ORDER BY leaf.oid;
         {}",
        quote_text(name),
        build_leaf_relation(tables()),
        build_type_definition_query(captured_tables.iter().flat_map(|captured_table| &captured_table.columns), &requested),
    ))?;
    let [published, leaves, type_definitions] = &results[..] else {
        return Err(Error::failed("the server gave too few answers"));
    };
    let mut statuses = vec![CaptureStatus::Off; captured_tables.len()];
    let build_token = |cause: &str, token: &str| (cause.to_owned(), token.to_owned());
    let build_rewrite = |of: String, name: String| Rewrite { of, storage: name.clone(), definition: name };
    for row in published {
        let table_index: usize = row.parse(0)?;
        let unbroken = vec![
            build_token("it was dropped and made again", row.get_text(1)),
            build_token("its publication was altered or made again", row.get_text(2)),
            build_token("it was out of the publication for a while", row.get_text(3)),
        ];
        // The log has each column under the name that it had at the time, and omits generated columns.
        let columns = captured_tables[table_index].columns.iter();
        let rewritten = columns.map(|column| {
            build_rewrite(format!("column {}", column.id), format!("{} {}", column.name, column.computed))
        });
        statuses[table_index] = CaptureStatus::On(CaptureFingerprint {
            unbroken,
            rewritten: rewritten.collect(),
            ..CaptureFingerprint::default()
        });
    }
    for row in leaves {
        let CaptureStatus::On(fingerprint) = &mut statuses[row.parse::<usize>(0)?] else { continue };
        fingerprint
            .unbroken
            .extend(row.get_optional(1).map(|leaf| build_token("a partition was detached or dropped", leaf)));
        fingerprint.attached.extend((!row.is_true(4)).then(|| format!("{}/{}", row.get_text(1), row.get_text(2))));
        fingerprint.rewritten.push(Rewrite {
            of: row.get_text(1).to_owned(),
            storage: row.get_text(2).to_owned(),
            definition: row.get_text(3).to_owned(),
        });
    }
    for row in type_definitions {
        let CaptureStatus::On(fingerprint) = &mut statuses[row.parse::<usize>(0)?] else { continue };
        fingerprint.rewritten.push(build_rewrite(row.get_text(1).to_owned(), row.get_text(2).to_owned()));
    }
    Ok(statuses)
}

/// For each table, returns tokens for its storage files, the views that it reads, and the definitions of its types.
///
/// A restore from a disk snapshot keeps all of those, but restarts the server.
pub fn read_table_tokens(postgres: &mut Postgres, tables: &[&Table]) -> Result<Vec<Vec<String>>> {
    let requested = build_oid_relation(tables.iter().map(|table| &table.name));
    let rows = postgres.query_results(&format!(
        "WITH RECURSIVE used (ordinal, relation) AS (
             SELECT ordinal, oid FROM {requested}
             UNION
             SELECT ordinal, inside FROM used CROSS JOIN LATERAL (
                 SELECT inhrelid FROM pg_inherits WHERE inhparent = relation
                 UNION ALL
                 SELECT refobjid FROM pg_rewrite r JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
                 WHERE r.ev_class = relation AND refclassid = 'pg_class'::regclass) AS parts (inside)
         )
         SELECT ordinal - 1, 'relation ' || c.oid, concat(c.relfilenode, CASE c.relkind WHEN 'v' THEN md5(pg_get_viewdef(c.oid)) END)
         FROM used JOIN pg_class c ON c.oid = relation ORDER BY c.oid;
         SELECT ordinal - 1, 'server', extract(epoch FROM pg_postmaster_start_time()) || ' ' || d.oid
         FROM {requested}, pg_database d WHERE datname = current_database();
         {}",
        build_type_definition_query(tables.iter().flat_map(|table| &table.columns), &requested)
    ))?;
    let mut tokens = vec![Vec::new(); tables.len()];
    for row in rows.iter().flatten() {
        tokens[row.parse::<usize>(0)?].push(format!("{} {}", row.get_text(1), row.get_text(2)));
    }
    Ok(tokens)
}

/// Returns SQL for what determines the text form of stored values: the labels of enums and the fields of composite
/// types, at any depth in a column's type.
fn build_type_definition_query<'a>(mut columns: impl Iterator<Item = &'a Column>, requested: &str) -> String {
    if columns.all(|column| column.ty != Type::Other) {
        return "SELECT WHERE false".to_owned();
    }
    format!(
        "WITH RECURSIVE used (ordinal, type) AS (
             SELECT ordinal, atttypid FROM {requested} JOIN pg_attribute ON attrelid = requested.oid AND attnum > 0
             UNION
             SELECT ordinal, inside FROM used JOIN pg_type t ON t.oid = used.type CROSS JOIN LATERAL (
                 SELECT unnest(ARRAY[t.typelem, t.typbasetype])
                 UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
                 UNION ALL SELECT rngsubtype FROM pg_range WHERE rngtypid = t.oid) AS parts (inside)
         )
         SELECT ordinal - 1, 'label ' || e.oid, e.enumlabel::text FROM used JOIN pg_enum e ON e.enumtypid = used.type
         UNION ALL
         SELECT ordinal - 1, 'type ' || t.oid, string_agg(attnum::text, ',' ORDER BY attnum)
         FROM used JOIN pg_type t ON t.oid = used.type
         JOIN pg_attribute ON attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped GROUP BY ordinal, t.oid
         ORDER BY 2"
    )
}
