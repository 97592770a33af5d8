//! Renders SQL for SQLite, and maps its declared types.
//!
//! Invariant: a mapped column's type affinity never loses digits of a value.

use nightload_core::model::{Cell, Column, FLOAT_DIGITS, TableName, Type, Value};
use nightload_core::sql::{
    Capabilities, ColumnLimits, Dialect, ExactSum, Expr, IndexKind, Renderer, RowMatch, RowRange, Statement, join_list,
    render_standard_statement, render_where_clause, try_join,
};
use nightload_core::{Error, Result};

/// Takes a time in any ISO form and seconds to add if it has no offset; gives UTC in a form that sorts.
pub const TIME_FUNCTION: &str = "nightload_utc";
/// A name with TEXT in it keeps SQLite from turning long numbers into floats.
const DECIMAL_TEXT_TYPE: &str = "DECIMAL_TEXT";

pub const SCHEMA: &str = "main";

pub struct SqliteDialect;

/// What a declared type is meant to hold. SQLite enforces no length or scale, so none is taken from it.
pub fn logical(declared: &str) -> Type {
    let declared = declared.to_uppercase();
    let contains_any = |words: &[&str]| words.iter().any(|word| declared.contains(word));
    match declared.split('(').next().unwrap_or_default().trim() {
        "BOOL" | "BOOLEAN" => Type::Bool,
        "DATE" => Type::Date,
        "TIME" => Type::Time(6),
        "DATETIME" | "TIMESTAMP" => Type::Timestamp(6),
        "TIMESTAMPTZ" => Type::INSTANT,
        "UUID" => Type::Uuid,
        "DECIMAL" | "NUMERIC" | "NUMBER" | "MONEY" => Type::Decimal(None),
        _ if contains_any(&["INT"]) => Type::Int64,
        _ if contains_any(&["CHAR", "CLOB", "TEXT"]) => Type::TEXT,
        _ if contains_any(&["BLOB"]) => Type::Bytes(None),
        _ if contains_any(&["REAL", "FLOA", "DOUB"]) => Type::Float64,
        _ => Type::Other,
    }
}

pub fn is_stored_as_decimal_text(ty: Type) -> bool {
    render_declared_type(ty) == DECIMAL_TEXT_TYPE
}

fn render_declared_type(ty: Type) -> String {
    match ty {
        Type::Bool => "BOOLEAN",
        Type::Int16 | Type::Int32 | Type::Int64 => "INTEGER",
        Type::Float32 | Type::Float64 => "REAL",
        Type::Decimal(Some((precision @ ..=FLOAT_DIGITS, scale @ 0..=15))) => {
            return format!("DECIMAL({precision},{scale})");
        }
        Type::Decimal(_) => DECIMAL_TEXT_TYPE,
        Type::Text(_) | Type::Other => "TEXT",
        Type::Bytes(_) => "BLOB",
        Type::Date => "DATE",
        Type::Time(_) => "TIME",
        Type::Timestamp(_) => "TIMESTAMP",
        Type::Instant(_) => "TIMESTAMPTZ",
        Type::Uuid => "UUID",
    }
    .to_owned()
}

impl SqliteDialect {
    fn render_create_temporary_table(&self, table: &TableName, columns: &[Column], index: &[Expr]) -> Result<String> {
        let name = self.render_table_name(table);
        let definitions = join_list(columns, |column| self.render_column_definition(column));
        let create = format!("DROP TABLE IF EXISTS temp.{name}; CREATE TEMP TABLE {name} ({definitions})");
        if index.is_empty() {
            return Ok(create);
        }
        let index_name = self.quote_identifier(&format!("{}_index", table.name));
        Ok(format!("{create}; CREATE INDEX {index_name} ON {name} ({})", Renderer(self).render_list(index)?))
    }

    /// SQLite has no DELETE with a join.
    fn render_joined_delete(&self, table: &TableName, from: &RowMatch, filter: &Expr) -> Result<String> {
        let renderer = Renderer(self);
        let name = self.render_table_name(table);
        let source = renderer.render_relation(&from.relation)?;
        // IN never matches a NULL.
        if table.schema.is_none() || from.on.iter().any(|(target, _)| target.is_null_safe()) {
            let condition = render_where_clause(self, Some(from), filter)?;
            let join = if table.schema.is_none() { "JOIN" } else { self.get_driving_join_keyword() };
            return Ok(format!(
                "DELETE FROM {name} WHERE rowid IN (SELECT t.rowid FROM {source} AS s {join} {name} AS t ON {condition})"
            ));
        }
        let target_key = try_join(&from.on, ", ", |(target, _)| renderer.render_expr(target))?;
        let source_key = try_join(&from.on, ", ", |(_, source)| renderer.render_expr(source))?;
        let condition = render_where_clause(self, None, filter)?;
        Ok(format!(
            "DELETE FROM {name} AS t WHERE ({target_key}) IN (SELECT {source_key} FROM {source} AS s) AND {condition}"
        ))
    }
}

impl Dialect for SqliteDialect {
    fn engine(&self) -> &'static str {
        "SQLite"
    }

    /// SQLite parses its whole schema again for each rename.
    fn estimate_rename_cost(&self, table_count: usize) -> u64 {
        const ROWS_PER_TABLE: u64 = 10;
        ROWS_PER_TABLE * table_count as u64
    }

    fn get_capabilities(&self) -> Capabilities {
        Capabilities { hook_error: None, column_limits: Some(ColumnLimits { per_table: 2000, per_select_list: 2000 }) }
    }

    fn parser(&self) -> Box<dyn sqlparser::dialect::Dialect> {
        Box::new(sqlparser::dialect::SQLiteDialect {})
    }

    fn map_column(&self, source: &Column, _indexed: bool) -> Column {
        let column =
            Column { engine: self.engine(), is_dynamically_typed: true, ..Column::new(&source.name, source.ty) };
        if source.engine == self.engine() {
            // Outside a STRICT table, ANY would turn text into numbers.
            let native = if source.native.eq_ignore_ascii_case("ANY") { String::new() } else { source.native.clone() };
            return Column {
                native,
                collation: source.collation.clone(),
                text_comparison: source.text_comparison,
                ..column
            };
        }
        let native = render_declared_type(source.ty);
        Column { ty: logical(&native), native, ..column }
    }

    fn render_literal(&self, value: Value<'_>, column: &Column) -> Result<String> {
        let column = self.map_column(column, false);
        let mut cell = Vec::new();
        let stored = match value {
            Value::Null | Value::Int(_) | Value::Float(_) | Value::Text(_) | Value::Bytes(_) => value,
            _ => value.encode(&column, &mut cell).and_then(|()| Value::decode(Cell::Value(&cell), &column))?,
        };
        Ok(match stored {
            Value::Text(text) if text.contains('\0') => format!("CAST(x'{}' AS TEXT)", hex::encode(text)),
            Value::Text(text) => format!("'{}'", text.replace('\'', "''")),
            Value::Bytes(bytes) => format!("x'{}'", hex::encode(bytes)),
            Value::Float(number) if number.is_nan() => "'NaN'".to_owned(),
            Value::Float(number) if number.is_infinite() => format!("{}e999", number.signum()),
            _ => stored.to_string(),
        })
    }

    fn render_is_distinct(&self, left: &str, right: &str, column: &Column) -> String {
        let differs = format!("{left} IS NOT {right} COLLATE BINARY");
        if column.keeps_number_types() { format!("({differs} OR typeof({left}) <> typeof({right}))") } else { differs }
    }

    fn render_row_hash(&self, values: &[(String, &Column)]) -> String {
        super::row_hash::render_row_hash(values)
    }

    fn render_null_safe_equality(&self, left: &str, right: &str) -> String {
        format!("{left} IS {right}")
    }

    fn infers_recursion(&self) -> bool {
        true
    }

    fn render_row_range(&self, range: RowRange) -> String {
        format!("LIMIT {} OFFSET {}", range.count, range.offset)
    }

    fn plan_exact_sum(&self, value: &Column) -> Option<ExactSum> {
        value.ty.is_integer().then(super::exact_sum::plan_integer_sum)
    }

    fn render_to_utc(&self, local: &str, seconds: &str) -> String {
        format!("{TIME_FUNCTION}({local}, {seconds})")
    }

    fn seeks_versions(&self) -> bool {
        true
    }

    fn render_utc_date(&self, instant: &str) -> String {
        // `date` would round the last microseconds of a day up.
        format!("date(substr({instant}, 1, 10))")
    }

    fn render_collated(&self, value: String, from: &Column, key: &Column) -> String {
        if from.collation == key.collation {
            value
        } else {
            format!("{value} COLLATE {}", key.collation.as_deref().unwrap_or("BINARY"))
        }
    }

    fn render_comparable_time(&self, time: &str) -> String {
        self.render_to_utc(time, "0")
    }

    /// In double quotes, a name that is no column would silently read as a text constant.
    fn quote_identifier(&self, name: &str) -> String {
        format!("`{}`", name.replace('`', "``"))
    }

    fn validate_identifier(&self, _name: &str) -> Result<()> {
        Ok(())
    }

    /// Indexes and triggers cannot name a schema, and temporary names never clash with others.
    fn render_table_name(&self, table: &TableName) -> String {
        self.quote_identifier(&table.name)
    }

    fn get_driving_join_keyword(&self) -> &'static str {
        "CROSS JOIN"
    }

    fn get_identity_clause(&self) -> &'static str {
        "PRIMARY KEY AUTOINCREMENT"
    }

    /// The catalog leaves out the parentheses that a default needs unless it is one token.
    fn render_default(&self, default: &str) -> String {
        let is_token = lazy_regex::regex_is_match!(r#"^('([^']|'')*'|"[^"]*"|[-+]?[\w.]+)$"#, default);
        if is_token { default.to_owned() } else { format!("({default})") }
    }

    fn select_index_drops(&self, table: &TableName, column: &str) -> Option<String> {
        let quote_text = |text: &str| format!("'{}'", text.replace('\'', "''"));
        // The pragmas do not name the columns of an expression.
        Some(format!(
            "SELECT name AS index_name, format('DROP INDEX \"%w\"', name) AS drop_statement FROM sqlite_schema
             WHERE type = 'index' AND tbl_name = {} AND instr(substr(sql, instr(sql, '(')), {}) > 0",
            quote_text(&table.name),
            quote_text(&self.quote_identifier(column))
        ))
    }

    fn render_statement(&self, statement: &Statement) -> Result<String> {
        // A unary plus rules out an index on `s`, so that `s` drives and the cost follows the changes.
        let renderer = Renderer(self);
        let drive_from_source = |from: &RowMatch| -> Result<RowMatch> {
            let mut from = from.clone();
            for (_, source) in &mut from.on {
                let unindexed = Expr::Native(format!("+{}", renderer.render_atom(source)?));
                *source = if source.is_null_safe() { Expr::NullSafe(Box::new(unindexed)) } else { unindexed };
            }
            Ok(from)
        };
        Ok(match statement {
            Statement::CreateSchema(schema) if schema == SCHEMA => String::new(),
            Statement::CreateSchema(schema) => {
                return Err(Error::setup(
                    format!("SQLite has no schemas, so there can be no `{schema}`"),
                    "remove `schema` under [warehouse], and name each `target` without one",
                ));
            }
            Statement::CreateTemporaryTable { table, columns, index } => {
                self.render_create_temporary_table(table, columns, index)?
            }
            // A primary key cannot be added after the rows.
            Statement::CreateIndex { table, name, parts, kind: IndexKind::Primary } => {
                format!(
                    "CREATE UNIQUE INDEX {} ON {} ({})",
                    self.quote_identifier(name),
                    self.render_table_name(table),
                    renderer.render_list(parts)?
                )
            }
            // Statistics could make the planner scan tables that were small when they were taken.
            Statement::Analyze(_) => String::new(),
            Statement::Update { table, from: Some(from), set, filter } => render_standard_statement(
                self,
                &Statement::Update {
                    table: table.clone(),
                    from: Some(drive_from_source(from)?),
                    set: set.clone(),
                    filter: filter.clone(),
                },
            )?,
            Statement::Delete { table, from: Some(from), filter } => self.render_joined_delete(table, from, filter)?,
            _ => render_standard_statement(self, statement)?,
        })
    }
}
