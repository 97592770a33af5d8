//! The keys that the log changes after the warehouse's checkpoint, within the memory budget.

use std::collections::{HashMap, HashSet};

use nightload_core::model::{Position, RowWriter};
use nightload_core::{Error, Result};

use crate::commands::pending::Backlog;
use crate::pipeline::KeyHasher;
use crate::sqlgen::StatementBuilder;

const BYTES_PER_KEY: usize = 32;

#[derive(Clone, Default)]
pub struct PendingKeys {
    /// After a truncate, every key is pending.
    is_truncated: bool,
    key_hashes: HashSet<u128>,
}

impl PendingKeys {
    pub fn contains(&self, key_hash: u128) -> bool {
        self.is_truncated || self.key_hashes.contains(&key_hash)
    }
}

/// For each target, the keys that the log changes between the checkpoint and `end`.
pub fn find_pending_keys(backlog: &mut Backlog<'_>, end: &Position) -> Result<Vec<PendingKeys>> {
    let model = backlog.plan.model.clone();
    let mut pending = vec![PendingKeys::default(); model.targets.len()];
    if backlog.targets.is_empty() {
        return Ok(pending);
    }
    let mut targets = HashMap::new();
    for (index, target) in model.targets.iter().enumerate() {
        let converter = StatementBuilder::new(backlog.session.warehouse_session.store.dialect, &model, index, 0)
            .build_batch_encoder()
            .key;
        targets.insert(&target.name, (index, converter, target.list_compared_key_columns()));
    }
    let max_key_count = backlog.session.warehouse_session.package.memory.0 / BYTES_PER_KEY;
    let mut key_count = 0;
    let mut source_buffer = Vec::new();
    let mut warehouse_buffer = Vec::new();
    let mut hasher = KeyHasher::default();
    backlog.visit_all_changes(end, &mut |change| {
        let (index, converter, key_columns) = &targets[&change.target.name];
        let pending = &mut pending[*index];
        pending.is_truncated |= change.row.is_none();
        let Some(row) = change.row.filter(|_| !pending.is_truncated) else { return Ok(()) };

        let mut source_key = RowWriter::reuse(&mut source_buffer, change.options.key.len());
        change.options.key.iter().for_each(|index| source_key.write_cell(row.cell(*index)));
        let mut warehouse_key = RowWriter::reuse(&mut warehouse_buffer, change.options.key.len());
        converter.write(source_key.finish(), true, &mut warehouse_key)?;
        let key_hash = hasher.hash_key(warehouse_key.finish(), key_columns, converter.key())?;
        key_count += usize::from(pending.key_hashes.insert(key_hash));
        if key_count > max_key_count {
            let cause = "more keys have changed since the last load than `memory` can hold";
            return Err(Error::setup(cause, "run `nightload run` first"));
        }
        Ok(())
    })?;
    Ok(pending)
}
