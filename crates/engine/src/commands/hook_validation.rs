//! Finds broken `before` and `after` steps for `check`. Steps are compiled, never run, and the transaction is rolled back.

use nightload_core::connector::{Transaction, TransactionMode};
use nightload_core::sql::{HookStatement, Statement};
use nightload_core::{Error, ErrorKind, Result};

use crate::config::Diagnostics;
use crate::pipeline::{WarehouseSession, check_run_steps};
use crate::plan::{HookAnalyzer, Model, Target};
use crate::planner::TablePlan;
use crate::sqlgen::StatementBuilder;
use crate::state::{PACKAGES, RUNS, TABLES};

/// `tables` has one entry for each target of `model`.
pub fn validate_hooks(
    warehouse_session: &mut WarehouseSession<'_>,
    model: &Model,
    tables: &[TablePlan],
    diagnostics: &Diagnostics,
) -> Result<()> {
    let is_pending =
        |target: &Target, table: &TablePlan| target.existing.is_none() || !table.migration.alterations.is_empty();
    let mut analyzer = HookAnalyzer::default();
    for (target, table) in model.targets.iter().zip(tables) {
        if is_pending(target, table) {
            analyzer.add_unresolved_name(&target.name.name);
        }
    }
    if !warehouse_session.is_loaded() {
        [PACKAGES, RUNS, TABLES].iter().for_each(|layout| analyzer.add_unresolved_name(layout.name));
    }
    validate_run_steps(warehouse_session, &mut analyzer, "before", diagnostics)?;
    for (index, target) in model.targets.iter().enumerate().filter(|(_, target)| target.has_hooks()) {
        let builder = StatementBuilder::new(warehouse_session.store.dialect, model, index, 0);
        let mut scratch_tables = Vec::new();
        if diagnostics.has_table_errors(target.config_index) {
            // The columns of a table with errors are not known.
            analyzer.add_unresolved_name(&builder.get_temporary_table("changes").name);
            analyzer.add_unresolved_name(&format!("#{}", builder.get_temporary_table("changes").name));
            analyzer.add_unresolved_name(&target.name.name);
        } else {
            scratch_tables.extend(
                builder.fill_changes_table(&builder.get_stage()).into_iter().take(1).map(|step| step.statement),
            );
        }
        let needs_substitute = is_pending(target, &tables[index]) && !diagnostics.has_table_errors(target.config_index);
        scratch_tables.extend(needs_substitute.then(|| create_substitute(builder)));
        analyzer.follows_procedure = false;
        for (key, steps) in [("before", &target.before_hooks), ("after", &target.after_hooks)] {
            for (step_index, sql) in steps.iter().enumerate() {
                let sql = expand_placeholders(builder, sql, needs_substitute);
                let statements = analyzer.analyze_hook(builder.dialect, &sql)?;
                if let Some(error) = compile_step(warehouse_session, key, &statements, &scratch_tables)? {
                    let location = warehouse_session.package.locate_table(target.config_index);
                    diagnostics.add_error(location.add_location(&format!("{key}.{step_index}"), error));
                }
            }
        }
    }
    validate_run_steps(warehouse_session, &mut analyzer, "after", diagnostics)
}

/// Compiles the steps at `key` under `[run]`.
fn validate_run_steps(
    warehouse_session: &mut WarehouseSession<'_>,
    analyzer: &mut HookAnalyzer,
    key: &str,
    diagnostics: &Diagnostics,
) -> Result<()> {
    let package = warehouse_session.package;
    let dialect = warehouse_session.store.dialect;
    let errors = check_run_steps(package, dialect);
    if !errors.is_empty() {
        errors.into_iter().for_each(|error| diagnostics.add_error(error));
        return Ok(());
    }
    analyzer.follows_procedure = false;
    for (_, step_index, sql) in package.run.list_steps().filter(|(step_key, ..)| *step_key == key) {
        let statements = analyzer.analyze_hook(dialect, sql)?;
        if let Some(error) = compile_step(warehouse_session, key, &statements, &[])? {
            diagnostics.add_error(package.add_location(&["run", key, &step_index.to_string()], error));
        }
    }
    Ok(())
}

/// Returns the error for a step that the warehouse refuses.
fn compile_step(
    warehouse_session: &mut WarehouseSession<'_>,
    key: &str,
    statements: &[HookStatement],
    scratch_tables: &[Statement],
) -> Result<Option<Error>> {
    let mut transaction = Transaction::begin(&mut *warehouse_session.warehouse, TransactionMode::Read)?;
    transaction.execute_statements(scratch_tables)?;
    let compiled = transaction.get_warehouse()?.compile_step(statements);
    transaction.roll_back()?;
    match compiled {
        Ok(()) => Ok(None),
        Err(error) if error.kind == ErrorKind::Transient => Err(error),
        Err(error) => {
            let cause = format!("the warehouse refuses the `{key}` step: {}", error.cause);
            Ok(Some(Error::setup(cause, "correct the SQL, or create and grant what it names")))
        }
    }
}

/// An empty temporary table with the columns that the target will have.
fn create_substitute(builder: StatementBuilder<'_>) -> Statement {
    let mut columns = builder.target.list_columns();
    for existing in builder.target.existing.iter().flat_map(|table| &table.columns) {
        if columns.iter().all(|column| column.name != existing.name) {
            columns.push(existing.clone());
        }
    }
    let columns = columns.iter().map(|column| column.copy_without_constraints(&column.name)).collect();
    Statement::CreateTemporaryTable { table: builder.get_temporary_table("target"), columns, index: Vec::new() }
}

fn expand_placeholders(builder: StatementBuilder<'_>, sql: &str, has_substitute: bool) -> String {
    // ON CONFLICT needs the target's own indexes.
    let target = match has_substitute && !sql.to_uppercase().contains("CONFLICT") {
        true => builder.dialect.render_table_name(&builder.get_temporary_table("target")),
        false => builder.dialect.render_table_name(&builder.target.name),
    };
    builder.expand_hook(sql, &target)
}
