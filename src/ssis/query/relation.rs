//! The rows at one output of a data flow, as the clauses of a SELECT.

use std::collections::HashSet;

use indexmap::IndexMap;
use nightload_connectors::sqlserver::client::SqlServerDialect;
use nightload_core::sql::Dialect;

use super::scalar::Scalar;

#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Sql(Scalar),
    /// The time at which the package runs.
    LoadTime,
    /// Read from the table that is being loaded: the name of its column, or empty if computed from one.
    Stored(String),
    /// The reason that it has no translation.
    Unsupported(String),
}

/// The columns of a data flow, by lineage id.
pub type Values = IndexMap<String, Value>;

#[derive(Clone, Default)]
pub struct Relation {
    /// A table with its alias, then its joins.
    pub from: Vec<String>,
    pub filters: Vec<String>,
    pub values: Values,
    /// The rows are those of the table that is being loaded.
    pub is_stored: bool,
    /// The rows are those for which a Slowly Changing Dimension opens a version.
    pub is_new_version: bool,
}

pub fn quote_identifier(name: &str) -> String {
    SqlServerDialect.quote_identifier(name)
}

/// `query` as a subquery.
pub fn parenthesize_query(query: &str) -> String {
    // Indentation must not change a constant or a name that has a line break.
    let is_quoted_across_lines =
        |line: &str| line.matches('\'').count() % 2 == 1 || line.matches('[').count() > line.matches(']').count();
    if query.lines().any(is_quoted_across_lines) {
        return format!("(\n{query}\n)");
    }
    format!("(\n  {}\n)", query.replace('\n', "\n  "))
}

/// A column name for each of `lineage_ids`, which end in `.Columns[name]`. No two are equal.
pub fn build_column_names<'a>(lineage_ids: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    let mut used_names = HashSet::new();
    let mut names = Vec::new();
    for lineage_id in lineage_ids {
        let stem =
            lineage_id.rsplit_once(".Columns[").and_then(|(_, name)| name.strip_suffix(']')).unwrap_or(lineage_id);
        let mut name = stem.to_owned();
        while !used_names.insert(name.to_lowercase()) {
            name.push('_');
        }
        names.push(name);
    }
    names
}

impl Relation {
    pub fn get_value(&self, lineage_id: &str) -> Value {
        let unknown = || Value::Unsupported("the package does not define the column".to_owned());
        self.values.get(lineage_id).cloned().unwrap_or_else(unknown)
    }

    /// `columns` are pairs of a name and its SQL.
    pub fn render_select(&self, columns: &[(String, String)]) -> String {
        let items: Vec<_> =
            columns.iter().map(|(name, sql)| format!("  {sql} AS {}", quote_identifier(name))).collect();
        let select = format!("SELECT\n{}\nFROM {}", items.join(",\n"), self.from.join("\n"));
        if self.filters.is_empty() { select } else { format!("{select}\nWHERE {}", self.filters.join("\n  AND ")) }
    }

    /// The same rows and values, read from a derived table. `suffix` follows its WHERE clause.
    pub fn into_derived_table(self, alias: &str, suffix: &str) -> Self {
        let mut values = self.values.clone();
        let names = build_column_names(self.values.keys());
        let mut columns = Vec::new();
        for (name, value) in names.into_iter().zip(values.values_mut()) {
            let Value::Sql(scalar) = value else { continue };
            let sql = std::mem::replace(&mut scalar.sql, format!("{alias}.{}", quote_identifier(&name)));
            columns.push((name, sql));
        }
        let query = self.render_select(&columns) + suffix;
        Self { from: vec![format!("{} AS {alias}", parenthesize_query(&query))], filters: Vec::new(), values, ..self }
    }

    /// Whether it is one table whose columns are read unchanged, so that an outer join needs no derived table.
    pub fn is_plain_scan(&self) -> bool {
        let is_column = |value: &Value| match value {
            Value::Sql(scalar) => scalar.sql.starts_with(char::is_lowercase) && scalar.sql.ends_with(']'),
            _ => true,
        };
        self.from.len() == 1 && self.filters.is_empty() && self.values.values().all(is_column)
    }
}
