//! Declared types, and changes of type, in a SQL Server warehouse.

use nightload_core::model::{Column, Type};
use nightload_core::sql::{DeclaredType, DescribeValue, TypeRules};
use nightload_core::{Error, Result};

use super::dialect::SqlServerDialect;
use super::types::{self, EXACT_COLLATION, NativeType, Size};

/// The longest `nvarchar` that is not `(max)`.
const MAX_NVARCHAR_LENGTH: u32 = 4000;

impl TypeRules for SqlServerDialect {
    fn resolve_declared_type(&self, type_name: &str, describe_value: &mut DescribeValue<'_>) -> Result<DeclaredType> {
        let described = describe_value(&format!("CAST(NULL AS {type_name})"))?;
        let native = NativeType::from_column(&described);
        if let Some(substitute) = native.get_substitute() {
            return Err(Error::setup(format!("`{type_name}` cannot be loaded"), format!("declare {substitute}")));
        }
        let needs_sql_cast = matches!(
            native,
            NativeType::DateTime
                | NativeType::SmallDateTime
                | NativeType::Xml
                | NativeType::Text { size: Size::Fixed(_), .. }
                | NativeType::Bytes(Size::Fixed(_))
        );
        let column = types::build_column(&described.name, described.native.clone(), Some(EXACT_COLLATION));
        Ok(DeclaredType { needs_sql_cast, ..DeclaredType::new(column) })
    }

    fn cast_to_declared(&self, value: &str, from: Type, declared: &DeclaredType) -> String {
        let native = &declared.column.native;
        let cast = format!("CAST({value} AS {native})");
        let text = format!("CAST({value} AS nvarchar(max))");
        let overflows = match declared.ty {
            // A CAST truncates text, and replaces the characters that the code page lacks.
            Type::Text(_) => {
                format!("CAST({cast} AS nvarchar(max)) COLLATE {EXACT_COLLATION} <> {text} COLLATE {EXACT_COLLATION}")
            }
            Type::Bytes(Some(length)) => format!("DATALENGTH({value}) > {length}"),
            Type::Bool if from.is_number() => format!("({value}) NOT IN (0, 1)"),
            // A CAST to an integer truncates, and one to a decimal rounds.
            ty if ty.is_integer() && from.is_number() && !from.is_integer() => {
                return format!("CAST(CAST({value} AS decimal(38,0)) AS {native})");
            }
            _ => return cast,
        };
        // An expression can raise an error only by a conversion that fails. Its message shows this text.
        let failure = format!("CAST(CAST(N'too large for {native}: ' + LEFT({text}, 60) AS int) AS {native})");
        format!("CASE WHEN {overflows} THEN {failure} ELSE {cast} END")
    }

    fn widen_column(&self, stored: &Column, closest: &Column, _keeps_old_rows: bool) -> Option<Column> {
        if !closest.ty.can_hold(stored.ty) {
            return None;
        }
        let (NativeType::Text { wide: was_wide, .. }, NativeType::Text { wide: false, size }) =
            (NativeType::from_column(stored), NativeType::from_column(closest))
        else {
            return Some(closest.clone());
        };
        if !was_wide && stored.collation == closest.collation {
            return Some(closest.clone());
        }
        // The new code page may lack characters that are stored.
        let length = size.get_max_length().filter(|length| *length <= MAX_NVARCHAR_LENGTH);
        let native = length.map_or("nvarchar(max)".to_owned(), |length| format!("nvarchar({length})"));
        let column = types::build_column(&closest.name, native, closest.collation.as_deref());
        Some(Column { nullable: closest.nullable, ..column })
    }
}
