//! Reads a table's indexes, constraints, permissions and views from the catalog, so that they survive a schema change.
//!
//! Invariant: attachments are listed in an order in which they can be created.

use nightload_core::connector::Record;
use nightload_core::model::name::is_own_index;
use nightload_core::model::{Column, Table, TableName};
use nightload_core::sql::{Dialect, join_list};
use nightload_core::{Error, Result};

use crate::common::attachment::{Attachment, explain_unrestorable, require_no_dependents};
use crate::sqlserver::client::Client;
use crate::sqlserver::dialect::{SqlServerDialect, quote_text, render_object_id};

struct Index {
    name: String,
    is_primary_key: bool,
    is_unique_constraint: bool,
    is_unique: bool,
    /// As in `sys.indexes.type_desc`, such as `NONCLUSTERED COLUMNSTORE`.
    layout: String,
    /// Quoted, and with their direction.
    key: Vec<String>,
    included: Vec<String>,
    filter: Option<String>,
    compression: Option<String>,
    /// Those of the key and the included ones.
    columns: Vec<String>,
}

impl Index {
    /// `rows` has one row for each column of the index.
    fn from_records(rows: &[Record]) -> Self {
        let first = &rows[0];
        let quote = |row: &Record| SqlServerDialect.quote_identifier(row.get_text(7));
        let key = rows.iter().filter(|row| row.get_text(8) != "0");
        Self {
            name: first.get_text(0).to_owned(),
            is_primary_key: first.is_true(1),
            is_unique_constraint: first.is_true(2),
            is_unique: first.is_true(3),
            layout: first.get_text(4).to_owned(),
            filter: first.get_optional(5).map(str::to_owned),
            compression: first.get_optional(6).map(str::to_owned),
            key: key.map(|row| quote(row) + if row.is_true(9) { " DESC" } else { "" }).collect(),
            included: rows.iter().filter(|row| row.is_true(10)).map(quote).collect(),
            columns: rows.iter().map(|row| row.get_text(7).to_owned()).collect(),
        }
    }

    fn is_constraint(&self) -> bool {
        self.is_primary_key || self.is_unique_constraint
    }

    fn has_column(&self, name: &str) -> bool {
        self.columns.iter().any(|column| column == name)
            || self.filter.as_ref().is_some_and(|filter| filter.contains(&SqlServerDialect.quote_identifier(name)))
    }

    fn render_drop(&self, table: &TableName) -> String {
        let table = SqlServerDialect.render_table_name(table);
        let name = SqlServerDialect.quote_identifier(&self.name);
        match self.is_constraint() {
            true => format!("ALTER TABLE {table} DROP CONSTRAINT {name}"),
            false => format!("DROP INDEX {name} ON {table}"),
        }
    }

    fn to_attachment(&self, table: &TableName) -> Attachment {
        let table = SqlServerDialect.render_table_name(table);
        let name = SqlServerDialect.quote_identifier(&self.name);
        let layout = &self.layout;
        let key = self.key.join(", ");
        let included = self.included.join(", ");
        let unique = if self.is_unique { "UNIQUE " } else { "" };
        let mut sql = match layout.as_str() {
            _ if self.is_primary_key => {
                format!("ALTER TABLE {table} ADD CONSTRAINT {name} PRIMARY KEY {layout} ({key})")
            }
            _ if self.is_unique_constraint => {
                format!("ALTER TABLE {table} ADD CONSTRAINT {name} UNIQUE {layout} ({key})")
            }
            "CLUSTERED COLUMNSTORE" => format!("CREATE {layout} INDEX {name} ON {table}"),
            "NONCLUSTERED COLUMNSTORE" => format!("CREATE {layout} INDEX {name} ON {table} ({included})"),
            _ if included.is_empty() => format!("CREATE {unique}{layout} INDEX {name} ON {table} ({key})"),
            _ => format!("CREATE {unique}{layout} INDEX {name} ON {table} ({key}) INCLUDE ({included})"),
        };
        sql.extend(self.filter.iter().map(|filter| format!(" WHERE {filter}")));
        sql.extend(self.compression.iter().map(|compression| format!(" WITH (DATA_COMPRESSION = {compression})")));
        Attachment { label: format!("index {}", self.name), create_sql: sql, columns: self.columns.clone() }
    }
}

/// Rowstore and columnstore indexes, the clustered one first.
fn read_indexes(client: &mut Client, table: &TableName) -> Result<Vec<Index>> {
    let rows = client.query(&format!(
        "SELECT i.name, i.is_primary_key, i.is_unique_constraint, i.is_unique, i.type_desc, i.filter_definition,
                (SELECT MAX(p.data_compression_desc) FROM sys.partitions p
                 WHERE p.object_id = i.object_id AND p.index_id = i.index_id AND p.data_compression_desc IN ('ROW', 'PAGE')),
                COL_NAME(i.object_id, k.column_id), k.key_ordinal, k.is_descending_key, k.is_included_column
         FROM sys.indexes i JOIN sys.index_columns k ON k.object_id = i.object_id AND k.index_id = i.index_id
         WHERE i.object_id = {} AND i.type IN (1, 2, 5, 6) AND i.is_hypothetical = 0
         ORDER BY i.index_id, k.key_ordinal, k.index_column_id",
        render_object_id(table)
    ))?;
    Ok(rows.chunk_by(|a, b| a.get_text(0) == b.get_text(0)).map(Index::from_records).collect())
}

/// The server changes no column that is in an index. Returns the statements that drop those indexes, and the indexes.
/// A user's clustered index or constraint decides how the table is stored or referenced, so it is not dropped.
pub fn read_column_indexes(
    client: &mut Client,
    table: &TableName,
    column: &Column,
) -> Result<(Vec<String>, Vec<Attachment>)> {
    let mut indexes = read_indexes(client, table)?;
    indexes.retain(|index| {
        let is_secondary = index.layout.starts_with("NONCLUSTERED") && !index.is_constraint();
        index.has_column(&column.name) && (is_own_index(table, &index.name) || is_secondary)
    });
    // A unique index allows one NULL, and each member that `if_null` names has NULL in its key.
    for index in indexes.iter_mut().filter(|index| is_own_index(table, &index.name) && column.nullable) {
        index.is_unique = false;
    }
    // The other indexes are built upon the clustered one, so that goes last.
    let drops = indexes.iter().rev().map(|index| index.render_drop(table)).collect();
    Ok((drops, indexes.iter().map(|index| index.to_attachment(table)).collect()))
}

/// The user's indexes and the permissions of a table that is about to be replaced.
pub fn read_attachments(client: &mut Client, table: &TableName) -> Result<Vec<Attachment>> {
    let indexes = read_indexes(client, table)?;
    let mut attachments: Vec<_> = indexes
        .iter()
        .filter(|index| !is_own_index(table, &index.name))
        .map(|index| index.to_attachment(table))
        .collect();
    // A DENY on the table would remove earlier grants on its columns, so those come last.
    let rows = client.query(&format!(
        "SELECT p.state, p.permission_name, g.name, COL_NAME(p.major_id, p.minor_id)
         FROM sys.database_permissions p JOIN sys.database_principals g ON g.principal_id = p.grantee_principal_id
         WHERE p.class = 1 AND p.major_id = {} ORDER BY p.minor_id",
        render_object_id(table)
    ))?;
    for row in rows {
        let (verb, option) = match row.get_text(0) {
            "D" => ("DENY", ""),
            "R" => ("REVOKE", ""),
            "W" => ("GRANT", " WITH GRANT OPTION"),
            _ => ("GRANT", ""),
        };
        let columns = Vec::from_iter(row.get_optional(3).map(str::to_owned));
        let column_list = join_list(&columns, |name| format!(" ({})", SqlServerDialect.quote_identifier(name)));
        let (permission, grantee) = (row.get_text(1), SqlServerDialect.quote_identifier(row.get_text(2)));
        let create_sql = format!(
            "{verb} {permission} ON {}{column_list} TO {grantee}{option}",
            SqlServerDialect.render_table_name(table)
        );
        attachments.push(Attachment { label: format!("the {verb} to {grantee}"), create_sql, columns });
    }
    Ok(attachments)
}

/// The CHECK constraints of a table that is about to be replaced.
pub fn read_check_constraints(client: &mut Client, table: &Table) -> Result<Vec<Attachment>> {
    let rows = client.query(&format!(
        "SELECT name, definition, is_disabled FROM sys.check_constraints WHERE parent_object_id = {} ORDER BY name",
        render_object_id(&table.name)
    ))?;
    let alter_table = format!("ALTER TABLE {}", SqlServerDialect.render_table_name(&table.name));
    let build_attachment = |row: &Record| {
        let (name, condition) = (SqlServerDialect.quote_identifier(row.get_text(0)), row.get_text(1));
        let add_constraint = format!("ADD CONSTRAINT {name} CHECK {condition}");
        let create_sql = match row.is_true(2) {
            true => format!("{alter_table} WITH NOCHECK {add_constraint}; {alter_table} NOCHECK CONSTRAINT {name}"),
            false => format!("{alter_table} {add_constraint}"),
        };
        // The catalog quotes each column in a definition.
        let columns = table.columns.iter().map(|column| column.name.as_str());
        let columns = columns.filter(|name| condition.contains(&SqlServerDialect.quote_identifier(name)));
        let columns = columns.map(str::to_owned).collect();
        Attachment { label: format!("constraint {}", row.get_text(0)), create_sql, columns }
    };
    Ok(rows.iter().map(build_attachment).collect())
}

/// Fails if `table` has a trigger, or a foreign key in either direction. Those would act on half-replaced tables.
pub fn require_no_triggers_or_foreign_keys(client: &mut Client, table: &TableName) -> Result<()> {
    let id = render_object_id(table);
    let rows = client.query(&format!(
        "SELECT 'trigger', name FROM sys.triggers WHERE parent_id = {id} UNION ALL
         SELECT 'foreign key', name FROM sys.foreign_keys WHERE parent_object_id = {id} OR referenced_object_id = {id}"
    ))?;
    require_no_dependents(rows.iter().map(|row| format!("the {} {}", row.get_text(0), row.get_text(1))))
}

/// The views that read `table` and meet `condition` on `d`. Only `db_owner` may read the dependencies.
fn read_views(client: &mut Client, table: &TableName, condition: &str) -> Result<Vec<TableName>> {
    if !client.query_row("SELECT IS_MEMBER('db_owner')")?.is_true(0) {
        return Ok(Vec::new());
    }
    let rows = client.query(&format!(
        "SELECT DISTINCT OBJECT_SCHEMA_NAME(v.object_id), v.name
         FROM sys.sql_expression_dependencies d JOIN sys.views v ON v.object_id = d.referencing_id
         WHERE d.referenced_id = {} AND {condition} ORDER BY 1, 2",
        render_object_id(table)
    ))?;
    Ok(rows.iter().map(|row| TableName::new(row.get_text(0), row.get_text(1))).collect())
}

/// Fails if a view with SCHEMABINDING reads `column`, or with `None` the table.
pub fn require_no_bound_views(client: &mut Client, table: &TableName, column: Option<&str>) -> Result<()> {
    let mut condition = "d.is_schema_bound_reference = 1".to_owned();
    condition.extend(
        column.map(|name| format!(" AND COL_NAME(d.referenced_id, d.referenced_minor_id) = {}", quote_text(name))),
    );
    let views = read_views(client, table, &condition)?;
    if views.is_empty() {
        return Ok(());
    }
    let change = column.map_or("the table cannot be replaced".to_owned(), |name| format!("`{name}` cannot be widened"));
    Err(Error::setup(
        format!("{change}, because it is used by the schema-bound view {}", join_list(&views, TableName::to_string)),
        "drop the view, run again, and then create it again",
    ))
}

/// A view keeps the types and the positions that its table's columns had, until it is refreshed.
pub fn refresh_views(client: &mut Client, table: &TableName) -> Result<()> {
    for view in read_views(client, table, "d.is_schema_bound_reference = 0")? {
        let refresh = format!("EXEC sp_refreshview {}", quote_text(&SqlServerDialect.render_table_name(&view)));
        client.execute(&refresh).map_err(|error| explain_unrestorable(&format!("view {view}"), error))?;
        refresh_views(client, &view)?;
    }
    Ok(())
}
