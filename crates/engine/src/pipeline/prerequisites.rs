//! What must hold before capture is set up and tables are read in full. `nightload check` reports the same.
//!
//! Invariant: the checks change neither database.

use nightload_core::connector::{Source, Transaction, TransactionMode, count_rows};
use nightload_core::model::{Diagnostic, Severity, Table};
use nightload_core::sql::{Expr, Function, Select, Statement, TableAlias, join_list};
use nightload_core::{ErrorKind, Result};

use super::snapshot::past_versions::check_past_versions;
use crate::apply::ChangeApplier;
use crate::config::{DeletePolicy, Package};
use crate::plan::{Input, Target};
use crate::planner::Plan;
use crate::sqlgen::StatementBuilder;
use crate::state::{Session, WarehouseSession};

impl Session<'_> {
    /// Returns a diagnostic for each prerequisite, met or not.
    pub fn check_prerequisites(&mut self, plan: &Plan) -> Result<Vec<Diagnostic>> {
        let model = &plan.model;
        let warehouse_session = &mut self.warehouse_session;
        let mut diagnostics = self.source.check_prerequisites(&model.captured_tables, &model.list_source_tables())?;
        let mut schemas: Vec<_> = model.targets.iter().filter_map(|target| target.name.schema.as_deref()).collect();
        schemas.push(&model.schema);
        schemas.sort_unstable();
        schemas.dedup();
        diagnostics.extend(warehouse_session.warehouse.check_privileges(&schemas)?);
        let describe_target =
            |target: &Target| Table { columns: target.list_columns(), ..Table::new(target.name.clone()) };
        let tables: Vec<_> = model.targets.iter().map(describe_target).collect();
        diagnostics.extend(warehouse_session.warehouse.check_table_support(&tables)?);
        if diagnostics.iter().any(|diagnostic| diagnostic.severity == Severity::Blocker) {
            return Ok(diagnostics);
        }
        for statement in plan.tables.iter().flat_map(|table| &table.migration.alterations) {
            let Statement::AlterColumn { table, column } = statement else { continue };
            match warehouse_session.warehouse.check_column_change(table, column) {
                Err(error) if error.kind == ErrorKind::Setup => diagnostics.push(error.add_context(table).into()),
                result => result?,
            }
        }

        let is_new = |index: &usize| !warehouse_session.table_metadata.contains_key(&model.targets[*index].name);
        let new_targets: Vec<_> = (0..model.targets.len()).filter(is_new).collect();
        for input in new_targets.iter().filter_map(|index| model.targets[*index].get_input()) {
            if !input.key.is_empty() && !input.enforces_key() {
                diagnostics.push(check_unique_key(&mut *self.source, input)?);
            }
        }
        for index in 0..model.targets.len() {
            let builder = StatementBuilder::new(warehouse_session.store.dialect, model, index, 0);
            diagnostics.extend(check_past_versions(&mut *self.source, builder)?);
        }
        for index in new_targets {
            if model.targets[index].existing.is_some() && !plan.tables[index].is_replaced {
                diagnostics.push(check_adoption(warehouse_session, plan, index)?);
            }
        }
        Ok(diagnostics)
    }
}

fn check_unique_key(source: &mut dyn Source, input: &Input) -> Result<Diagnostic> {
    let name = &input.table.name;
    let duplicate_keys = Select::scan_unaliased(name)
        .add_named_column("one", 1)
        .group_by(input.list_key_columns().iter().map(|column| Expr::unqualified_column(&column.name)))
        .set_having(Function::Count.call([]).gt(1));
    Ok(match count_rows(source.connection(), Select::scan(duplicate_keys, TableAlias("d")))? {
        0 => Diagnostic::ok(format!("the key of {name} is unique")),
        count => Diagnostic::new(
            Severity::Blocker,
            format!("the key of {name} is not unique: {count} values belong to more than one row"),
            "name columns that are unique in `key`",
        ),
    })
}

/// Checks the rows of an existing warehouse table that the package has not loaded before.
fn check_adoption(
    warehouse_session: &mut WarehouseSession<'_>,
    plan: &Plan,
    target_index: usize,
) -> Result<Diagnostic> {
    let mut applier =
        ChangeApplier::new(Transaction::begin(&mut *warehouse_session.warehouse, TransactionMode::Read)?, plan, 0);
    let builder = applier.get_builder(target_index);
    if !plan.tables[target_index].migration.added_key.is_empty() {
        return describe_replaced_rows(applier, target_index);
    }
    applier.add_statements(builder.require_adoptable());
    let null_key_row_count = match builder.count_null_key_rows().filter(|_| !builder.lacks_generated_key()) {
        Some(count) => applier.query_row_count(count),
        None => applier.execute_pending().map(|_| 0),
    };
    applier.roll_back()?;
    let target = &plan.model.targets[target_index];
    match null_key_row_count {
        Ok(0) => Ok(Diagnostic::ok(format!("{} can be adopted", target.name))),
        Ok(row_count) => Ok(describe_null_key_rows(warehouse_session.package, target, row_count)),
        Err(error) if error.kind == ErrorKind::Setup => Ok(error.into()),
        Err(error) => Err(error),
    }
}

/// Says what the first run does to the rows of a table that has no column for the key.
fn describe_replaced_rows(mut applier: ChangeApplier<'_>, target_index: usize) -> Result<Diagnostic> {
    let builder = applier.get_builder(target_index);
    let target = builder.target;
    let migration = &applier.plan.tables[target_index].migration;
    let [count_kept, count_replaced] = builder.count_kept_and_replaced_rows(&migration.alterations);
    let kept_count = applier.query_row_count(count_kept)?;
    let replaced_count = applier.query_row_count(count_replaced)?;
    applier.roll_back()?;
    let key = join_list(&migration.added_key, |index| format!("`{}`", target.fields[*index].column.name));
    let action = if target.deletes == DeletePolicy::Hard { "deletes" } else { "flags" };
    Ok(Diagnostic::new(
        Severity::Warning,
        format!(
            "{} has no column for the key: the first run adds {key}, leaves the {kept_count} rows that `keep` protects, \
             {action} the other {replaced_count} and loads the source's rows",
            target.name
        ),
        "leave the source rows that kept rows stand for out with `where`, or they are counted twice",
    ))
}

/// Rows with NULL in their key match no source row, so each would be loaded again unless `deletes` removes or flags it.
fn describe_null_key_rows(package: &Package, target: &Target, row_count: u64) -> Diagnostic {
    let settings = package.tables[target.config_index].get_ref();
    let key = join_list(target.list_key_fields(), |field| format!("`{}`", field.column.name));
    let text = format!("{} has {row_count} rows with NULL in its key ({key}), which match no source row", target.name);
    let other_choice = if package.get_start_at().is_some() {
        "remove `start_at` and write out `deletes`"
    } else if target.has_hooks() {
        // A hook finds a row's old values by its key, so it could not subtract these rows from a total.
        "remove `before` and `after` for the first run and write out `deletes`"
    } else if target.deletes == DeletePolicy::Ignore || settings.deletes.is_none() && settings.keep.is_none() {
        "write out deletes = \"hard\" or \"soft\""
    } else {
        let action = if target.deletes == DeletePolicy::Hard { "deletes" } else { "flags" };
        return Diagnostic::new(
            Severity::Warning,
            format!("{text}: the first run {action} them and loads the source's rows"),
            "to preserve them, fill in their key or protect them with `keep`",
        );
    };
    let remedy = format!("fill in their key, protect them with `keep`, or {other_choice} to have them replaced");
    Diagnostic::new(Severity::Blocker, text, remedy)
}
