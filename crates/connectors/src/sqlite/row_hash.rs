//! The digest behind `Expr::RowHash`, since SQLite has no hash function.
//!
//! Invariant: a value hashes alike before and after it is stored in its column. Digests are stored, so the encoding
//! must not change.

use nightload_core::model::{Column, name};
use nightload_core::sql::join_list;
use rusqlite::functions::{Context, FunctionFlags};
use rusqlite::types::ValueRef;

const HASH_FUNCTION: &str = "nightload_hash";
/// Below SQLite's limit on the arguments of a function.
const MAX_ARGUMENT_COUNT: usize = 100;

pub fn register_function(db: &rusqlite::Connection) -> rusqlite::Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
    db.create_scalar_function(HASH_FUNCTION, -1, flags, |call| Ok(hash_arguments(call)))
}

pub fn render_row_hash(values: &[(String, &Column)]) -> String {
    let render_call = |arguments: &[String]| format!("{HASH_FUNCTION}({})", join_list(arguments, String::clone));
    let mut arguments: Vec<_> = values.iter().map(|(value, column)| apply_affinity(value, &column.native)).collect();
    let untyped_values = values.iter().filter(|(_, column)| column.keeps_number_types());
    arguments.extend(untyped_values.map(|(value, _)| format!("typeof({value})")));
    while arguments.len() > MAX_ARGUMENT_COUNT {
        arguments = arguments.chunks(MAX_ARGUMENT_COUNT).map(render_call).collect();
    }
    render_call(&arguments)
}

/// `value` as a column of the `declared` type stores it. See https://sqlite.org/datatype3.html, section 3.1.
fn apply_affinity(value: &str, declared: &str) -> String {
    let declared = declared.to_uppercase();
    let contains_any = |words: &[&str]| words.iter().any(|word| declared.contains(word));
    let number_type = match () {
        () if contains_any(&["INT"]) => "NUMERIC",
        () if contains_any(&["CHAR", "CLOB", "TEXT"]) => return format!("CAST({value} AS TEXT)"),
        () if contains_any(&["BLOB"]) || declared.is_empty() => return value.to_owned(),
        () if contains_any(&["REAL", "FLOA", "DOUB"]) => "REAL",
        () => "NUMERIC",
    };
    // The comparison converts text only if all of it is a number, as storing it does.
    format!("CASE WHEN CAST({value} AS NUMERIC) = {value} THEN CAST({value} AS {number_type}) ELSE {value} END")
}

fn hash_arguments(call: &Context<'_>) -> String {
    let mut encoded = Vec::new();
    let mut append = |tag: u8, bytes: &[u8]| {
        encoded.push(tag);
        encoded.extend((bytes.len() as u64).to_le_bytes());
        encoded.extend(bytes);
    };
    for index in 0..call.len() {
        match call.get_raw(index) {
            ValueRef::Null => append(0, &[]),
            ValueRef::Integer(number) => append(1, &number.to_le_bytes()),
            // A numeric column stores such a float as an integer.
            ValueRef::Real(number) if number.fract() == 0.0 && number.abs() < i64::MAX as f64 => {
                append(1, &(number as i64).to_le_bytes());
            }
            ValueRef::Real(number) => append(2, &number.to_le_bytes()),
            ValueRef::Text(text) => append(3, text),
            ValueRef::Blob(bytes) => append(4, bytes),
        }
    }
    name::build_uuid_hash(&encoded).to_string()
}
