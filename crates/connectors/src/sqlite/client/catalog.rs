//! Describes tables from SQLite's pragmas.
//!
//! Invariant: each schema is scanned once, however many tables are described.

use std::collections::{HashMap, HashSet};

use nightload_core::Result;
use nightload_core::connector::Record;
use nightload_core::model::{CaseSensitivity, Column, Equality, ForeignKey, Index, Table, TableName, TextComparison};
use nightload_core::sql::Dialect;

use super::database::Sqlite;
use super::errors::convert_error;
use crate::sqlite::dialect::{self, SCHEMA, SqliteDialect};

pub fn list_tables(sqlite: &Sqlite) -> Result<Vec<TableName>> {
    let rows = sqlite.query(
        "SELECT name FROM pragma_table_list
         WHERE schema = 'main' AND type <> 'shadow' AND name NOT LIKE 'sqlite\\_%' ESCAPE '\\' ORDER BY 1",
        (),
    )?;
    Ok(rows.iter().map(|row| TableName::new(SCHEMA, row.get_text(0))).collect())
}

struct ListedTable {
    name: String,
    is_view: bool,
    has_rowid: bool,
    has_triggers: bool,
}

/// One schema's tables by their name in ASCII lower case, as SQLite compares names.
type Listing = HashMap<String, ListedTable>;

/// `table_list` scans the schema even for one name, so it is read once for each schema.
pub fn describe_tables(sqlite: &Sqlite, names: &[TableName]) -> Result<Vec<Option<Table>>> {
    let mut listings = HashMap::new();
    let mut tables = Vec::new();
    for name in names {
        let schema = name.schema.as_deref().unwrap_or("temp");
        if !listings.contains_key(schema) {
            listings.insert(schema, list_schema(sqlite, schema)?);
        }
        tables.push(describe_table(sqlite, name, schema, &listings[schema])?);
    }
    Ok(tables)
}

fn list_schema(sqlite: &Sqlite, schema: &str) -> Result<Listing> {
    if ![SCHEMA, "temp"].contains(&schema) {
        return Ok(Listing::new());
    }
    let triggers = format!(
        "SELECT lower(tbl_name) FROM {schema}.sqlite_schema WHERE type = 'trigger' AND name NOT GLOB 'nightload_*'"
    );
    let triggers = sqlite.query(&triggers, ())?;
    let triggered_tables: HashSet<_> = triggers.iter().map(|row| row.get_text(0)).collect();
    // The columns are schema, name, type, ncol, wr and strict.
    let rows = sqlite.query(&format!("PRAGMA {schema}.table_list"), ())?;
    let entries = rows.iter().map(|row| {
        let name = row.get_text(1).to_owned();
        let folded_name = name.to_ascii_lowercase();
        let has_triggers = triggered_tables.contains(folded_name.as_str());
        (
            folded_name,
            ListedTable { name, is_view: row.get_text(2) != "table", has_rowid: !row.is_true(4), has_triggers },
        )
    });
    Ok(entries.collect())
}

fn describe_table(sqlite: &Sqlite, name: &TableName, schema: &str, listing: &Listing) -> Result<Option<Table>> {
    let table_and_schema = (name.name.as_str(), schema);
    let Some(listed) = listing.get(&name.name.to_ascii_lowercase()) else { return Ok(None) };
    let mut table = Table { is_view: listed.is_view, has_triggers: listed.has_triggers, ..Table::new(name.clone()) };
    let rows = sqlite.query(
        "SELECT name, type, \"notnull\", dflt_value, pk, hidden > 1 FROM pragma_table_xinfo(?1, ?2) WHERE hidden <> 1",
        table_and_schema,
    )?;
    for row in &rows {
        let collation = if table.is_view {
            None
        } else {
            sqlite.db.column_metadata(Some(schema), name.name.as_str(), row.get_text(0)).map_err(convert_error)?.1
        };
        let collation = collation
            .map(|name| name.to_string_lossy().to_uppercase())
            .filter(|name| name == "NOCASE" || name == "RTRIM");
        table.columns.push(Column {
            engine: SqliteDialect.engine(),
            native: row.get_text(1).to_owned(),
            is_dynamically_typed: true,
            nullable: !row.is_true(2),
            default: row.get_optional(3).map(str::to_owned),
            computed: row.is_true(5),
            text_comparison: parse_collation(collation.as_deref().unwrap_or_default()),
            collation,
            ..Column::new(row.get_text(0), dialect::logical(row.get_text(1)))
        });
    }
    table.indexes = read_indexes(sqlite, table_and_schema)?;
    apply_key_collations(sqlite, table_and_schema, &mut table)?;
    // A primary key with no index of its own is the rowid.
    if let (None, Some(index)) = (table.primary_key(), rows.iter().position(|row| row.is_true(4))) {
        table.columns[index].identity = true;
        table
            .indexes
            .insert(0, Index { columns: vec![table.columns[index].name.clone()], primary: true, unique: true });
    }
    table.foreign_keys = read_foreign_keys(sqlite, table_and_schema, listing)?;
    if !table.is_view && listed.has_rowid && table.find_column("_rowid_")?.is_none() {
        let name = SqliteDialect.render_table_name(name);
        let rowid_range_query =
            format!("SELECT (SELECT max(_rowid_) FROM {name}) * 1.0 - (SELECT min(_rowid_) FROM {name}) + 1");
        let rowid_range: Option<f64> =
            sqlite.db.query_row(&rowid_range_query, (), |row| row.get(0)).map_err(convert_error)?;
        table.estimated_rows = rowid_range.unwrap_or(0.0) as u64;
    }
    Ok(Some(table))
}

fn parse_collation(name: &str) -> TextComparison {
    let case = if name.eq_ignore_ascii_case("NOCASE") { CaseSensitivity::IgnoreAscii } else { CaseSensitivity::Exact };
    TextComparison { case, trailing_spaces: name.eq_ignore_ascii_case("RTRIM") }
}

/// Sets the equality of each column that has another collation in the primary key, as in `(code COLLATE NOCASE)`.
fn apply_key_collations(sqlite: &Sqlite, table_and_schema: (&str, &str), table: &mut Table) -> Result<()> {
    if table.primary_key().is_none() {
        return Ok(());
    }
    let rows = sqlite.query(
        "SELECT c.name, c.coll FROM pragma_index_list(?1, ?2) AS i, pragma_index_xinfo(i.name, ?2) AS c
         WHERE i.origin = 'pk' AND c.key",
        table_and_schema,
    )?;
    for row in &rows {
        let comparison = parse_collation(row.get_text(1));
        let column = table.columns.iter_mut().find(|column| column.name == row.get_text(0));
        if let Some(column) = column.filter(|column| column.text_comparison != comparison) {
            column.equality = Equality::PrimaryKey(comparison);
        }
    }
    Ok(())
}

fn read_indexes(sqlite: &Sqlite, table_and_schema: (&str, &str)) -> Result<Vec<Index>> {
    let rows = sqlite.query(
        "SELECT json_group_array(c.name ORDER BY c.seqno), i.origin = 'pk', i.\"unique\"
         FROM pragma_index_list(?1, ?2) AS i, pragma_index_info(i.name, ?2) AS c
         WHERE NOT i.partial GROUP BY i.name HAVING count(c.name) = count(*) ORDER BY i.seq DESC",
        table_and_schema,
    )?;
    rows.iter()
        .map(|row| {
            Ok(Index {
                columns: serde_json::from_str(row.get_text(0))?,
                primary: row.is_true(1),
                unique: row.is_true(2),
            })
        })
        .collect()
}

fn read_foreign_keys(sqlite: &Sqlite, table_and_schema: (&str, &str), listing: &Listing) -> Result<Vec<ForeignKey>> {
    let rows = sqlite.query(
        "SELECT json_group_array(f.\"from\" ORDER BY f.seq), f.\"table\", json_group_array(p.name ORDER BY f.seq)
         FROM pragma_foreign_key_list(?1, ?2) AS f, pragma_table_info(f.\"table\", ?2) AS p
         WHERE coalesce(p.name = f.\"to\" COLLATE NOCASE, p.pk = f.seq + 1) GROUP BY f.id",
        table_and_schema,
    )?;
    let parse_foreign_key = |row: &Record| {
        let parent = listing.get(&row.get_text(1).to_ascii_lowercase()).map_or(row.get_text(1), |parent| &parent.name);
        Ok(ForeignKey {
            columns: serde_json::from_str(row.get_text(0))?,
            parent: TableName::new(SCHEMA, parent),
            parent_columns: serde_json::from_str(row.get_text(2))?,
        })
    };
    rows.iter().map(parse_foreign_key).collect()
}
