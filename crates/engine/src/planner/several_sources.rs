//! The parts of a plan that concern a package's several sources.
//!
//! Invariant: a table that was held back never takes the position of one that was not, nor the reverse.

use std::collections::HashMap;

use nightload_core::Result;
use nightload_core::model::Table;

use super::{Plan, Planner};
use crate::config::Diagnostics;
use crate::plan::{Model, SourceSet};
use crate::sources::{SourcePositions, StoredTable};

impl Planner<'_> {
    /// Sets `Model::sources` and `Model::zone`.
    pub(super) fn describe_source_set(&mut self, model: &mut Model) -> Result<()> {
        model.sources = SourceSet {
            declared_names: self.package.list_declared_sources(),
            suspended_names: self.source.list_outages().into_keys().collect(),
            time_zones: self.source.get_time_zones()?,
        };
        model.zone = model.sources.find_common_zone(self.package.list_sources().map(|(name, _)| name)).cloned();
        Ok(())
    }

    /// Stores with each table that reads one of several sources how to plan it while that source is down.
    pub(super) fn record_source_definitions(&mut self, plan: &mut Plan) -> Result<()> {
        if !self.package.has_several_sources() {
            return Ok(());
        }
        let default_schemas = self.source.get_default_schemas()?;
        let source_tables: HashMap<_, &Table> = plan.sources.iter().map(|table| (&table.name, table)).collect();
        for (target, table) in plan.model.targets.iter().zip(&mut plan.tables) {
            let Some(source_table) = target.get_input().and_then(|input| source_tables.get(&input.table.name)) else {
                continue;
            };
            let source_name = &source_table.name.source_name;
            let default_schema = default_schemas.get(source_name).map_or("", String::as_str);
            let stored = StoredTable::new(source_table, default_schema, plan.model.sources.time_zones.get(source_name));
            table.metadata.source_definition = Some(serde_json::to_value(stored)?);
        }
        Ok(())
    }

    /// Has each table reconciled that an edit moves to or from a group that is behind in its source's log.
    pub(super) fn reconcile_regrouped_tables(&self, plan: &mut Plan, diagnostics: &Diagnostics) -> Result<()> {
        let positions =
            SourcePositions::from_stored(self.checkpoint.position.as_ref(), self.package.has_several_sources())?;
        for (target, table) in plan.model.targets.iter().zip(&mut plan.tables) {
            let Some(position) = positions.sources.get(&target.source.source_name) else { continue };
            let Some(stored) = self.table_metadata.get(&target.name) else { continue };
            let is_moved = stored.source_group != target.source_group;
            if is_moved
                && (position.is_lagging(&stored.source_group) || position.is_lagging(&target.source_group))
                && table.metadata.capture_fingerprint.take().is_some()
            {
                let source = &target.source;
                diagnostics.add_notice(format!(
                    "{source} is read in full, since its joins were edited while one was held back"
                ));
            }
        }
        Ok(())
    }
}
