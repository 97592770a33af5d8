//! The saved cursor of a `timestamp` table: where the next read starts, and whether it may start there.
//!
//! A cursor is saved as text: a time; a row version in hex, then `/` and the history that it belongs to; or one or two
//! serial ids, separated by a comma.
//!
//! Invariant: a cursor is used only while the table has every token that was stored with it. A restore or a rewrite
//! changes values without moving their cursor, and has the table read in full.

use nightload_core::model::{Cell, Column, DateTimeValue, Type, Value};
use nightload_core::sql::{Dialect, Expr};
use nightload_core::{Error, Result};

use crate::plan::{Input, TableMetadata};

/// The cursor to save for the target at `target_index`, once its rows are read.
pub struct NextCursor {
    pub target_index: usize,
    pub value: Option<String>,
    pub tokens: Vec<String>,
}

impl NextCursor {
    pub fn store_in(&self, metadata: &mut TableMetadata) {
        metadata.cursor.clone_from(&self.value);
        metadata.cursor_tokens.clone_from(&self.tokens);
    }

    /// Conditions for the rows that may have changed since `stored`, each wider than the one before.
    pub fn list_conditions(&self, dialect: &dyn Dialect, input: &Input, stored: &TableMetadata) -> Result<Vec<Expr>> {
        let (Some(cursor), Some(saved)) = (&input.cursor, &stored.cursor) else { return Ok(Vec::new()) };
        let has_same_history = self.value.as_deref().is_none_or(|next| split_history(next).1 == split_history(saved).1);
        if !has_same_history || stored.cursor_tokens.iter().any(|token| !self.tokens.contains(token)) {
            log::info!("{} may have been altered or restored, so it is read in full", input.table.name);
            return Ok(Vec::new());
        }
        let starts = if cursor.is_whole_number() { saved.split(',').collect() } else { vec![saved.as_str()] };
        starts.into_iter().map(|start| build_cursor_condition(dialect, cursor, start)).collect()
    }
}

/// The condition for rows at or after the `saved` cursor, and rows that have none.
pub fn build_cursor_condition(dialect: &dyn Dialect, cursor: &Column, saved: &str) -> Result<Expr> {
    let reference = || Expr::unqualified_column(&cursor.name);
    if cursor.is_whole_number() {
        let first_id = saved.split(',').next().and_then(|id| id.parse::<i64>().ok());
        let id = first_id.ok_or_else(|| Error::failed(format!("the saved cursor {saved} is not an integer")))?;
        let is_newer = reference().ge(id);
        return Ok(if cursor.nullable { is_newer.or(reference().is_null()) } else { is_newer });
    }
    let build_parse_error = || Error::failed(format!("the saved cursor {saved} is unreadable"));
    if !cursor.is_time() {
        let version = hex::decode(split_history(saved).0).map_err(|_| build_parse_error())?;
        return Ok(reference().ge(Expr::literal(Value::decode(Cell::Value(&version), cursor)?, cursor)));
    }
    let time = DateTimeValue::parse_instant(saved).ok_or_else(build_parse_error)?;
    let (value, ty) = match cursor.ty {
        Type::Date => (Value::Timestamp(time.floor_to_day()), Type::Timestamp(6)),
        Type::Instant(_) => (Value::Instant(time), Type::INSTANT),
        _ => (Value::Timestamp(time), Type::Timestamp(6)),
    };
    let lower_bound = Expr::literal(value, &dialect.map_column(&Column::new(&cursor.name, ty), false));
    Ok(Expr::ComparableTime(Box::new(reference())).ge(lower_bound).or(reference().is_null()))
}

/// A saved cursor's value, and its history if it is a row version.
fn split_history(saved: &str) -> (&str, &str) {
    saved.split_once('/').unwrap_or((saved, ""))
}
