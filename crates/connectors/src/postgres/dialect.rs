//! Renders SQL for PostgreSQL.
//!
//! Invariant: a literal has an explicit type, and a table name has a schema.

use nightload_core::model::{CaseSensitivity, Column, ConversionError, TableName, TextComparison, Type, Value};
use nightload_core::sql::{
    Capabilities, ColumnLimits, Dialect, ExactSum, Expr, IndexKind, Renderer, Statement, join_list, render_column_list,
    render_standard_statement,
};
use nightload_core::{Error, Result};

use super::types;

/// The engine of a column whose type exists only in its own database.
pub const LOCAL_TYPE: &str = "this PostgreSQL database";

/// Free space on each page allows heap-only tuple updates, which write to no index.
const FILL_FACTOR: u8 = 90;
const MAX_IDENTIFIER_BYTES: usize = 63;

pub struct PostgresDialect;

pub fn quote_text(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// NaN and the infinities, which have no scale, could not be subtracted again, so they are counted apart. The total's
/// trailing zeros follow from the scales of the current values, and not from those that have been subtracted.
fn plan_numeric_sum() -> ExactSum {
    let count_special =
        |text: &str| format!("CASE WHEN scale({{value}}) IS NULL AND CAST({{value}} AS text) = '{text}' THEN 1 END");
    let terms = vec![
        "CASE WHEN scale({value}) IS NOT NULL THEN {value} END".to_owned(),
        "scale({value})".to_owned(),
        "CASE WHEN scale({value}) > 0 THEN 1 END".to_owned(),
        count_special("NaN"),
        count_special("Infinity"),
        count_special("-Infinity"),
    ];
    let special = "CASE WHEN {3} > 0 OR {4} > 0 AND {5} > 0 THEN 'NaN' \
                   WHEN {4} > 0 THEN 'Infinity' WHEN {5} > 0 THEN '-Infinity' END";
    let scale = "GREATEST(min_scale({0}), CAST(ceil(CAST({1} AS numeric) / NULLIF({2}, 0)) AS integer))";
    let sum = format!("COALESCE(CAST({special} AS numeric), round({{0}}, {scale}))");
    ExactSum { terms, average: format!("{sum} / {{count}}"), sum }
}

impl Dialect for PostgresDialect {
    fn engine(&self) -> &'static str {
        "PostgreSQL"
    }

    fn get_capabilities(&self) -> Capabilities {
        Capabilities { hook_error: None, column_limits: Some(ColumnLimits { per_table: 1600, per_select_list: 1664 }) }
    }

    fn parser(&self) -> Box<dyn sqlparser::dialect::Dialect> {
        Box::new(sqlparser::dialect::PostgreSqlDialect {})
    }

    fn map_column(&self, source: &Column, _indexed: bool) -> Column {
        let is_same_engine = source.engine == self.engine();
        let (ty, native) =
            if is_same_engine { (source.ty, source.native.clone()) } else { types::find_closest_type(source.ty) };
        let comparison = TextComparison {
            trailing_spaces: is_same_engine && source.text_comparison.trailing_spaces,
            ..TextComparison::default()
        };
        Column { engine: self.engine(), native, text_comparison: comparison, ..Column::new(&source.name, ty) }
    }

    fn render_literal(&self, value: Value<'_>, column: &Column) -> Result<String> {
        let text = match value {
            Value::Null => "NULL".to_owned(),
            Value::Text(text) if text.contains('\0') => return Err(ConversionError::new(value, column).into()),
            _ => quote_text(&value.to_string()),
        };
        let native = if column.engine.is_empty() { &types::find_closest_type(column.ty).1 } else { &column.native };
        Ok(format!("CAST({text} AS {native})"))
    }

    fn render_is_distinct(&self, left: &str, right: &str, column: &Column) -> String {
        // Some types have no `=`, and others have one that overlooks differences.
        if matches!(column.ty, Type::Other | Type::Decimal(None))
            || column.text_comparison.case != CaseSensitivity::Exact
        {
            format!("CAST({left} AS text) COLLATE \"C\" IS DISTINCT FROM CAST({right} AS text) COLLATE \"C\"")
        } else if matches!(column.ty, Type::Float32 | Type::Float64) {
            let has_other_sign = format!("{left} = 0 AND CAST({left} AS text) <> CAST({right} AS text)");
            format!("({left} IS DISTINCT FROM {right} OR {left} IS NOT NULL AND {has_other_sign})")
        } else if column.native == "bpchar" {
            // Without a length it stores trailing spaces as given. Both `=` and a cast to text ignore them.
            format!("({left}, octet_length({left})) IS DISTINCT FROM ({right}, octet_length({right}))")
        } else {
            format!("{left} IS DISTINCT FROM {right}")
        }
    }

    fn adds_columns_lazily(&self) -> bool {
        true
    }

    fn has_signed_zero(&self) -> bool {
        true
    }

    fn get_inlining_barrier(&self) -> &'static str {
        " OFFSET 0"
    }

    fn render_comparable_value(&self, value: String, column: &Column) -> String {
        if column.ty == Type::Other { format!("CAST({value} AS text)") } else { value }
    }

    fn render_row_hash(&self, values: &[(String, &Column)]) -> String {
        let fields =
            join_list(values, |(value, column)| format!("CAST({value} AS {})", self.map_column(column, false).native));
        format!("CAST(encode(substr(sha256(textsend(CAST(ROW({fields}) AS text))), 1, 16), 'hex') AS uuid)")
    }

    /// IS NOT DISTINCT FROM can use neither an index nor a hash table. Arrays take NULL elements as equal.
    fn render_null_safe_equality(&self, left: &str, right: &str) -> String {
        format!("ARRAY[{left}] = ARRAY[{right}]")
    }

    fn render_null_safe_key(&self, value: &str) -> String {
        format!("(ARRAY[{value}])")
    }

    /// A digest has 64 characters, so it equals no text that is left as it is. `convert_to` cannot be indexed.
    fn render_bounded_text(&self, text: &str) -> String {
        let bytes = format!("CAST(replace({text}, chr(92), repeat(chr(92), 2)) AS bytea)");
        format!("CASE WHEN octet_length({text}) < 64 THEN {text} ELSE encode(sha256({bytes}), 'hex') END")
    }

    /// An entry has at most 2,704 bytes.
    fn get_max_index_text_bytes(&self) -> Option<u32> {
        Some(2000)
    }

    fn plan_exact_sum(&self, value: &Column) -> Option<ExactSum> {
        match value.ty {
            ty if ty.is_integer() => Some(ExactSum::from_term("{value}", "CAST({0} AS numeric) / {count}")),
            Type::Decimal(_) if value.native.starts_with("numeric") => Some(plan_numeric_sum()),
            _ => None,
        }
    }

    fn indexes_null_safe_equality(&self) -> bool {
        false
    }

    fn fold_identifier(&self, unquoted: &str) -> String {
        unquoted.to_ascii_lowercase()
    }

    fn render_to_utc(&self, local: &str, seconds: &str) -> String {
        let time = format!("CAST({local} AS timestamp with time zone)");
        if seconds == "0" { time } else { format!("({time} + ({seconds}) * interval '1 second')") }
    }

    fn render_utc_date(&self, instant: &str) -> String {
        format!("NULLIF(NULLIF(CAST({instant} AS date), 'infinity'), '-infinity')")
    }

    fn ignores_case_in_names(&self) -> bool {
        false
    }

    fn render_boolean(&self, value: bool) -> &'static str {
        if value { "TRUE" } else { "FALSE" }
    }

    fn validate_identifier(&self, name: &str) -> Result<()> {
        if name.len() <= MAX_IDENTIFIER_BYTES {
            return Ok(());
        }
        Err(Error::setup(
            format!("the name `{name}` is longer than PostgreSQL's {MAX_IDENTIFIER_BYTES} bytes"),
            "choose a shorter one with `target` or `rename`",
        ))
    }

    fn render_table_name(&self, table: &TableName) -> String {
        format!(
            "{}.{}",
            self.quote_identifier(table.schema.as_deref().unwrap_or("pg_temp")),
            self.quote_identifier(&table.name)
        )
    }

    fn render_normalized_text(&self, text: &str, comparison: TextComparison) -> String {
        let text = if comparison.trailing_spaces { format!("rtrim({text})") } else { text.to_owned() };
        match comparison.case {
            CaseSensitivity::Exact => text,
            CaseSensitivity::IgnoreAscii => format!("lower({text} COLLATE \"C\")"),
            CaseSensitivity::Ignore => format!("lower({text})"),
        }
    }

    fn seeks_versions(&self) -> bool {
        true
    }

    fn render_collated(&self, value: String, from: &Column, key: &Column) -> String {
        if key.text_comparison.trailing_spaces && !from.text_comparison.trailing_spaces {
            format!("CAST({value} AS bpchar)")
        } else {
            value
        }
    }

    fn select_index_drops(&self, table: &TableName, column: &str) -> Option<String> {
        // An index depends on the columns of its expressions, and lists the others in `indkey`.
        Some(format!(
            "SELECT c.relname::text AS index_name,
                    CASE WHEN i.indisprimary THEN format('ALTER TABLE %s DROP CONSTRAINT %I', i.indrelid::regclass, c.relname)
                         ELSE format('DROP INDEX %s', i.indexrelid::regclass) END AS drop_statement
             FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
             JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attname = {}
             WHERE i.indrelid = to_regclass({}) AND (a.attnum = ANY (i.indkey) OR EXISTS (
                 SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = i.indexrelid
                 AND refobjid = i.indrelid AND refobjsubid = a.attnum))",
            quote_text(column),
            quote_text(&self.render_table_name(table))
        ))
    }

    fn render_statement(&self, statement: &Statement) -> Result<String> {
        Ok(match statement {
            // IF NOT EXISTS would still need the privilege to create schemas.
            Statement::CreateSchema(schema) => {
                let name = quote_text(schema);
                let create = quote_text(&render_standard_statement(self, statement)?);
                let body = format!(
                    "BEGIN IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = {name}) THEN EXECUTE {create}; END IF; END"
                );
                format!("DO {}", quote_text(&body))
            }
            Statement::CreateTable { .. } => {
                format!("{} WITH (fillfactor = {FILL_FACTOR})", render_standard_statement(self, statement)?)
            }
            // The catalog does not show an index on expressions, and a constraint cannot have any.
            Statement::CreateIndex { table, name, parts, kind } if parts.iter().any(Expr::is_null_safe) => format!(
                "CREATE {}INDEX IF NOT EXISTS {} ON {} ({})",
                if matches!(kind, IndexKind::Primary | IndexKind::Unique) { "UNIQUE " } else { "" },
                self.quote_identifier(name),
                self.render_table_name(table),
                Renderer(self).render_list(parts)?
            ),
            Statement::CreateTemporaryTable { table, columns, index } => {
                let table = self.render_table_name(table);
                let columns = join_list(columns, |column| self.render_column_definition(column));
                let create =
                    format!("DROP TABLE IF EXISTS {table}; CREATE TABLE {table} ({columns}) ON COMMIT DELETE ROWS");
                if index.is_empty() {
                    create
                } else {
                    format!("{create}; CREATE INDEX ON {table} ({})", Renderer(self).render_list(index)?)
                }
            }
            Statement::AlterColumn { table, column } => format!(
                "ALTER TABLE {} ALTER {name} TYPE {native} USING CAST({name} AS {native}), ALTER {name} {} NOT NULL",
                self.render_table_name(table),
                if column.nullable { "DROP" } else { "SET" },
                name = self.quote_identifier(&column.name),
                native = column.native,
            ),
            Statement::Insert { table, columns, query, .. } if columns.iter().any(|column| column.identity) => {
                format!(
                    "INSERT INTO {} ({}) OVERRIDING SYSTEM VALUE {}",
                    self.render_table_name(table),
                    render_column_list(self, columns),
                    Renderer(self).render_query(query)?
                )
            }
            _ => render_standard_statement(self, statement)?,
        })
    }
}
