//! Reads foreign keys, and which of their actions the binary log lacks.
//!
//! Invariant: a key whose actions cannot be read is an error, never a key without actions.

use hashbrown::HashMap;
use nightload_core::model::{Cascade, ForeignKey, ReferentialAction, TableName};
use nightload_core::sql::Dialect;
use nightload_core::{Error, Result};

use super::catalog::{TableMap, query_by_schema};
use super::connection::Mysql;
use crate::mysql::dialect::{MysqlDialect, quote_identifier};

pub fn read_foreign_keys(mysql: &mut Mysql, names: &[TableName], tables: &mut TableMap) -> Result<()> {
    let columns =
        "CONSTRAINT_NAME, COLUMN_NAME, REFERENCED_TABLE_SCHEMA, REFERENCED_TABLE_NAME, REFERENCED_COLUMN_NAME";
    let order = "CAST(TABLE_NAME AS BINARY), 3, ORDINAL_POSITION";
    let mut rows = query_by_schema(mysql, "KEY_COLUMN_USAGE", columns, order, names)?;
    rows.retain(|(name, row)| row.get_optional(3).is_some() && tables.contains_key(name));
    let mut children: Vec<_> = rows.iter().map(|(name, _)| name).filter(|_| !mysql.logs_cascades).collect();
    children.dedup();
    let definitions = read_definitions(mysql, &children)?;

    for parts in rows.chunk_by(|left, right| left.0 == right.0 && left.1.get_text(0) == right.1.get_text(0)) {
        let (name, first_part) = &parts[0];
        let Some(table) = tables.get_mut(name) else { continue };
        let list_names = |index| parts.iter().map(|(_, part)| part.get_text(index).to_owned()).collect();
        let foreign_key = ForeignKey {
            columns: list_names(1),
            parent: TableName::new(first_part.get_text(2), first_part.get_text(3)),
            parent_columns: list_names(4),
        };
        if let Some(definition) = definitions.get(name) {
            let constraint = first_part.get_text(0);
            let (on_delete, on_update) = parse_actions(definition, constraint).ok_or_else(|| {
                Error::transient(format!("the definition of {name} lacks its foreign key `{constraint}`"))
            })?;
            if on_delete.is_some() || on_update.is_some() {
                table.unlogged_cascades.push(Cascade { foreign_key: foreign_key.clone(), on_delete, on_update });
            }
        }
        table.foreign_keys.push(foreign_key);
    }
    Ok(())
}

/// MariaDB hides `REFERENTIAL_CONSTRAINTS` from a login that may only SELECT, so the actions come from this text.
fn read_definitions(mysql: &mut Mysql, names: &[&TableName]) -> Result<HashMap<TableName, String>> {
    if names.is_empty() {
        return Ok(HashMap::new());
    }
    let build_statement = |name: &&TableName| format!("SHOW CREATE TABLE {};", MysqlDialect.render_table_name(name));
    let rows = mysql.query(&names.iter().map(build_statement).collect::<String>())?;
    Ok(names.iter().zip(rows).map(|(name, row)| ((*name).clone(), row.get_text(1).to_owned())).collect())
}

/// The actions on delete and on update of `constraint`, in the output of `SHOW CREATE TABLE`.
fn parse_actions(definition: &str, constraint: &str) -> Option<(Option<ReferentialAction>, Option<ReferentialAction>)> {
    let (_, rest) = definition.split_once(&format!("\n  CONSTRAINT {} FOREIGN KEY ", quote_identifier(constraint)))?;
    let unquoted = lazy_regex::regex_replace_all!("`[^`]*`", rest, "");
    let clause = unquoted.lines().next()?;
    let find_action = |event: &str| {
        let actions = [("CASCADE", ReferentialAction::Cascade), ("SET NULL", ReferentialAction::SetNull)];
        let is_declared = |(keyword, _): &(&str, _)| clause.contains(&format!("ON {event} {keyword}"));
        actions.into_iter().find(is_declared).map(|(_, action)| action)
    };
    Some((find_action("DELETE"), find_action("UPDATE")))
}
