//! Turns a package into a `Plan`: fetches the catalogs, binds the package, has the warehouse type its expressions, and
//! compares each target with its existing table.
//!
//! Invariant: planning writes nothing to either database.

mod calendar;
mod capture_handover;
mod cascade_ancestors;
mod collation_weights;
mod column_lists;
mod column_types;
mod dated_replicas;
mod edited_inputs;
mod expressions;
mod history_source;
mod masks;
mod notices;
mod plan;
mod queries;
mod reference_limits;
mod renamed_tables;
mod several_sources;
mod shared_columns;
mod sources;
mod tables;
mod validation;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use nightload_core::connector::Warehouse;
use nightload_core::model::{Table, TableName};
use nightload_core::{Error, ErrorKind, Result};

pub use self::capture_handover::{FormerCopy, list_former_copies};
pub use self::dated_replicas::require_unambiguous_joins;
pub use self::plan::{Plan, TablePlan};
use crate::config::{Diagnostics, Package};
use crate::plan::bind::Binder;
use crate::plan::select::LoweredQueries;
use crate::plan::{Model, TableMetadata, adapt_expressions, split_seventh_digits};
use crate::sources::Sources;
use crate::state::{Checkpoint, StateStore};

/// The two connections, and the state that the warehouse has stored.
pub struct Planner<'a> {
    pub package: &'a Package,
    pub source: &'a mut Sources,
    pub warehouse: &'a mut dyn Warehouse,
    pub store: &'a StateStore,
    /// Every table that the warehouse has.
    pub tables: &'a [TableName],
    pub checkpoint: &'a Checkpoint,
    pub table_metadata: &'a BTreeMap<TableName, TableMetadata>,
}

impl Planner<'_> {
    /// Records each error in `diagnostics` and continues. The plan can be loaded only if there was none.
    ///
    /// `replace` names the tables to recreate. `new_irregular_tables` are the source tables for which a `KeyGuard` has
    /// failed since the metadata was stored.
    pub fn plan_leniently(
        &mut self,
        replace: Option<&[String]>,
        new_irregular_tables: &[TableName],
        diagnostics: &Diagnostics,
    ) -> Result<Plan> {
        let sources = self.describe_sources(diagnostics)?;
        self.plan_sources(sources, replace, new_irregular_tables, diagnostics)
    }

    /// Like [`Self::plan_leniently`], for source tables as `sources` describes them.
    pub fn plan_sources(
        &mut self,
        sources: HashMap<String, Table>,
        replace: Option<&[String]>,
        new_irregular_tables: &[TableName],
        diagnostics: &Diagnostics,
    ) -> Result<Plan> {
        self.require_masked_columns(&sources, diagnostics);
        self.require_shared_columns(&sources, diagnostics);
        if let Some(table_metadata) = &self.follow_renamed_tables(&sources, diagnostics)? {
            let mut planner =
                Planner { source: &mut *self.source, warehouse: &mut *self.warehouse, table_metadata, ..*self };
            return planner.plan_sources(sources, replace, new_irregular_tables, diagnostics);
        }
        let irregular_metadata = self.table_metadata.values().filter(|stored| stored.has_irregular_keys);
        let irregular_tables =
            irregular_metadata.map(|stored| &stored.source).chain(new_irregular_tables).cloned().collect();
        let mut model = self.build_model(&sources, &irregular_tables, diagnostics)?;
        self.require_unclaimed_targets(&model, diagnostics)?;
        self.check_masks(&model, replace, diagnostics)?;
        let tables = self.plan_tables(&mut model, replace, diagnostics)?;

        let mismatched_targets = model.targets.iter().filter(|target| target.has_mismatched_collation());
        let mut mismatched_tables: Vec<_> = mismatched_targets.map(|target| target.source.clone()).collect();
        mismatched_tables.retain(|table| !irregular_tables.contains(table));
        // Planning again would record each error twice.
        let has_errors = (0..self.package.tables.len()).any(|index| diagnostics.has_table_errors(index));
        if !mismatched_tables.is_empty() && !has_errors {
            return self.plan_leniently(replace, &[new_irregular_tables, &mismatched_tables].concat(), diagnostics);
        }

        collation_weights::load_collation_weights(&model)?;
        let mut plan = Plan::new(model, tables, sources.into_values().collect());
        for (index, target) in plan.model.targets.iter().enumerate() {
            diagnostics.collect_error(target.config_index, self.validate_target(&plan, index));
        }
        for index in 0..plan.tables.len() {
            let config_index = plan.model.targets[index].config_index;
            if !diagnostics.has_table_errors(config_index) {
                let location = self.package.locate_table(config_index);
                let planned = self.plan_history_source(&mut plan, index);
                diagnostics
                    .collect_error(config_index, planned.map_err(|error| location.add_location("history_from", error)));
            }
        }
        self.retain_dated_replicas(&mut plan)?;
        self.record_source_definitions(&mut plan)?;
        self.reconcile_regrouped_tables(&mut plan, diagnostics)?;
        capture_handover::inherit_fingerprints(&mut plan, self.table_metadata);
        masks::record_clear_inputs(&mut plan, self.table_metadata);
        reference_limits::record_reference_limits(&mut plan, self.table_metadata);
        edited_inputs::backfill_edited_inputs(&mut plan, self.package, self.table_metadata);
        plan.notices = [diagnostics.take_notices(), self.list_table_notices(&plan)].concat();
        Ok(plan)
    }

    /// Binds the package, gives every field its type, and sorts the targets.
    fn build_model(
        &mut self,
        sources: &HashMap<String, Table>,
        irregular_tables: &BTreeSet<TableName>,
        diagnostics: &Diagnostics,
    ) -> Result<Model> {
        let declared_types = column_types::resolve_declared_types(self.package, self.warehouse, diagnostics)?;
        let binder = Binder {
            package: self.package,
            dialect: self.store.dialect,
            queries: &LoweredQueries::default(),
            diagnostics,
            sources,
            declared_types: &declared_types,
            warehouse_schema: &self.store.schema,
            warehouse_tables: self.tables,
            irregular_tables,
            table_metadata: self.table_metadata,
        };
        let queries = self.lower_queries(&binder)?;
        let mut model = self.bind_typed_model(&Binder { queries: &queries, ..binder })?;
        model.sort_targets(self.package)?;
        model.assign_source_groups();
        Ok(model)
    }

    /// The targets are in the order of the package file, before the hidden ones.
    fn bind_typed_model(&mut self, binder: &Binder<'_>) -> Result<Model> {
        let Binder { package, dialect, diagnostics, declared_types, .. } = *binder;
        let mut model = column_types::bind_package(binder)?;
        self.describe_source_set(&mut model)?;
        let existing_tables = self.warehouse.describe_tables(&model.list_target_names())?;
        for (target, existing) in model.targets.iter_mut().zip(existing_tables) {
            target.existing = existing;
        }
        declared_types.apply_to_fields(package, &mut model, diagnostics);
        split_seventh_digits(dialect, &mut model, self.table_metadata);
        column_types::resolve_sort_collations(self.warehouse, &mut model)?;
        adapt_expressions(dialect, package, &mut model, diagnostics);
        for target_index in 0..model.targets.len() {
            self.resolve_expression_types(&mut model, target_index, diagnostics)?;
            self.resolve_calendar_types(&mut model.targets[target_index], diagnostics);
        }
        column_types::cast_declared_values(package, declared_types, self.warehouse, &mut model, diagnostics)?;
        Ok(model)
    }
}

/// Whether the warehouse has rejected a statement for its text, and not for the state of the connection.
fn is_sql_error(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::Failed | ErrorKind::InvalidData)
}
