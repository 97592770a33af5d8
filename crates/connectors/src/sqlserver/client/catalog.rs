//! Describes tables from the `sys` views.
//!
//! Invariant: any number of tables takes one round trip.

use nightload_core::Result;
use nightload_core::connector::Record;
use nightload_core::model::{Column, ForeignKey, Index, SystemVersioning, Table, TableName};
use nightload_core::sql::{Dialect, join_list};

use super::tds::Client;
use crate::sqlserver::dialect::{SqlServerDialect, quote_text, render_object_id};
use crate::sqlserver::types;

/// What `column` reads, from `c` in `sys.columns`. An alias type counts as its base type.
const COLUMN_FIELDS: &str =
    "c.name, TYPE_NAME(CASE WHEN c.user_type_id > 255 THEN c.system_type_id ELSE c.user_type_id END),
    c.max_length, c.precision, c.scale, c.collation_name, c.is_nullable, c.is_identity, c.is_computed, c.column_id,
    c.system_type_id";
const CLR_TYPE: &str = "240";

pub fn list_tables(client: &mut Client) -> Result<Vec<TableName>> {
    // Even with row versioning, the catalog makes its readers wait for any transaction that has made a table.
    let rows = client.query(
        "SELECT s.name, o.name FROM sys.objects o WITH (NOLOCK)
         JOIN sys.schemas s WITH (NOLOCK) ON s.schema_id = o.schema_id
         WHERE o.type IN ('U', 'V') AND o.is_ms_shipped = 0 ORDER BY 1, 2",
    )?;
    Ok(rows.iter().map(|row| TableName::new(row.get_text(0), row.get_text(1))).collect())
}

/// Returns a query each for tables, columns, indexes, foreign keys and, with `has_temporal_tables`, system versioning.
/// Each row starts with its table's index.
fn build_description_queries(names: &[TableName], has_temporal_tables: bool) -> String {
    let ids = join_list(names.iter().enumerate(), |(index, name)| format!("({index}, {})", render_object_id(name)));
    let requested = format!("(VALUES {ids}) AS w (table_index, id)");
    let mut queries = format!(
        "SELECT w.table_index, CASE o.type WHEN 'V' THEN 1 ELSE 0 END,
                (SELECT COALESCE(SUM(p.rows), 0) FROM sys.partitions p WHERE p.object_id = w.id AND p.index_id < 2),
                CASE WHEN EXISTS (SELECT 1 FROM sys.triggers g WHERE g.parent_id = w.id) THEN 1 ELSE 0 END
         FROM {requested} JOIN sys.objects o ON o.object_id = w.id AND o.type IN ('U', 'V');

         SELECT w.table_index, {COLUMN_FIELDS}, c.default_object_id, d.definition
         FROM {requested} JOIN sys.columns c ON c.object_id = w.id
         LEFT JOIN sys.default_constraints d ON d.parent_object_id = w.id AND d.parent_column_id = c.column_id
         ORDER BY w.table_index, c.column_id;

         SELECT w.table_index, k.key_ordinal, COL_NAME(w.id, k.column_id), i.is_primary_key, i.is_unique
         FROM {requested} JOIN sys.indexes i ON i.object_id = w.id
         JOIN sys.index_columns k ON k.object_id = w.id AND k.index_id = i.index_id
         WHERE k.key_ordinal > 0 AND i.type IN (1, 2) AND i.has_filter = 0 AND i.is_disabled = 0
           AND i.is_hypothetical = 0
         ORDER BY w.table_index, i.index_id, k.key_ordinal;

         SELECT w.table_index, k.constraint_column_id, COL_NAME(w.id, k.parent_column_id),
                OBJECT_SCHEMA_NAME(k.referenced_object_id), OBJECT_NAME(k.referenced_object_id),
                COL_NAME(k.referenced_object_id, k.referenced_column_id)
         FROM {requested} JOIN sys.foreign_key_columns k ON k.parent_object_id = w.id
         ORDER BY w.table_index, k.constraint_object_id, k.constraint_column_id;"
    );
    if has_temporal_tables {
        queries += &format!(
            "\nSELECT w.table_index, SCHEMA_NAME(h.schema_id), h.name, COL_NAME(w.id, p.start_column_id),
                    COL_NAME(w.id, p.end_column_id)
             FROM {requested} JOIN sys.tables t ON t.object_id = w.id AND t.temporal_type = 2
             JOIN sys.tables h ON h.object_id = t.history_table_id JOIN sys.periods p ON p.object_id = w.id"
        );
    }
    queries
}

pub fn describe_tables(
    client: &mut Client,
    names: &[TableName],
    has_temporal_tables: bool,
) -> Result<Vec<Option<Table>>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let results = client.query_results(&build_description_queries(names, has_temporal_tables))?;
    let mut tables = vec![None; names.len()];
    for (query_index, row) in
        results.iter().enumerate().flat_map(|(query_index, rows)| rows.iter().map(move |row| (query_index, row)))
    {
        let index = row.parse::<usize>(0)?;
        if query_index == 0 {
            let table = Table::new(names[index].clone());
            tables[index] = Some(Table {
                is_view: row.is_true(1),
                estimated_rows: row.parse(2)?,
                has_triggers: row.is_true(3),
                ..table
            });
        }
        let Some(table) = &mut tables[index] else { continue };
        let is_first = row.get_text(1) == "1";
        let name = row.get_text(2).to_owned();
        match query_index {
            0 => {}
            // Reading a default's definition needs its own permission, and only its existence matters.
            1 => table.columns.push(Column {
                default: (row.get_text(12) != "0").then(|| row.get_optional(13).unwrap_or("DEFAULT").to_owned()),
                ..parse_column(row)?
            }),
            2 => match table.indexes.last_mut().filter(|_| !is_first) {
                Some(index) => index.columns.push(name),
                None => {
                    table.indexes.push(Index { columns: vec![name], primary: row.is_true(3), unique: row.is_true(4) })
                }
            },
            3 => match table.foreign_keys.last_mut().filter(|_| !is_first) {
                Some(key) => {
                    key.columns.push(name);
                    key.parent_columns.push(row.get_text(5).to_owned());
                }
                None => table.foreign_keys.push(ForeignKey {
                    columns: vec![name],
                    parent: TableName::new(row.get_text(3), row.get_text(4)),
                    parent_columns: vec![row.get_text(5).to_owned()],
                }),
            },
            _ => {
                table.system_versioning = Some(SystemVersioning {
                    history_table: TableName::new(row.get_text(1), name),
                    valid_from: row.get_text(3).to_owned(),
                    valid_to: row.get_text(4).to_owned(),
                });
            }
        }
    }
    Ok(tables)
}

/// The columns that `select` gives.
pub fn describe_query(client: &mut Client, select: &str) -> Result<Vec<Column>> {
    let probe = TableName::new_temporary("nightload_probe");
    let name = SqlServerDialect.render_table_name(&probe);
    let id = render_object_id(&probe);
    // The table ends with the EXEC, also if the query fails.
    let sql = format!(
        "SELECT TOP (0) * INTO {name} FROM ({select}) AS q;
         SELECT 0, {COLUMN_FIELDS} FROM tempdb.sys.columns c WHERE c.object_id = {id} ORDER BY c.column_id"
    );
    let rows = client.query(&format!("EXEC ({})", quote_text(&sql)))?;
    rows.iter().map(|row| Ok(parse_column(row)?.copy_without_constraints(row.get_text(1)))).collect()
}

fn parse_column(row: &Record) -> Result<Column> {
    let name = row.get_text(2);
    let bytes: i32 = row.parse(3)?;
    let precision = row.get_text(4);
    let scale = row.get_text(5);
    let native = match name {
        "varchar" | "nvarchar" | "varbinary" if bytes < 0 => format!("{name}(max)"),
        "char" | "varchar" | "binary" | "varbinary" => format!("{name}({bytes})"),
        "nchar" | "nvarchar" => format!("{name}({})", bytes / 2),
        "decimal" | "numeric" => format!("{name}({precision},{scale})"),
        "time" | "datetime2" | "datetimeoffset" => format!("{name}({scale})"),
        "timestamp" => "rowversion".to_owned(),
        "hierarchyid" | "geometry" | "geography" => name.to_owned(),
        // Another database may lack the assembly.
        _ if row.get_text(11) == CLR_TYPE => "varbinary(max)".to_owned(),
        _ => name.to_owned(),
    };
    Ok(Column {
        nullable: row.is_true(7),
        identity: row.is_true(8),
        computed: row.is_true(9) || native == "rowversion",
        id: row.parse(10)?,
        ..types::build_column(row.get_text(1), native, row.get_optional(6))
    })
}
