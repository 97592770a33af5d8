//! Binds the settings that say how a source table is read: `key`, `capture`, `cursor` and `lookback`.

use nightload_core::Result;
use nightload_core::model::{CaptureMethod, Column, MaskKind, Table, Type};

use crate::config::{ConfigLocation, TableConfig};
use crate::plan::Input;

/// How `source` is read under `config`. The result has only the key columns.
pub fn bind_input(location: ConfigLocation<'_>, source: &Table, config: &TableConfig) -> Result<Input> {
    let find_column = |key: &str, name: &str| -> Result<Column> {
        let index = source.require_column_index(name).map_err(|error| location.add_location(key, error))?;
        Ok(source.columns[index].clone())
    };
    let key_names = config.key.as_deref().or(source.primary_key()).unwrap_or_default();
    let columns = key_names.iter().map(|name| find_column("key", name)).collect::<Result<Vec<_>>>()?;
    let input = Input {
        table: source.clone(),
        key: (0..columns.len()).collect(),
        columns,
        capture: config.capture,
        cursor: config.cursor.as_deref().map(|name| find_column("cursor", name)).transpose()?,
        lookback: config.lookback.map(|span| span.0),
        captured_table_index: None,
        guards: Vec::new(),
    };
    validate_key(location, &input)?;
    validate_cursor(location, &input)?;
    Ok(input)
}

fn validate_key(location: ConfigLocation<'_>, input: &Input) -> Result<()> {
    let name = &input.table.name;
    let key = &input.columns;
    if input.table.is_view && input.capture.is_logged() {
        let cause = format!("{name} is a view, which has no log");
        return Err(location.build_error("source", cause, "set capture = \"full\""));
    }
    if key.is_empty() && !matches!(input.capture, CaptureMethod::Full | CaptureMethod::Cdc) {
        let remedy = "name the columns that identify a row in `key`, or set capture = \"full\" or \"cdc\"";
        return Err(location.build_error("source", format!("{name} has no primary key"), remedy));
    }
    if let Some(column) = key.iter().find(|column| column.mask.as_ref().is_some_and(|mask| mask.kind != MaskKind::Hash))
    {
        let cause = format!("`{}` is part of the key of {name}, and its mask would make keys equal", column.name);
        return Err(location.build_error("key", cause, "mask it with \"hash\""));
    }
    if key.iter().enumerate().any(|(index, column)| key[..index].contains(column)) {
        return Err(location.build_error("key", "`key` names a column twice", "name each once"));
    }
    Ok(())
}

fn validate_cursor(location: ConfigLocation<'_>, input: &Input) -> Result<()> {
    let is_timestamp = input.capture == CaptureMethod::Timestamp;
    if is_timestamp && input.cursor.is_none() {
        let cause = "capture = \"timestamp\" needs a `cursor`";
        return Err(location.build_error("capture", cause, "name the column that each write sets"));
    }
    if !is_timestamp && (input.cursor.is_some() || input.lookback.is_some()) {
        let cause = "`cursor` and `lookback` have no meaning without capture = \"timestamp\"";
        return Err(location.build_error("cursor", cause, "set that, or remove them"));
    }
    if input.cursor.as_ref().is_some_and(|cursor| cursor.mask.is_some()) {
        let cause = "the cursor has a mask, but its clear value would be stored in the warehouse";
        return Err(location.build_error("cursor", cause, "name another column, or set capture = \"full\""));
    }
    let is_ordered =
        |cursor: &Column| cursor.is_time() || cursor.is_whole_number() || cursor.ty == Type::Bytes(Some(8));
    if !input.cursor.as_ref().is_none_or(is_ordered) {
        let cause = "the cursor is neither a time, an integer nor a rowversion";
        return Err(location.build_error("cursor", cause, "name a column that is"));
    }
    Ok(())
}
