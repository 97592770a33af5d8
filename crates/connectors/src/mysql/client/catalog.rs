//! Describes tables from `information_schema`.
//!
//! Invariant: no column has an id, since MySQL renumbers columns and a number would suggest renames that never happened.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use nightload_core::Result;
use nightload_core::connector::Record;
use nightload_core::model::{Column, Index, InitialValue, Table, TableName, Type, Value, WireFormat};
use nightload_core::sql::join_list;

use super::collations::apply_collation;
use super::connection::{Flavor, Mysql};
use super::foreign_keys::read_foreign_keys;
use crate::mysql::dialect::{ENGINE, quote_text};
use crate::mysql::types;

pub type TableMap = HashMap<TableName, Table>;

/// Returns `columns` of the rows that the `information_schema` table `view` has for `names`, each with its table's name.
pub fn query_by_schema<'a>(
    mysql: &mut Mysql,
    view: &str,
    columns: &str,
    order: &str,
    names: impl IntoIterator<Item = &'a TableName>,
) -> Result<Vec<(TableName, Record)>> {
    let mut names_by_schema = BTreeMap::<&str, Vec<&str>>::new();
    for name in names {
        names_by_schema.entry(name.schema.as_deref().unwrap_or_default()).or_default().push(&name.name);
    }
    if names_by_schema.is_empty() {
        return Ok(Vec::new());
    }
    // MariaDB opens every table of the server unless the schema is one constant.
    let build_query = |(schema, tables): (&&str, &Vec<&str>)| {
        format!(
            "SELECT TABLE_SCHEMA, TABLE_NAME, {columns} FROM information_schema.{view}
             WHERE TABLE_SCHEMA = {} AND TABLE_NAME IN ({}) ORDER BY {order};",
            quote_text(schema),
            join_list(tables, |table| quote_text(table))
        )
    };
    let rows = mysql.query(&names_by_schema.iter().map(build_query).collect::<String>())?;
    let split_name = |mut row: Record| {
        let name = TableName::new(row.get_text(0), row.get_text(1));
        (name, Record(row.0.split_off(2)))
    };
    Ok(rows.into_iter().map(split_name).collect())
}

pub fn describe_tables(mysql: &mut Mysql, names: &[TableName]) -> Result<Vec<Option<Table>>> {
    let mut tables = TableMap::new();
    for (name, row) in query_by_schema(mysql, "TABLES", "TABLE_TYPE = 'VIEW', TABLE_ROWS", "1", names)? {
        let estimated_rows = row.parse_optional(1)?.unwrap_or(0);
        tables.insert(name.clone(), Table { is_view: row.is_true(0), estimated_rows, ..Table::new(name) });
    }
    let columns = "COLUMN_NAME, COLUMN_TYPE, IS_NULLABLE = 'YES', COLLATION_NAME, CHARACTER_SET_NAME, COLUMN_DEFAULT, \
                   EXTRA, COLUMN_KEY = 'PRI'";
    for (name, row) in query_by_schema(mysql, "COLUMNS", columns, "ORDINAL_POSITION", names)? {
        if let Some(table) = tables.get_mut(&name) {
            table.columns.push(build_column(mysql, &row));
        }
    }
    read_indexes(mysql, names, &mut tables)?;
    read_foreign_keys(mysql, names, &mut tables)?;
    Ok(names.iter().map(|name| tables.get(name).cloned()).collect())
}

fn build_column(mysql: &Mysql, row: &Record) -> Column {
    // The type is stored in the warehouse, and labels are values that a mask may have to hide.
    let native = match types::get_base_name(row.get_text(1)) {
        name @ ("enum" | "set") => name,
        _ => row.get_text(1),
    };
    let extra = row.get_text(6);
    let mut column = Column {
        engine: ENGINE,
        native: native.to_owned(),
        nullable: row.is_true(2),
        identity: extra.contains("auto_increment"),
        computed: extra.contains("VIRTUAL GENERATED") || extra.contains("STORED GENERATED"),
        ..Column::new(row.get_text(0), types::to_logical_type(native))
    };
    // NULL would merge the keys that differ only in an invalid date.
    let maps_to_null = mysql.options.maps_zero_dates_to_null && !row.is_true(7);
    match column.ty {
        ty if ty.is_date_or_timestamp() && maps_to_null => column.nullable = true,
        Type::Date | Type::Timestamp(_) | Type::Instant(_) | Type::Text(_) => {
            column.wire_format = WireFormat::Unchecked
        }
        _ => {}
    }
    if let (Type::Text(_), Some(collation)) = (column.ty, row.get_optional(3)) {
        apply_collation(mysql, collation, row.get_text(4), &mut column);
    }
    if let Some(default) = row.get_optional(5).filter(|_| !extra.contains("GENERATED")) {
        column.initial_value = parse_default(mysql.flavor, default, &column).unwrap_or_default();
    }
    column
}

/// The cell of a default that is a constant number, text or date.
fn parse_default(flavor: Flavor, default: &str, column: &Column) -> Option<InitialValue> {
    // MariaDB quotes text, which distinguishes it from an expression.
    let text = match flavor {
        Flavor::Mariadb if !column.ty.is_number() => {
            default.strip_prefix('\'')?.strip_suffix('\'').filter(|text| !text.contains(['\'', '\\']))?
        }
        _ => default,
    };
    let value = match column.ty {
        ty if ty.is_integer() => Value::Int(text.parse().ok()?),
        Type::Decimal(_) | Type::Text(_) | Type::Date | Type::Timestamp(_) | Type::Instant(_) => Value::Text(text),
        _ => return None,
    };
    let mut cell = Vec::new();
    value.encode(column, &mut cell).ok()?;
    Some(InitialValue::Cell(cell))
}

fn read_indexes(mysql: &mut Mysql, names: &[TableName], tables: &mut TableMap) -> Result<()> {
    let columns = "INDEX_NAME, NON_UNIQUE = 0, COLUMN_NAME";
    let rows = query_by_schema(mysql, "STATISTICS", columns, "CAST(TABLE_NAME AS BINARY), 3, SEQ_IN_INDEX", names)?;
    for parts in rows.chunk_by(|left, right| left.0 == right.0 && left.1.get_text(0) == right.1.get_text(0)) {
        let (name, first_part) = &parts[0];
        // A part that is an expression has no column.
        let columns = parts.iter().map(|(_, part)| part.get_optional(2).map(str::to_owned)).collect::<Option<_>>();
        if let Some((table, columns)) = tables.get_mut(name).zip(columns) {
            let primary = first_part.get_text(0) == "PRIMARY";
            table.indexes.push(Index { columns, primary, unique: first_part.is_true(1) });
        }
    }
    Ok(())
}
