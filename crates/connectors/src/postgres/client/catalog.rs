//! Describes tables from `pg_catalog`.
//!
//! Invariant: any number of tables takes one round trip.

use nightload_core::Result;
use nightload_core::connector::Record;
use nightload_core::model::{
    CaseSensitivity, Column, ForeignKey, Index, InitialValue, Table, TableName, TextComparison, Type,
};
use nightload_core::sql::{Dialect, join_list};

use super::equality;
use super::libpq::Client;
use crate::postgres::dialect::{LOCAL_TYPE, PostgresDialect, quote_text};
use crate::postgres::types;

pub fn list_tables(client: &mut Client) -> Result<Vec<TableName>> {
    let results = client.query_results(
        "SELECT n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
         WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
         ORDER BY 1, 2",
    )?;
    Ok(results.iter().flatten().map(|row| TableName::new(row.get_text(0), row.get_text(1))).collect())
}

/// Returns SQL for the relation `requested (oid, ordinal)`: each existing table of `names`, with its 1-based index.
pub fn build_oid_relation<'a>(names: impl IntoIterator<Item = &'a TableName>) -> String {
    format!(
        "(SELECT c.oid, ordinal FROM unnest(ARRAY[{}]::text[]) WITH ORDINALITY AS given (name, ordinal)
          CROSS JOIN LATERAL (SELECT to_regclass(name)::oid AS oid) AS c WHERE c.oid IS NOT NULL) AS requested",
        join_list(names, |name| quote_text(&PostgresDialect.render_table_name(name)))
    )
}

/// SQL for `tree (relid)`: a requested table and its partitions.
///
/// `pg_partition_tree` would hold a lock on each partition while the query waits for the parent, and so deadlock with
/// the application's DDL. The arrays keep the planner from scanning the whole catalog.
pub const PARTITION_TREE: &str = "unnest(ARRAY(
    WITH RECURSIVE members (relid) AS (
        SELECT requested.oid
        UNION ALL
        SELECT unnest(ARRAY(SELECT inhrelid FROM pg_inherits child WHERE inhparent = members.relid
                            AND to_jsonb(child) ->> 'inhdetachpending' IS DISTINCT FROM 'true'))
        FROM members WHERE (SELECT relkind FROM pg_class parent WHERE parent.oid = members.relid) = 'p'
    ) SELECT relid FROM members)) AS tree (relid)";

/// Returns SQL for `requested` joined to `leaf`, the `pg_class` rows of the tables and partitions that store its rows.
pub fn build_leaf_relation<'a>(tables: impl IntoIterator<Item = &'a Table>) -> String {
    format!(
        "{} CROSS JOIN {PARTITION_TREE}
         JOIN pg_class leaf ON leaf.oid = tree.relid AND leaf.relkind <> 'p'",
        build_oid_relation(tables.into_iter().map(|table| &table.name))
    )
}

/// SQL for the provider and locale of the database's default collation; NULL if that sorts by code point.
/// The locale's column depends on the provider and on the server's version.
const DEFAULT_COLLATION: &str = "(
    SELECT provider || ' ' || lower(replace(locale, '-', ''))
    FROM pg_database d, to_jsonb(d) AS settings, coalesce(settings ->> 'datlocprovider', 'c') AS provider,
         coalesce(settings ->> 'datlocale', settings ->> 'daticulocale', settings ->> 'datcollate') AS locale
    WHERE datname = current_database() AND provider <> 'b' AND locale !~* '^(C|POSIX|C[.]UTF-?8)$')";

/// Returns SQL for a JSON array of the names of the columns `numbers` of the relation `table`.
fn build_column_names(table: &str, numbers: &str) -> String {
    format!(
        "(SELECT json_agg(attname ORDER BY n) FROM unnest({numbers}) WITH ORDINALITY AS k (number, n)
          JOIN pg_attribute ON attrelid = {table} AND attnum = number)"
    )
}

/// Each row starts with the 1-based index of its table in `requested`.
fn build_column_query(requested: &str) -> String {
    format!(
        "WITH RECURSIVE typed AS (
             SELECT ordinal, a.attrelid, a.attnum, a.atttypid AS type, a.atttypmod AS modifier
             FROM {requested} JOIN pg_attribute a ON a.attrelid = requested.oid AND a.attnum > 0 AND NOT a.attisdropped
             UNION ALL
             SELECT ordinal, attrelid, attnum, t.typbasetype, t.typtypmod
             FROM typed JOIN pg_type t ON t.oid = typed.type AND t.typtype = 'd'
         ), older_rows AS MATERIALIZED (
             SELECT DISTINCT ON (ordinal, attname) ordinal, attname, array_to_string(attmissingval, '') AS value
             FROM {requested} CROSS JOIN {PARTITION_TREE}
             JOIN pg_attribute ON attrelid = tree.relid AND atthasmissing ORDER BY ordinal, attname, attrelid
         )
         SELECT ordinal, a.attname, t.oid, modifier, format_type(t.oid, modifier), a.attnotnull,
                a.attidentity <> '', a.attgenerated <> '',
                (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = a.attrelid AND adnum = a.attnum),
                a.attnum, older_rows.value,
                t.typname = 'citext' OR NOT (SELECT collisdeterministic FROM pg_collation WHERE oid = a.attcollation),
                t.typname ~ '^_?(reg[a-z]+|aclitem)$', t.typname,
                (SELECT to_jsonb(c) FROM pg_collation c WHERE c.oid = a.attcollation AND NOT collisdeterministic),
                (SELECT to_jsonb(d) FROM pg_database d WHERE datname = current_database() AND t.typname = 'citext'),
                (SELECT json_agg(enumlabel ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = t.oid),
                (SELECT CASE WHEN collprovider = 'd' THEN {DEFAULT_COLLATION} ELSE collname::text END
                 FROM pg_collation WHERE oid = a.attcollation),
                (SELECT json_agg(oid::bigint ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = t.oid)
         FROM typed JOIN pg_attribute a USING (attrelid, attnum) JOIN pg_type t ON t.oid = typed.type AND t.typtype <> 'd'
         LEFT JOIN older_rows USING (ordinal, attname) ORDER BY ordinal, a.attnum"
    )
}

/// Returns four queries: for tables, columns, indexes and foreign keys. Each row starts with its table's 1-based index.
fn build_description_queries(names: &[TableName]) -> String {
    let requested = build_oid_relation(names);
    let columns = build_column_query(&requested);
    let indexed = build_column_names("i.indrelid", "i.indkey[:i.indnkeyatts - 1]");
    let referring = build_column_names("f.conrelid", "f.conkey");
    let referred = build_column_names("f.confrelid", "f.confkey");
    format!(
        "SELECT ordinal, c.relkind NOT IN ('r', 'p'), greatest(c.reltuples, 0)::bigint, c.relispartition,
                c.relhasrules OR c.relhastriggers AND EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal)
         FROM {requested} JOIN pg_class c USING (oid);

         {columns};

         SELECT ordinal, {indexed}, i.indisprimary, i.indisunique AND i.indimmediate
         FROM {requested} JOIN pg_index i ON i.indrelid = requested.oid
         WHERE i.indisvalid AND i.indexprs IS NULL AND i.indpred IS NULL ORDER BY i.indexrelid;

         SELECT ordinal, {referring}::text, n.nspname, c.relname, {referred}::text
         FROM {requested} CROSS JOIN {PARTITION_TREE}
         JOIN pg_constraint f ON f.conrelid = tree.relid AND f.contype = 'f' AND f.conparentid = 0
         JOIN pg_class c ON c.oid = f.confrelid JOIN pg_namespace n ON n.oid = c.relnamespace GROUP BY 1, 2, 3, 4, 5 ORDER BY min(f.conname)"
    )
}

/// The columns of the result of `select`, which is not run.
pub fn describe_query(client: &mut Client, select: &str) -> Result<Vec<Column>> {
    let probe = TableName::new_temporary("nightload_probe");
    let name = PostgresDialect.render_table_name(&probe);
    let columns = build_column_query(&build_oid_relation(&[probe]));
    let results =
        client.query_results(&format!("CREATE TABLE {name} AS {select} WITH NO DATA; {columns}; DROP TABLE {name}"))?;
    results.iter().flatten().map(parse_column).collect()
}

pub fn describe_tables(client: &mut Client, names: &[TableName]) -> Result<Vec<Option<Table>>> {
    let mut tables = vec![None; names.len()];
    for (query_index, rows) in client.query_results(&build_description_queries(names))?.iter().enumerate() {
        for row in rows {
            let index = row.parse::<usize>(0)? - 1;
            let table = tables[index].get_or_insert_with(|| Table::new(names[index].clone()));
            match query_index {
                0 => {
                    table.is_view = row.is_true(1);
                    table.estimated_rows = row.parse(2)?;
                    table.is_partition = row.is_true(3);
                    table.has_triggers = row.is_true(4);
                }
                1 => table.columns.push(parse_column(row)?),
                2 => table.indexes.push(Index {
                    columns: serde_json::from_str(row.get_text(1))?,
                    primary: row.is_true(2),
                    unique: row.is_true(3),
                }),
                _ => table.foreign_keys.push(ForeignKey {
                    columns: serde_json::from_str(row.get_text(1))?,
                    parent: TableName::new(row.get_text(2), row.get_text(3)),
                    parent_columns: serde_json::from_str(row.get_text(4))?,
                }),
            }
        }
    }
    Ok(tables)
}

fn parse_column(row: &Record) -> Result<Column> {
    let oid = row.parse(2)?;
    let ty = types::to_logical_type(oid, row.parse(3)?);
    // Another database may lack such a type, or the objects that its values name.
    let is_local = ty == Type::Other && (oid >= types::FIRST_USER_OID || row.is_true(12));
    let mut column = Column {
        engine: if is_local { LOCAL_TYPE } else { PostgresDialect.engine() },
        native: row.get_text(4).to_owned(),
        nullable: !row.is_true(5),
        identity: row.is_true(6) || row.get_text(8).starts_with("nextval("),
        computed: row.is_true(7),
        default: row.get_optional(8).map(str::to_owned),
        id: row.parse(9)?,
        text_comparison: TextComparison {
            case: if row.is_true(11) { CaseSensitivity::Ignore } else { CaseSensitivity::Exact },
            trailing_spaces: oid == types::BPCHAR,
        },
        equality: equality::parse_equality(row.get_text(13), ty, row.get_optional(14), row.get_optional(15))?,
        sort_collation: row.get_optional(17).map(str::to_owned),
        enum_labels: serde_json::from_str(row.get_optional(16).unwrap_or("[]"))?,
        enum_label_ids: serde_json::from_str(row.get_optional(18).unwrap_or("[]"))?,
        ..Column::new(row.get_text(1), ty)
    };
    // A rewrite clears this value, but a rewrite has the table reconciled.
    column.initial_value = match row.get_optional(10) {
        Some(text) => {
            let mut cell = Vec::new();
            types::parse_text(text.as_bytes(), &column, &mut cell)?;
            InitialValue::Cell(cell)
        }
        None if column.default.is_none() && !column.identity => InitialValue::Null,
        None => InitialValue::Unknown,
    };
    Ok(column)
}
