//! The SQL syntax that differs between databases. The defaults are standard SQL.

use super::{Capabilities, ExactSum, Expr, IndexKind, Renderer, RowMatch, RowRange, Statement, TypeRules, try_join};
use crate::model::{CaseSensitivity, Column, TableName, TextComparison, Value, name};
use crate::{Error, Result};

pub trait Dialect: Sync + TypeRules {
    /// Matches `Column::engine`.
    fn engine(&self) -> &'static str;

    fn get_capabilities(&self) -> Capabilities;

    fn parser(&self) -> Box<dyn sqlparser::dialect::Dialect>;

    /// The closest column of this database that loses nothing of `source`: nullable, with no default,
    /// and just as the catalog would describe it afterwards. An `indexed` column must be fit for an index.
    fn map_column(&self, source: &Column, indexed: bool) -> Column;

    /// A constant that has the type of `column`, also when it is NULL.
    fn render_literal(&self, value: Value<'_>, column: &Column) -> Result<String>;

    /// A condition that is true if two values of `column` are not exactly the same, and never unknown.
    fn render_is_distinct(&self, left: &str, right: &str, column: &Column) -> String;

    /// SQL for `Expr::RowHash`, given each value's SQL.
    fn render_row_hash(&self, values: &[(String, &Column)]) -> String;

    /// A date or time as a UTC instant, given SQL for the seconds to add to it: "0" if it has a zone of its own.
    fn render_to_utc(&self, local: &str, seconds: &str) -> String;

    /// The SQL for any statement but `Load`.
    fn render_statement(&self, statement: &Statement) -> Result<String>;

    fn quote_identifier(&self, name: &str) -> String {
        name::double_quote(name)
    }

    /// Whether two columns of one table can have names that differ only in letter case.
    fn ignores_case_in_names(&self) -> bool {
        true
    }

    /// A constant for a column of `Type::Bool`.
    fn render_boolean(&self, value: bool) -> &'static str {
        if value { "1" } else { "0" }
    }

    /// Refuses a name that the database would shorten or cannot have.
    fn validate_identifier(&self, name: &str) -> Result<()>;

    fn render_table_name(&self, table: &TableName) -> String {
        match &table.schema {
            Some(schema) => format!("{}.{}", self.quote_identifier(schema), self.quote_identifier(&table.name)),
            None => self.quote_identifier(&table.name),
        }
    }

    /// `text` without the differences that `fold` ignores.
    fn render_normalized_text(&self, text: &str, fold: TextComparison) -> String {
        let text = if fold.trailing_spaces { format!("RTRIM({text})") } else { text.to_owned() };
        if fold.case == CaseSensitivity::Exact { text } else { format!("LOWER({text})") }
    }

    /// `value`, which is of the column `from`, in a form that `=` compares with `key` by that column's rules.
    fn render_collated(&self, value: String, _from: &Column, _key: &Column) -> String {
        value
    }

    /// A condition that is true for equal values and for two NULLs. A join on it can use an index or a hash table.
    fn render_null_safe_equality(&self, left: &str, right: &str) -> String {
        format!("({left} = {right} OR {left} IS NULL AND {right} IS NULL)")
    }

    /// What an index must have for `render_null_safe_equality` to use it.
    fn render_null_safe_key(&self, value: &str) -> String {
        value.to_owned()
    }

    /// SQL for `Expr::BoundedText`.
    fn render_bounded_text(&self, text: &str) -> String {
        text.to_owned()
    }

    /// The clause that follows ORDER BY.
    fn render_row_range(&self, range: RowRange) -> String {
        format!("OFFSET {} ROWS FETCH NEXT {} ROWS ONLY", range.offset, range.count)
    }

    /// The end of a query with `Select::prevents_inlining`; empty if the planner needs none.
    fn get_inlining_barrier(&self) -> &'static str {
        ""
    }

    /// Whether the rows that a table has take no space or time for a column that is added with a constant default.
    fn adds_columns_lazily(&self) -> bool {
        false
    }

    /// Whether a floating-point column keeps -0 apart from 0, as `render_is_distinct` then does.
    fn has_signed_zero(&self) -> bool {
        false
    }

    /// The number of bytes that `text` is stored in.
    fn render_byte_length(&self, text: &str) -> String {
        format!("OCTET_LENGTH({text})")
    }

    /// Whether rows are found, and read in order, through indexes.
    fn has_indexes(&self) -> bool {
        true
    }

    /// The bytes of text that an index entry can hold beside its other parts; `None` if there is no limit.
    fn get_max_index_text_bytes(&self) -> Option<u32> {
        None
    }

    /// Corrects what the parser library has printed in a form that the database does not accept.
    fn render_user_sql(&self, sql: &str) -> String {
        sql.to_owned()
    }

    /// The aggregate that counts rows, with a result of 64 bits.
    fn render_row_count(&self) -> &'static str {
        "COUNT(*)"
    }

    /// Whether a common table expression can refer to itself without the keyword RECURSIVE.
    fn infers_recursion(&self) -> bool {
        false
    }

    /// `None` unless sums of the type of `value` are exact, so that they can be kept by adding and subtracting.
    fn plan_exact_sum(&self, _value: &Column) -> Option<ExactSum> {
        None
    }

    /// The name that an identifier without quotes stands for.
    fn fold_identifier(&self, unquoted: &str) -> String {
        unquoted.to_owned()
    }

    /// Whether an alias of the select list hides a column of the same name, in every clause of its query.
    fn prefers_select_aliases(&self) -> bool {
        false
    }

    /// Whether an index on a plain column serves `render_null_safe_equality`.
    fn indexes_null_safe_equality(&self) -> bool {
        true
    }

    /// Whether a join takes 0 for -0, and NaN for NaN.
    fn compares_floats_by_value(&self) -> bool {
        true
    }

    /// A query for the indexes of `table` that contain `column`, as `index_name` and `drop_statement`.
    /// `None` if the database has no indexes.
    fn select_index_drops(&self, table: &TableName, column: &str) -> Option<String>;

    /// A time in the form in which the database compares it correctly.
    fn render_comparable_time(&self, time: &str) -> String {
        time.to_owned()
    }

    /// `value`, which is of `column`, in a type that has equality.
    fn render_comparable_value(&self, value: String, _column: &Column) -> String {
        value
    }

    /// The date in UTC of a result of `render_to_utc`; NULL for an infinite time.
    fn render_utc_date(&self, instant: &str) -> String {
        format!("CAST({instant} AS date)")
    }

    /// Makes a user's expression fail where the database would give a wrong value instead.
    fn guard_expression(&self, _expression: &mut sqlparser::ast::Expr) {}

    /// Whether an update is stored as a delete and an insert, each statement scans its table, and no trigger or foreign
    /// key can tell an update from those two. Rows are then replaced whole, by few statements.
    fn is_append_only(&self) -> bool {
        false
    }

    /// The number of rows that can be copied in the time that renaming one of `table_count` tables takes.
    fn estimate_rename_cost(&self, _table_count: usize) -> u64 {
        0
    }

    /// Whether the database finds a correlated `MIN`, and each side of an `OR` in a join, through an index. If so, one
    /// version of a key can be found without reading the others.
    fn seeks_versions(&self) -> bool {
        false
    }

    /// An inner join in which the left side drives.
    fn get_driving_join_keyword(&self) -> &'static str {
        "JOIN"
    }

    /// What follows a column's type to have the database number the rows.
    fn get_identity_clause(&self) -> &'static str {
        "GENERATED BY DEFAULT AS IDENTITY"
    }

    /// What follows DEFAULT, given `Column::default`.
    fn render_default(&self, default: &str) -> String {
        default.to_owned()
    }

    fn render_column_definition(&self, column: &Column) -> String {
        let mut sql = format!("{} {}", self.quote_identifier(&column.name), column.native);
        sql.extend(column.collation.iter().map(|collation| format!(" COLLATE {collation}")));
        sql.extend(column.identity.then(|| format!(" {}", self.get_identity_clause())));
        sql.extend(column.default.iter().map(|default| format!(" DEFAULT {}", self.render_default(default))));
        sql + if column.nullable { " NULL" } else { " NOT NULL" }
    }
}

pub fn join_list<T>(items: impl IntoIterator<Item = T>, spell: impl FnMut(T) -> String) -> String {
    items.into_iter().map(spell).collect::<Vec<_>>().join(", ")
}

pub fn join_and(conditions: impl IntoIterator<Item = String>) -> String {
    combine(conditions.into_iter().collect(), "AND", "1 = 1")
}

pub fn join_or(conditions: impl IntoIterator<Item = String>) -> String {
    format!("({})", combine(conditions.into_iter().collect(), "OR", "1 = 0"))
}

/// Long lists are grouped, since parsers limit the depth of an expression.
fn combine(parts: Vec<String>, operator: &str, empty: &str) -> String {
    const GROUP: usize = 32;
    let glue = format!(" {operator} ");
    match parts.len() {
        0 => empty.to_owned(),
        1..=GROUP => parts.join(&glue),
        _ => combine(parts.chunks(GROUP).map(|group| format!("({})", group.join(&glue))).collect(), operator, empty),
    }
}

pub fn render_column_list(dialect: &dyn Dialect, columns: &[Column]) -> String {
    join_list(columns, |column| dialect.quote_identifier(&column.name))
}
/// The WHERE clause of an update or delete.
pub fn render_where_clause(dialect: &dyn Dialect, from: Option<&RowMatch>, filter: &Expr) -> Result<String> {
    let matches = from.iter().flat_map(|from| &from.on).map(|(target, source)| target.clone().eq(source.clone()));
    Renderer(dialect).render_expr(&Expr::all(matches).and(filter.clone()))
}

/// The SET clause of an update.
pub fn render_assignments(dialect: &dyn Dialect, set: &[(String, Expr)]) -> Result<String> {
    try_join(set, ", ", |(column, value)| {
        Ok(format!("{} = {}", dialect.quote_identifier(column), Renderer(dialect).render_expr(value)?))
    })
}

/// A statement as the standard, PostgreSQL and SQLite have it; dialects fall back on this.
pub fn render_standard_statement(dialect: &dyn Dialect, statement: &Statement) -> Result<String> {
    let renderer = Renderer(dialect);
    let render_matched_rows = |keyword: &str, from: &Option<RowMatch>| match from {
        Some(from) => renderer.render_relation(&from.relation).map(|relation| format!(" {keyword} {relation} AS s")),
        None => Ok(String::new()),
    };
    let named = |table| dialect.render_table_name(table);
    Ok(match statement {
        Statement::CreateSchema(schema) => format!("CREATE SCHEMA IF NOT EXISTS {}", dialect.quote_identifier(schema)),
        Statement::CreateTable { table, columns, .. } => {
            format!(
                "CREATE TABLE {} ({})",
                named(table),
                join_list(columns, |column| dialect.render_column_definition(column))
            )
        }
        Statement::CreateIndex { table, name, parts, kind } => {
            let (table, name, parts) = (named(table), dialect.quote_identifier(name), renderer.render_list(parts)?);
            match kind {
                IndexKind::Primary => format!("ALTER TABLE {table} ADD CONSTRAINT {name} PRIMARY KEY ({parts})"),
                IndexKind::Unique => format!("CREATE UNIQUE INDEX {name} ON {table} ({parts})"),
                IndexKind::Plain | IndexKind::Clustered | IndexKind::Declared => {
                    format!("CREATE INDEX {name} ON {table} ({parts})")
                }
            }
        }
        Statement::DropIndex { table, name } => format!("DROP INDEX IF EXISTS {}", named(&table.with_name(name))),
        Statement::AddColumn { table, column, .. } => {
            format!("ALTER TABLE {} ADD {}", named(table), dialect.render_column_definition(column))
        }
        Statement::RenameTable { table, to, .. } => {
            format!("ALTER TABLE {} RENAME TO {}", named(table), dialect.quote_identifier(to))
        }
        Statement::DropTable { table, .. } => format!("DROP TABLE IF EXISTS {}", named(table)),
        Statement::Analyze(table) => format!("ANALYZE {}", named(table)),
        Statement::Insert { table, columns, query, .. } | Statement::BulkInsert { table, columns, query, .. } => {
            format!(
                "INSERT INTO {} ({}) {}",
                named(table),
                render_column_list(dialect, columns),
                renderer.render_query(query)?
            )
        }
        Statement::Update { table, from, set, filter } => format!(
            "UPDATE {} AS t SET {}{} WHERE {}",
            named(table),
            render_assignments(dialect, set)?,
            render_matched_rows("FROM", from)?,
            render_where_clause(dialect, from.as_ref(), filter)?,
        ),
        Statement::Delete { table, from, filter } => format!(
            "DELETE FROM {} AS t{} WHERE {}",
            named(table),
            render_matched_rows("USING", from)?,
            render_where_clause(dialect, from.as_ref(), filter)?,
        ),
        Statement::Count { rows, .. } => format!("SELECT COUNT(*) FROM {}", renderer.render_from(rows)?),
        Statement::Hook(sql) => sql.clone(),
        Statement::CreateTemporaryTable { table, .. }
        | Statement::AlterColumn { table, .. }
        | Statement::BulkLoad { table, .. } => {
            return Err(Error::failed(format!("{} has no SQL for this step on {table}", dialect.engine())));
        }
    })
}
