//! The refused rows of a table with no key.
//!
//! Invariant: for each hash, the table and its quarantine together have as many copies as the source.

use std::collections::HashMap;

use nightload_core::Result;
use nightload_core::model::{Rows, Value};

use super::constraints::KeyEncoder;
use crate::apply::ChangeApplier;
use crate::compaction::{ChangeBatch, Operation};
use crate::sqlgen::StatementBuilder;

impl ChangeApplier<'_> {
    /// Takes each delete that has a refused copy out of `batch`, and that copy out of the quarantine.
    pub(in crate::apply) fn cancel_refused_copies(
        &mut self,
        builder: StatementBuilder<'_>,
        batch: &mut ChangeBatch,
    ) -> Result<()> {
        let target = builder.target;
        let refused_rows = self.take_refused_rows(target, batch);
        if refused_rows.is_empty() {
            return Ok(());
        }
        let encoder = KeyEncoder::new(target);
        let mut copies_by_hash = HashMap::<_, Vec<_>>::new();
        for row in refused_rows {
            copies_by_hash.entry(encoder.encode_key(row.key.as_row().cells())?).or_default().push(row);
        }
        let operation_column = &builder.build_batch_encoder().change_columns[0];
        let mut remaining_rows = Rows::default();
        for row in batch.complete_rows.iter() {
            let operation = Value::decode(row.cell(target.fields.len()), operation_column)?.as_int();
            let hash = encoder.encode_key(target.key.iter().map(|index| row.cell(*index)))?;
            let is_delete = operation == Some(Operation::Delete as i64);
            if is_delete && copies_by_hash.get_mut(&hash).and_then(Vec::pop).is_some() {
                batch.counts.deleted -= 1;
            } else {
                remaining_rows.push(row);
            }
        }
        batch.complete_rows = remaining_rows.into();
        self.quarantine.get_rows_mut(target).refused.extend(copies_by_hash.into_values().flatten());
        Ok(())
    }
}
