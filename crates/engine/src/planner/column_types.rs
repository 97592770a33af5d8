//! The steps of planning that give columns their types, and need answers from the warehouse.

use std::collections::HashMap;

use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::Warehouse;
use nightload_core::model::{Cell, Column, Conversion, ConversionError, Table, Type, Value, describe_key};
use nightload_core::sql::{DeclaredType, Dialect, Expr, Renderer, Select};
use nightload_core::{Error, ErrorKind, Result};
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use super::is_sql_error;
use crate::config::{Diagnostics, Package};
use crate::plan::bind::Binder;
use crate::plan::model::Field;
use crate::plan::{Clause, DeclaredTypes, Model, Target};
use crate::sqlgen::build_type_probe;

/// Asks the warehouse for each type that `types` names.
pub fn resolve_declared_types(
    package: &Package,
    warehouse: &mut dyn Warehouse,
    diagnostics: &Diagnostics,
) -> Result<DeclaredTypes> {
    let mut resolved = HashMap::new();
    for (index, table) in package.tables.iter().enumerate() {
        for (column_name, type_name) in &table.get_ref().types {
            if resolved.contains_key(type_name) {
                continue;
            }
            match resolve_type(warehouse, type_name) {
                Err(error) if error.kind == ErrorKind::Setup => {
                    diagnostics.add_table_error(
                        index,
                        package.locate_table(index).add_location(&format!("types.{column_name}"), error),
                    );
                }
                declared => drop(resolved.insert(type_name.clone(), declared?)),
            }
        }
    }
    Ok(DeclaredTypes(resolved))
}

fn resolve_type(warehouse: &mut dyn Warehouse, type_name: &str) -> Result<DeclaredType> {
    let dialect = warehouse.dialect();
    let build_error = |cause: &dyn std::fmt::Display| {
        let engine = dialect.engine();
        Error::setup(format!("`{type_name}` is not a {engine} type: {cause}"), format!("name one of {engine}'s types"))
    };
    let syntax = dialect.parser();
    let parsed = Parser::new(&*syntax).try_with_sql(type_name).and_then(|mut parser| {
        parser.parse_data_type()?;
        parser.expect_token(&Token::EOF)
    });
    parsed.map_err(|error| build_error(&error))?;
    dialect.resolve_declared_type(type_name, &mut |value| {
        let probe = Select::default().add_named_column("v0", Expr::Native(value.to_string()));
        match warehouse.describe_query(&Renderer(dialect).render_select(&probe)?) {
            Ok(mut columns) => columns.pop().ok_or_else(|| build_error(&"it has no values")),
            Err(error) if is_sql_error(&error) => Err(build_error(&error.cause)),
            Err(error) => Err(error),
        }
    })
}

/// Binds the package. A dynamically typed column that is declared as a time may hold numbers, such as milliseconds since 1970:
/// it is replicated as a number if `select`, `where` or `types` uses it as one.
pub fn bind_package(binder: &Binder<'_>) -> Result<Model> {
    let model = binder.bind()?;
    let mut numeric_columns = Vec::new();
    for target in &model.targets {
        let Some(query) = target.get_query() else { continue };
        numeric_columns.extend(binder.declared_types.find_numeric_columns(binder.package, target));
        for reference in query.list_expressions().flat_map(|(_, value)| &value.numeric_reads) {
            numeric_columns.push((query.get_replica(reference), reference.column.clone()));
        }
    }
    numeric_columns.retain(|(_, column)| {
        column.is_dynamically_typed
            && column.ty.is_date_or_timestamp()
            && !binder.dialect.map_column(column, false).is_dynamically_typed
    });
    if numeric_columns.is_empty() {
        return Ok(model);
    }
    let mut sources = binder.sources.clone();
    for (replica_index, numeric) in numeric_columns {
        let tables = sources.values_mut().filter(|table| table.name == model.targets[replica_index].source);
        for column in tables.flat_map(|table| &mut table.columns).filter(|column| column.name == numeric.name) {
            column.ty = Type::Decimal(None);
        }
    }
    Binder { sources: &sources, ..*binder }.bind()
}

/// Converts the declared values of derived tables in SQL, and has the warehouse check that SQL.
pub fn cast_declared_values(
    package: &Package,
    declared_types: &DeclaredTypes,
    warehouse: &mut dyn Warehouse,
    model: &mut Model,
    diagnostics: &Diagnostics,
) -> Result<()> {
    let dialect = warehouse.dialect();
    for index in 0..model.targets.len() {
        if diagnostics.has_table_errors(model.targets[index].config_index) {
            continue;
        }
        let has_casts = declared_types.cast_values(package, dialect, &mut model.targets[index]);
        let target = &model.targets[index];
        let Some(query) = target.get_query().filter(|_| has_casts) else { continue };
        match warehouse.describe_query(&build_type_probe(dialect, model, query, query.list_expressions())?) {
            Err(error) if is_sql_error(&error) => {
                let cause = format!("the warehouse cannot convert to a type in `types`: {}", error.cause);
                let error = package.locate_table(target.config_index).build_error(
                    "types",
                    cause,
                    "convert the value in `select`",
                );
                diagnostics.add_table_error(target.config_index, error);
            }
            result => drop(result?),
        }
    }
    Ok(())
}

/// Rejects to change the type of the fields at `retyped` if a stored value, of any version, would not fit.
/// `ALTER TABLE` would truncate some such values, and name no key for the others.
pub fn require_stored_values_fit(warehouse: &mut dyn Warehouse, target: &Target, retyped: &[usize]) -> Result<()> {
    let Some(table) = &target.existing else { return Ok(()) };
    let dialect = warehouse.dialect();
    for field in retyped.iter().map(|index| &target.fields[*index]) {
        let key_columns = target.list_key_fields().filter_map(|key| find_stored(table, &key.column));
        let columns: Vec<_> = find_stored(table, &field.column).into_iter().chain(key_columns).collect();
        let key: Vec<_> = (1..columns.len()).collect();
        let mut first_error = None;
        // The scan goes on after a bad value, since a failed sink may leave the connection unusable.
        warehouse.scan_rows(&columns, &Select::scan_unaliased(&table.name), &mut |row| {
            if first_error.is_none() && row.cell(0) != Cell::Null {
                let value = Value::decode(row.cell(0), &columns[0]);
                if let Err(error) = value.and_then(|value| require_fit(dialect, value, field)) {
                    let location = format!("{}: key {}", target.name, describe_key(row, &columns, &key));
                    first_error = Some(Error::from(error).add_context(location));
                }
            }
            check_cancellation()
        })?;
        if let Some(error) = first_error {
            let remedy = format!(
                "declare a type that holds the stored values, or discard them with `nightload reload --replace {}`",
                target.name
            );
            return Err(Error::setup(error.cause, remedy));
        }
    }
    Ok(())
}

fn require_fit(dialect: &dyn Dialect, value: Value<'_>, field: &Field) -> Result<(), ConversionError> {
    let column = &field.column;
    let conversion = match field.conversion {
        declared @ Conversion::Declared { .. } => declared,
        _ if dialect.coerces_irreversibly(value, column) => return Err(ConversionError::new(value, column)),
        _ if column.is_dynamically_typed => return Ok(()),
        _ => Conversion::Declared { ty: column.ty, may_round: false },
    };
    conversion.encode(value, column, &mut Vec::new())
}

/// Gives the text columns of replicas the warehouse's default collation, if an expression may depend on it.
pub fn resolve_sort_collations(warehouse: &mut dyn Warehouse, model: &mut Model) -> Result<()> {
    let queries = model.targets.iter().filter_map(Target::get_query);
    let has_only_columns = queries
        .flat_map(|query| query.list_expressions())
        .all(|(clause, expression)| clause != Clause::Where && expression.is_column);
    if has_only_columns {
        return Ok(());
    }
    let dialect = warehouse.dialect();
    let null_text = Expr::literal(Value::Null, &dialect.map_column(&Column::new("v0", Type::TEXT), false));
    let probe = Renderer(dialect).render_select(&Select::default().add_named_column("v0", null_text))?;
    let collation = warehouse.describe_query(&probe)?.pop().and_then(|column| column.sort_collation);
    let replicas = model.targets.iter_mut().filter(|target| target.replica.is_some());
    for field in replicas.flat_map(|replica| &mut replica.fields) {
        if matches!(field.column.ty, Type::Text(_)) {
            field.column.sort_collation.clone_from(&collation);
        }
    }
    Ok(())
}

fn find_stored(table: &Table, column: &Column) -> Option<Column> {
    table.columns.iter().find(|stored| stored.name == column.name).cloned()
}
