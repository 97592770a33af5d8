//! The triggers that log a table's changes.
//!
//! They log the row as it stands after the write, not NEW: the application's own triggers may have changed it again
//! before ours fires. REPLACE removes conflicting rows without firing a delete trigger, so rows that a write conflicts
//! with are noted before it, and logged as deleted if they are gone after it. A key that no index keeps unique
//! gets one entry for all of its rows.

use std::convert::Infallible;
use std::ops::ControlFlow;

use nightload_core::connector::CapturedTable;
use nightload_core::model::Table;
use nightload_core::sql::{Dialect, join_and, join_list};
use nightload_core::{Error, Result};
use sqlparser::ast::{Expr, Statement, visit_expressions_mut};
use sqlparser::parser::Parser;

use super::change_table::{DELETE, DUPLICATE, INSERT, NOW, Names, UPDATE, slots};
use super::keyless::build_bodies;
use super::new_row::NewRow;
use crate::sqlite::client::{Sqlite, SqliteDialect};
use crate::sqlite::table_definition::TableDefinition;

pub struct Trigger {
    pub name: String,
    pub table: String,
    /// Its CREATE TRIGGER statement.
    pub sql: String,
}

/// Returns the triggers of `captured_table`, in the order of their names.
pub fn build_triggers(
    sqlite: &Sqlite,
    names: &Names,
    captured_table: &CapturedTable,
    layout: i64,
) -> Result<Vec<Trigger>> {
    let dialect = SqliteDialect;
    let (table, prefix) =
        (dialect.render_table_name(&captured_table.table.name), names.trigger_prefix(&captured_table.table.name.name));
    let define_trigger = |(event, body): (&str, String)| {
        let name = format!("{prefix}{}", event.replace(' ', "_").to_lowercase());
        let sql = format!("CREATE TRIGGER {name} {event} ON {table} BEGIN\n{body}END");
        Trigger { name, table: captured_table.table.name.name.clone(), sql }
    };
    if captured_table.key.is_empty() {
        return Ok(build_bodies(names, captured_table, layout, &conflicts(sqlite, captured_table)?)
            .map(define_trigger)
            .into());
    }
    let key: Vec<_> = captured_table.key.iter().map(|index| captured_table.columns[*index].name.as_str()).collect();
    let builder = BodyBuilder {
        names,
        captured_table,
        layout,
        table: &table,
        is_unique: captured_table.table.enforces_unique(&key),
        key: key.iter().map(|name| dialect.quote_identifier(name)).collect(),
    };
    let conflicts = conflicts(sqlite, captured_table)?;
    let is_old_row = builder.render_same_key("r", "OLD");
    let is_new_key = format!("NOT ({})", builder.render_same_key("NEW", "OLD"));
    let log_update =
        builder.render_old_key_log(&is_new_key) + &builder.render_new_key_log(&format!("{is_old_row} OR "));
    let bodies = [
        ("AFTER DELETE", builder.render_old_key_log("1")),
        ("AFTER INSERT", builder.render_new_key_log("")),
        ("AFTER UPDATE", log_update),
        ("BEFORE INSERT", builder.render_suspect_inserts(&conflicts, "")),
        ("BEFORE UPDATE", builder.render_suspect_inserts(&conflicts, &format!(" AND NOT ({is_old_row})"))),
    ];
    Ok(bodies.map(define_trigger).into())
}

/// Renders the statements of the triggers of a table with a key. `r` is a row of the table, and `s` a suspect.
struct BodyBuilder<'a> {
    names: &'a Names,
    captured_table: &'a CapturedTable,
    layout: i64,
    /// Quoted, like `key`.
    table: &'a str,
    key: Vec<String>,
    is_unique: bool,
}

impl BodyBuilder<'_> {
    fn render_same_key(&self, row: &str, other_row: &str) -> String {
        join_and(self.key.iter().map(|column| format!("{row}.{column} IS {other_row}.{column}")))
    }

    fn render_own_suspects(&self) -> String {
        format!("{} AS s WHERE s.layout = {}", self.names.suspects, self.layout)
    }

    /// The start of an INSERT into the change table, up to the values for `columns`.
    fn render_log_prefix(&self, columns: &str, operation: &str) -> String {
        let (changes, layout) = (&self.names.changes, self.layout);
        format!("INSERT INTO {changes} (layout, op, at, {columns}) SELECT {layout}, {operation}, {NOW},")
    }

    fn render_delete_prefix(&self) -> String {
        self.render_log_prefix(&slots(self.captured_table.key.iter().copied()), &DELETE.to_string())
    }

    fn render_suspect_inserts(&self, conflicts: &[String], extra_condition: &str) -> String {
        let Self { layout, table, key, .. } = self;
        let is_noted = join_and(key.iter().enumerate().map(|(index, column)| format!("s.v{index} IS +r.{column}")));
        let render_insert = |conflict| {
            format!(
                "INSERT INTO {} (layout, {}) SELECT {layout}, {} FROM {table} AS r WHERE {conflict}{extra_condition} \
                 AND NOT EXISTS (SELECT 1 FROM {} AND {is_noted});\n",
                self.names.suspects,
                slots(0..key.len()),
                key.join(", "),
                self.render_own_suspects()
            )
        };
        conflicts.iter().map(render_insert).collect()
    }

    /// Logs what is left of OLD's key. `has_left_key` is the condition that the written row no longer has that key.
    fn render_old_key_log(&self, has_left_key: &str) -> String {
        let rows = format!("{} AS r WHERE {}", self.table, self.render_same_key("r", "OLD"));
        if self.is_unique {
            let old_key = join_list(&self.key, |column| format!("OLD.{column}"));
            return format!("{} {old_key} WHERE NOT EXISTS (SELECT 1 FROM {rows});\n", self.render_delete_prefix());
        }
        let columns = &self.captured_table.columns;
        let values = join_list(columns.iter().enumerate(), |(index, column)| {
            let name = SqliteDialect.quote_identifier(&column.name);
            match self.captured_table.key.contains(&index) {
                true => format!("coalesce(r.{name}, OLD.{name}) AS v{index}"),
                false => format!("r.{name} AS v{index}"),
            }
        });
        let value_slots = slots(0..columns.len());
        let operation = format!("CASE row_count WHEN 0 THEN {DELETE} WHEN 1 THEN {UPDATE} ELSE {DUPLICATE} END");
        format!(
            "{} {value_slots} FROM (SELECT count(*) AS row_count, {values} FROM {rows} AND {has_left_key}) \
             WHERE {has_left_key};\n",
            self.render_log_prefix(&value_slots, &operation)
        )
    }

    /// Logs the suspects that are gone, and NEW's key. `update_condition` is empty, or ends with OR.
    fn render_new_key_log(&self, update_condition: &str) -> String {
        let Self { layout, table, key, .. } = self;
        let own_suspects = self.render_own_suspects();
        let is_suspect = join_and(key.iter().enumerate().map(|(index, column)| format!("r.{column} IS s.v{index}")));
        let (duplicate_case, grouping) = match self.is_unique {
            true => (String::new(), ""),
            false => (format!("WHEN count(*) > 1 THEN {DUPLICATE} "), " GROUP BY NULL"),
        };
        let operation = format!(
            "CASE {duplicate_case}WHEN {update_condition}EXISTS (SELECT 1 FROM {own_suspects} AND {is_suspect}) \
             THEN {UPDATE} ELSE {INSERT} END"
        );
        let columns = &self.captured_table.columns;
        format!(
            "{} {} FROM {own_suspects} AND NOT EXISTS (SELECT 1 FROM {table} AS r WHERE {is_suspect});\n\
             {} {} FROM {table} AS r WHERE {}{grouping};\nDELETE FROM {} WHERE layout = {layout};\n",
            self.render_delete_prefix(),
            slots(0..key.len()),
            self.render_log_prefix(&slots(0..columns.len()), &operation),
            join_list(columns, |column| format!("r.{}", SqliteDialect.quote_identifier(&column.name))),
            self.render_same_key("r", "NEW"),
            self.names.suspects
        )
    }
}

/// For each way in which rows must be unique, the condition that a row conflicts with NEW.
fn conflicts(sqlite: &Sqlite, captured_table: &CapturedTable) -> Result<Vec<String>> {
    let (dialect, table) = (SqliteDialect, &captured_table.table);
    let new_row = NewRow::new(sqlite, table);
    let mut conditions = Vec::new();
    // Given a table's name, `index_info` has rows only for a WITHOUT ROWID table.
    if sqlite.query("SELECT 1 FROM pragma_index_info(?1)", [&table.name.name])?.is_empty() {
        conditions.push("_rowid_ = NEW._rowid_".to_owned());
    }
    let indexes = sqlite.query(
        // Finding an index's SQL scans the schema, so only a partial index or one with an expression gets it.
        "SELECT i.name,
                CASE WHEN i.partial OR EXISTS (SELECT 1 FROM pragma_index_info(i.name) WHERE name IS NULL)
                     THEN (SELECT s.sql FROM sqlite_schema AS s WHERE s.name = i.name) END,
                i.partial
         FROM pragma_index_list(?1) AS i WHERE i.\"unique\" ORDER BY i.name",
        [&table.name.name],
    )?;
    for index in indexes {
        let parts = sqlite
            .query("SELECT name, coll FROM pragma_index_xinfo(?1) WHERE key ORDER BY seqno", [index.get_text(0)])?;
        let is_plain = !index.is_true(2) && parts.iter().all(|part| part.get_optional(0).is_some());
        let (expressions, filter) =
            if is_plain { Default::default() } else { parse_index(index.get_text(0), index.get_text(1))? };
        let mut comparisons = Vec::new();
        for (part_index, part) in parts.iter().enumerate() {
            let (old, new) = match (part.get_optional(0), expressions.get(part_index)) {
                (None, Some(expression)) => {
                    let guard = build_guard(sqlite, table, expression, filter.as_deref())?;
                    (expression.clone(), new_row.predict_expression(expression, guard.as_deref())?)
                }
                _ => (dialect.quote_identifier(part.get_text(0)), new_row.predict_column(part.get_text(0))?),
            };
            comparisons.push(format!("({old}) = {new} COLLATE {}", dialect.quote_identifier(part.get_text(1))));
        }
        conditions.push(join_and(comparisons.into_iter().chain(filter)));
    }
    Ok(conditions)
}

/// The condition under which SQLite itself evaluates an index's `expression` for a new row: the row has passed the CHECK
/// constraints, and meets the index's `filter`. A BEFORE trigger runs earlier, so it also sees rows that OR IGNORE skips.
fn build_guard(sqlite: &Sqlite, table: &Table, expression: &str, filter: Option<&str>) -> Result<Option<String>> {
    let indexed_sql = format!("{expression} {}", filter.unwrap_or_default()).to_lowercase();
    let mut rejections = String::new();
    if can_fail(&indexed_sql) {
        for check in TableDefinition::read(sqlite, &table.name)?.list_checks() {
            let check_sql = check.to_lowercase();
            let mut names = table.columns.iter().map(|column| column.name.to_lowercase());
            if names.any(|name| contains_word(&indexed_sql, &name) && contains_word(&check_sql, &name)) {
                rejections += &format!("WHEN NOT {} THEN 0 ", unqualify_check(check));
            }
        }
    }
    if rejections.is_empty() {
        return Ok(filter.map(str::to_owned));
    }
    Ok(Some(format!("CASE {rejections}ELSE {} END", filter.unwrap_or("1"))))
}

/// Whether `sql`, in lower case, uses a JSON operator or a function that is not known to accept every value.
fn can_fail(sql: &str) -> bool {
    const TOTAL_FUNCTIONS: [&str; 9] =
        ["coalesce", "ifnull", "length", "lower", "ltrim", "nullif", "rtrim", "trim", "upper"];
    let mut calls = lazy_regex::regex!(r"(\w+)\(").captures_iter(sql);
    sql.contains("->") || calls.any(|call| !TOTAL_FUNCTIONS.contains(&&call[1]))
}

fn contains_word(sql: &str, word: &str) -> bool {
    let is_word_part = |character: char| character.is_alphanumeric() || character == '_';
    sql.match_indices(word)
        .any(|(index, _)| !sql[..index].ends_with(is_word_part) && !sql[index + word.len()..].starts_with(is_word_part))
}

/// A condition that the parser does not accept is used verbatim: `setup` proves that the triggers compile.
fn unqualify_check(check: &str) -> String {
    let dialect = SqliteDialect.parser();
    let parsed = Parser::new(&*dialect).try_with_sql(check).and_then(|mut parser| parser.parse_expr());
    match parsed.map(|condition| (remove_qualifiers(condition.clone()), condition)) {
        Ok((unqualified, condition)) if unqualified != condition => unqualified.to_string(),
        _ => check.to_owned(),
    }
}

/// A filter may name its table, which has an alias in the triggers.
fn remove_qualifiers(mut filter: Expr) -> Expr {
    let ControlFlow::<Infallible>::Continue(()) = visit_expressions_mut(&mut filter, |part| {
        if let Expr::CompoundIdentifier(names) = part
            && let Some(column) = names.pop()
        {
            *part = Expr::Identifier(column);
        }
        ControlFlow::Continue(())
    });
    filter
}

/// An index's expressions and its filter.
fn parse_index(name: &str, sql: &str) -> Result<(Vec<String>, Option<String>)> {
    match Parser::parse_sql(&*SqliteDialect.parser(), sql).as_deref() {
        Ok([Statement::CreateIndex(index)]) => Ok((
            index.columns.iter().map(|part| part.column.expr.to_string()).collect(),
            index.predicate.clone().map(|filter| format!("({})", remove_qualifiers(filter))),
        )),
        _ => Err(Error::setup(
            format!("the unique index {name} cannot be read, so rows that REPLACE removes through it would be missed"),
            "set capture = \"full\" for its table",
        )),
    }
}
