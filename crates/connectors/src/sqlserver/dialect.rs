//! Renders T-SQL.
//!
//! Invariant: it uses no syntax that SQL Server 2012 lacks.

use nightload_core::model::{CaseSensitivity, Cell, Column, ConversionError, TableName, TextComparison, Type, Value};
use nightload_core::sql::{
    Capabilities, ColumnLimits, Dialect, ExactSum, Expr, IndexKind, Query, Renderer, RowMatch, Statement, join_list,
    render_assignments, render_column_list, render_standard_statement, render_where_clause,
};
use nightload_core::{Error, Result};

use super::encode::{Encoder, get_utc_offset};
use super::types::{self, CASELESS_COLLATION, EXACT_COLLATION, NativeType, Size};

/// In UTF-16 units.
const MAX_IDENTIFIER_LENGTH: usize = 128;

pub struct SqlServerDialect;

pub fn quote_text(text: &str) -> String {
    // The server drops a backslash and the line break after it, unless that is doubled up as here.
    let text = text.replace('\'', "''").replace("\\\n", "\\\\\n\n").replace("\\\r\n", "\\\\\r\n\r\n");
    format!("N'{text}'")
}

/// SQL for a table's id, which is NULL if there is no such table.
pub fn render_object_id(table: &TableName) -> String {
    let database = if table.schema.is_none() { "tempdb.." } else { "" };
    format!("OBJECT_ID({})", quote_text(&format!("{database}{}", SqlServerDialect.render_table_name(table))))
}

pub fn render_drop_table(table: &TableName) -> String {
    format!("IF {} IS NOT NULL DROP TABLE {}", render_object_id(table), SqlServerDialect.render_table_name(table))
}

/// A constant without its type, which is all that a procedure's argument can be.
pub struct Constant {
    pub text: String,
    pub native: String,
    pub collation: Option<String>,
    /// It is text that must be converted to `native` under `collation`.
    pub needs_code_page: bool,
}

/// Fails if `column` cannot hold `value`.
pub fn render_constant(value: Value<'_>, column: &Column) -> Result<Constant> {
    let column = if column.engine == types::ENGINE { column } else { &SqlServerDialect.map_column(column, false) };
    let native = NativeType::from_column(column);
    let mut cell = Vec::new();
    let value = match value {
        Value::Null => value,
        _ => value.encode(column, &mut cell).and_then(|()| Value::decode(Cell::Value(&cell), column))?,
    };
    // The code page is not known here, so such text is only as long as its characters.
    let needs_code_page =
        matches!((value, native), (Value::Text(text), NativeType::Text { wide: false, .. }) if !text.is_ascii());
    if !needs_code_page && (Encoder { native, code_page: None }).encode_value(value, 0, &mut Vec::new()).is_none() {
        return Err(ConversionError::new(value, column).into());
    }
    let text = match value {
        Value::Null => "NULL".to_owned(),
        Value::Bool(bit) => u8::from(bit).to_string(),
        Value::Int(number) => number.to_string(),
        Value::Float(number) => format!("{number:e}"),
        Value::Bytes(bytes) => format!("0x{}", hex::encode_upper(bytes)),
        Value::Text(text) => quote_text(text),
        // With the T, a time reads the same in every language.
        _ => format!("'{}'", value.to_string().replace(' ', "T")),
    };
    let native = native.get_substitute().unwrap_or(&column.native).to_owned();
    Ok(Constant { text, native, collation: column.collation.clone(), needs_code_page })
}

/// Like `Expr::literal`, but `None` for a cell that only a bulk load is sure to store exactly, or to reject.
pub fn build_exact_literal(cell: Cell<'_>, column: &Column) -> Option<Expr> {
    let value = Value::decode(cell, column).ok()?;
    let is_exact = match (value, NativeType::from_column(column)) {
        (Value::Text(text), NativeType::Text { wide: false, .. }) if !text.is_ascii() => false,
        (Value::Text(text), _) => !text.contains(['\0', '\\']),
        (Value::Float(number), _) => (number as f32).is_normal() || number.to_bits() == 0,
        (Value::Instant(_), _) => get_utc_offset(cell) == 0,
        _ => true,
    };
    (is_exact && render_constant(value, column).is_ok()).then(|| Expr::literal(value, column))
}

impl SqlServerDialect {
    /// The FROM and WHERE clauses of an update or delete.
    fn render_from_and_where(&self, table: &TableName, from: Option<&RowMatch>, filter: &Expr) -> Result<String> {
        let source = from.map(|from| Renderer(self).render_relation(&from.relation)).transpose()?;
        let source = source.map_or_else(String::new, |relation| format!(", {relation} AS s"));
        let condition = render_where_clause(self, from, filter)?;
        Ok(format!("FROM {} AS t{source} WHERE {condition}", self.render_table_name(table)))
    }

    fn render_create_temporary_table(&self, table: &TableName, columns: &[Column], index: &[Expr]) -> Result<String> {
        let definitions = join_list(columns, |column| {
            let native = NativeType::from_column(column).get_substitute().unwrap_or(&column.native).to_owned();
            self.render_column_definition(&Column { native, ..column.clone() })
        });
        let is_large = |part: &Expr| {
            let Expr::Column { name, .. } = part else { return false };
            columns.iter().any(|column| column.name == *name && NativeType::from_column(column).is_large())
        };
        let parts: Vec<_> = index.iter().map(get_indexed_column).filter(|part| !is_large(part)).collect();
        let parts = Renderer(self).render_list(&parts)?;
        let table = self.render_table_name(table);
        let create = format!("CREATE TABLE {table} ({definitions})");
        Ok(if parts.is_empty() { create } else { format!("{create}; CREATE CLUSTERED INDEX k ON {table} ({parts})") })
    }

    fn render_insert(&self, table: &TableName, columns: &[Column], query: &Query) -> Result<String> {
        let select = Renderer(self).render_query(query)?;
        let table = self.render_table_name(table);
        let insert = format!("INSERT INTO {table} ({}) {select}", render_column_list(self, columns));
        if !columns.iter().any(|column| column.identity) {
            return Ok(insert);
        }
        // Inside EXEC the setting cannot outlive a failure, and only one table may have it.
        let batch = format!("SET IDENTITY_INSERT {table} ON; {insert}; SET IDENTITY_INSERT {table} OFF");
        Ok(format!("EXEC ({})", quote_text(&batch)))
    }
}

impl Dialect for SqlServerDialect {
    fn engine(&self) -> &'static str {
        types::ENGINE
    }

    fn get_capabilities(&self) -> Capabilities {
        Capabilities { hook_error: None, column_limits: Some(ColumnLimits { per_table: 1024, per_select_list: 4096 }) }
    }

    fn parser(&self) -> Box<dyn sqlparser::dialect::Dialect> {
        Box::new(sqlparser::dialect::MsSqlDialect {})
    }

    fn map_column(&self, source: &Column, indexed: bool) -> Column {
        let is_same_engine = source.engine == self.engine();
        let native = NativeType::from_column(source);
        let keeps_type = is_same_engine && native != NativeType::Variant && !(indexed && native.is_large());
        let native = match native.get_substitute() {
            _ if !keeps_type => types::find_closest_type(source.ty, indexed),
            Some(substitute) => substitute.to_owned(),
            None => source.native.clone(),
        };
        // Never the database's own, which could take two of the source's keys for one.
        let collation = match &source.collation {
            Some(collation) if is_same_engine => collation,
            _ if source.text_comparison.case == CaseSensitivity::Exact => EXACT_COLLATION,
            _ => CASELESS_COLLATION,
        };
        types::build_column(&source.name, native, Some(collation))
    }

    fn render_literal(&self, value: Value<'_>, column: &Column) -> Result<String> {
        let Constant { text, native, collation, needs_code_page } = render_constant(value, column)?;
        Ok(match collation {
            Some(collation) if needs_code_page => format!("CAST({text} COLLATE {collation} AS {native})"),
            // An expression gets its type from such NULLs, and with the wrong code page it would turn text into `?`.
            Some(collation) if value == Value::Null => format!("CAST({text} AS {native}) COLLATE {collation}"),
            _ => format!("CAST({text} AS {native})"),
        })
    }

    fn render_is_distinct(&self, left: &str, right: &str, column: &Column) -> String {
        let native = NativeType::from_column(column);
        let cast = |to: &str| (format!("CAST({left} AS {to})"), format!("CAST({right} AS {to})"));
        // `=` pads text with spaces and bytes with zeros, and overlooks offsets.
        let is_equal = match native.to_logical_type() {
            Type::Text(_) | Type::Other => {
                let is_short = matches!(native.to_logical_type(), Type::Text(Some(..=4000)));
                let (left, right) = cast(if is_short { "nvarchar(4000)" } else { "nvarchar(max)" });
                format!(
                    "{left} COLLATE {EXACT_COLLATION} = {right} COLLATE {EXACT_COLLATION} \
                     AND DATALENGTH({left}) = DATALENGTH({right})"
                )
            }
            Type::Bytes(max_length) => {
                let (left, right) = cast(if max_length.is_some() { "varbinary(8000)" } else { "varbinary(max)" });
                format!("{left} = {right} AND DATALENGTH({left}) = DATALENGTH({right})")
            }
            Type::Instant(_) if !column.engine.is_empty() => {
                format!("{left} = {right} AND DATEPART(tzoffset, {left}) = DATEPART(tzoffset, {right})")
            }
            _ => format!("{left} = {right}"),
        };
        format!("CASE WHEN {is_equal} OR {left} IS NULL AND {right} IS NULL THEN 0 ELSE 1 END = 1")
    }

    fn render_comparable_value(&self, value: String, column: &Column) -> String {
        match NativeType::from_column(column) {
            NativeType::Clr | NativeType::Bytes(Size::Legacy) => format!("CAST({value} AS varbinary(max))"),
            NativeType::Xml | NativeType::Newer | NativeType::Text { size: Size::Legacy, .. } => {
                format!("CAST({value} AS nvarchar(max)) COLLATE {EXACT_COLLATION}")
            }
            _ => value,
        }
    }

    /// Each value is hashed by itself, since HASHBYTES takes at most 8,000 bytes before SQL Server 2016.
    fn render_row_hash(&self, values: &[(String, &Column)]) -> String {
        const MAX_DIGEST_COUNT: usize = 100;
        let hash_digests = |digests: &[String]| {
            let concatenated: String = digests.iter().map(|digest| format!(" + {digest}")).collect();
            format!("HASHBYTES('SHA2_256', 0x00{concatenated})")
        };
        let mut digests: Vec<_> = values.iter().map(|(value, column)| render_value_digest(value, column)).collect();
        while digests.len() > MAX_DIGEST_COUNT {
            digests = digests.chunks(MAX_DIGEST_COUNT).map(hash_digests).collect();
        }
        format!("CAST(CAST({} AS binary(16)) AS uniqueidentifier)", hash_digests(&digests))
    }

    fn render_row_count(&self) -> &'static str {
        "COUNT_BIG(*)"
    }

    fn infers_recursion(&self) -> bool {
        true
    }

    fn render_byte_length(&self, text: &str) -> String {
        format!("DATALENGTH({text})")
    }

    /// Before SQL Server 2016, an index key has at most 900 bytes.
    fn get_max_index_text_bytes(&self) -> Option<u32> {
        Some(400)
    }

    fn plan_exact_sum(&self, value: &Column) -> Option<ExactSum> {
        // A total is wider than the sum, which it may exceed between two deltas. An average of integers is truncated.
        Some(match value.ty {
            Type::Int64 => ExactSum::from_term("CAST({value} AS decimal(38,0))", "({0} - {0} % {count}) / {count}"),
            ty if ty.is_integer() => ExactSum::from_term("CAST({value} AS bigint)", "{0} / {count}"),
            Type::Decimal(_) => ExactSum::from_term("{value}", "{0} / {count}"),
            _ => return None,
        })
    }

    fn render_to_utc(&self, local: &str, seconds: &str) -> String {
        let instant = format!("CAST({local} AS datetimeoffset)");
        if seconds == "0" {
            return instant;
        }
        // The first and the last day stand for "always" and "never", and moving them would overflow.
        format!("DATEADD(second, CASE WHEN YEAR({local}) BETWEEN 2 AND 9998 THEN {seconds} ELSE 0 END, {instant})")
    }

    fn render_utc_date(&self, instant: &str) -> String {
        format!("CAST(SWITCHOFFSET({instant}, 0) AS date)")
    }

    fn quote_identifier(&self, name: &str) -> String {
        format!("[{}]", name.replace(']', "]]"))
    }

    fn validate_identifier(&self, name: &str) -> Result<()> {
        if name.encode_utf16().count() <= MAX_IDENTIFIER_LENGTH {
            return Ok(());
        }
        Err(Error::setup(
            format!("the name `{name}` is longer than SQL Server's {MAX_IDENTIFIER_LENGTH} characters"),
            "choose a shorter one with `target` or `rename`",
        ))
    }

    fn render_table_name(&self, table: &TableName) -> String {
        match &table.schema {
            Some(schema) => format!("{}.{}", self.quote_identifier(schema), self.quote_identifier(&table.name)),
            None => self.quote_identifier(&format!("#{}", table.name)),
        }
    }

    fn render_normalized_text(&self, text: &str, comparison: TextComparison) -> String {
        // Every comparison ignores trailing spaces already.
        if comparison.case == CaseSensitivity::Exact { text.to_owned() } else { format!("LOWER({text})") }
    }

    fn render_collated(&self, value: String, from: &Column, key: &Column) -> String {
        match from.collation.as_ref().zip(key.collation.as_ref()) {
            // As varchar, the text would have to fit the other code page.
            Some((value_collation, key_collation)) if value_collation != key_collation => {
                format!("CAST({value} AS nvarchar(4000)) COLLATE {key_collation}")
            }
            _ => value,
        }
    }

    fn select_index_drops(&self, table: &TableName, column: &str) -> Option<String> {
        let name = self.render_table_name(table);
        Some(format!(
            "SELECT i.name AS index_name, CASE WHEN i.is_primary_key = 1 THEN {} + QUOTENAME(i.name)
                    ELSE N'DROP INDEX ' + QUOTENAME(i.name) + {} END AS drop_statement
             FROM sys.indexes i JOIN sys.index_columns k ON k.object_id = i.object_id AND k.index_id = i.index_id
             WHERE i.object_id = {} AND k.key_ordinal > 0 AND COL_NAME(i.object_id, k.column_id) = {}",
            quote_text(&format!("ALTER TABLE {name} DROP CONSTRAINT ")),
            quote_text(&format!(" ON {name}")),
            render_object_id(table),
            quote_text(column)
        ))
    }

    fn render_column_definition(&self, column: &Column) -> String {
        let mut sql = format!("{} {}", self.quote_identifier(&column.name), column.native);
        sql.extend(column.collation.iter().map(|collation| format!(" COLLATE {collation}")));
        sql += if column.nullable { " NULL" } else { " NOT NULL" };
        sql.extend(column.identity.then_some(" IDENTITY(1, 1)"));
        sql.extend(column.default.iter().map(|default| format!(" DEFAULT {default}")));
        sql
    }

    fn render_statement(&self, statement: &Statement) -> Result<String> {
        Ok(match statement {
            // CREATE SCHEMA must be alone in its batch.
            Statement::CreateSchema(schema) => {
                let create = quote_text(&format!("CREATE SCHEMA {}", self.quote_identifier(schema)));
                format!("IF SCHEMA_ID({}) IS NULL EXEC ({create})", quote_text(schema))
            }
            Statement::CreateTemporaryTable { table, columns, index } => {
                self.render_create_temporary_table(table, columns, index)?
            }
            Statement::CreateIndex { table, name, parts, kind: IndexKind::Clustered } => {
                format!(
                    "CREATE CLUSTERED INDEX {} ON {} ({})",
                    self.quote_identifier(name),
                    self.render_table_name(table),
                    Renderer(self).render_list(parts)?
                )
            }
            Statement::CreateIndex { table, name, parts, kind } => {
                let parts = parts.iter().map(get_indexed_column).collect();
                render_standard_statement(
                    self,
                    &Statement::CreateIndex { table: table.clone(), name: name.clone(), parts, kind: *kind },
                )?
            }
            Statement::DropIndex { table, name } => format!(
                "IF EXISTS (SELECT 1 FROM sys.indexes WHERE object_id = {} AND name = {}) DROP INDEX {} ON {}",
                render_object_id(table),
                quote_text(name),
                self.quote_identifier(name),
                self.render_table_name(table)
            ),
            Statement::AddColumn { column, .. } if column.default.is_some() && column.nullable => {
                format!("{} WITH VALUES", render_standard_statement(self, statement)?)
            }
            Statement::AlterColumn { table, column } => {
                let column = Column { identity: false, default: None, ..column.clone() };
                format!(
                    "ALTER TABLE {} ALTER COLUMN {}",
                    self.render_table_name(table),
                    self.render_column_definition(&column)
                )
            }
            Statement::RenameTable { table, to, .. } => {
                format!("EXEC sp_rename {}, {}, 'OBJECT'", quote_text(&self.render_table_name(table)), quote_text(to))
            }
            Statement::DropTable { table, .. } => render_drop_table(table),
            // The server keeps statistics by itself, also on temporary tables.
            Statement::Analyze(_) => String::new(),
            Statement::Insert { table, columns, query, .. } => self.render_insert(table, columns, query)?,
            // Only under this lock can the server log whole extents of a heap, and insert in parallel.
            Statement::BulkInsert { table, columns, query, .. } => format!(
                "INSERT INTO {} WITH (TABLOCK) ({}) {}",
                self.render_table_name(table),
                render_column_list(self, columns),
                Renderer(self).render_query(query)?
            ),
            Statement::Update { table, from, set, filter } => format!(
                "UPDATE t SET {} {}",
                render_assignments(self, set)?,
                self.render_from_and_where(table, from.as_ref(), filter)?
            ),
            Statement::Delete { table, from, filter } => {
                format!("DELETE t {}", self.render_from_and_where(table, from.as_ref(), filter)?)
            }
            Statement::Count { rows, .. } => format!("SELECT COUNT_BIG(*) FROM {}", Renderer(self).render_from(rows)?),
            // A scope of its own keeps a hook's variables, settings and temporary tables to itself.
            Statement::Hook(sql) => format!("EXEC ({})", quote_text(sql)),
            _ => render_standard_statement(self, statement)?,
        })
    }
}

/// Bytes that identify `value` as a `column` stores it, and that no other value's bytes start with.
fn render_value_digest(value: &str, column: &Column) -> String {
    let native = NativeType::from_column(column);
    let stored = format!("CAST({value} AS {})", native.get_substitute().unwrap_or(&column.native));
    let hashed_type = match native.to_logical_type() {
        Type::Text(_) | Type::Other => "nvarchar(max)",
        Type::Bytes(_) => "varbinary(max)",
        _ => "varbinary(32)",
    };
    format!("ISNULL(0x01 + HASHBYTES('SHA2_256', CAST({stored} AS {hashed_type})), 0x00)")
}

/// The column inside a normalized index part, since only columns can be indexed.
fn get_indexed_column(part: &Expr) -> Expr {
    match part {
        Expr::NormalizedText { text: inner, .. } | Expr::NullSafe(inner) | Expr::BoundedText(inner) => {
            get_indexed_column(inner)
        }
        column => column.clone(),
    }
}
