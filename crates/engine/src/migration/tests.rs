//! Schema diffs, without a database.

use nightload_core::Result;
use nightload_core::model::{Column, Table, Type};
use nightload_core::sql::Statement;

use super::{SchemaMigration, diff_schemas};
use crate::plan::TableMetadata;
use crate::test_dialect::TestDialect;
use crate::test_model::TestModel;

fn bind_orders(settings: &str) -> TestModel {
    TestModel::bind(&format!("[[table]]\nsource = 'orders'\n{settings}")).unwrap()
}

/// The table and the metadata that a load with `settings` leaves.
fn build_loaded_table(settings: &str) -> (Table, TableMetadata) {
    let bound = bind_orders(settings);
    let target = &bound.model.targets[0];
    (Table { columns: target.list_columns(), ..Table::new(target.name.clone()) }, bound.build_metadata(target))
}

fn diff_orders(settings: &str, table: &Table, loaded: Option<&TableMetadata>) -> Result<SchemaMigration> {
    diff_schemas(&TestDialect, &mut bind_orders(settings).model.targets[0], table, loaded)
}

fn list_added_columns(migration: &SchemaMigration) -> Vec<&str> {
    let names = migration.alterations.iter().map(|statement| match statement {
        Statement::AddColumn { column, .. } => column.name.as_str(),
        other => panic!("expected only added columns, found {other:?}"),
    });
    names.collect()
}

#[test]
fn unchanged_table_needs_no_migration() {
    let (table, metadata) = build_loaded_table("history = true");
    let migration = diff_orders("history = true", &table, Some(&metadata)).unwrap();
    assert!(migration.alterations.is_empty() && !migration.needs_reconcile);
}

#[test]
fn column_that_is_no_longer_excluded_is_added_and_backfilled() {
    let (table, metadata) = build_loaded_table("exclude = 'amount'");
    let migration = diff_orders("", &table, Some(&metadata)).unwrap();
    assert_eq!(list_added_columns(&migration), ["amount"]);
    assert_eq!(migration.backfill, [2]);
    assert!(migration.needs_reconcile);
}

#[test]
fn soft_deletes_and_history_can_be_added_but_not_removed() {
    let (table, metadata) = build_loaded_table("");
    let migration = diff_orders("deletes = 'soft'", &table, Some(&metadata)).unwrap();
    assert_eq!(list_added_columns(&migration), ["is_deleted", "deleted_at"]);
    metadata.require_same_structure(&build_loaded_table("deletes = 'soft'").1, &table.name).unwrap();

    let settings = "history = true\nsurrogate_key = 'sk'";
    let migration = diff_orders(settings, &table, Some(&metadata)).unwrap();
    assert_eq!(list_added_columns(&migration), ["sk", "valid_from", "valid_to", "is_current"]);
    assert!(migration.rebuilds_key_index && !migration.needs_reconcile);
    let (_, with_history) = build_loaded_table(settings);
    metadata.require_same_structure(&with_history, &table.name).unwrap();

    let error = with_history.require_same_structure(&metadata, &table.name).unwrap_err();
    assert!(error.cause.starts_with("`history` has changed"), "{error}");
}

#[test]
fn adoption_rejects_a_missing_column_and_a_required_extra_one() {
    let (narrow_table, _) = build_loaded_table("exclude = 'amount'");
    assert_eq!(diff_orders("", &narrow_table, None).unwrap_err().cause, "the table has no column `amount`");

    let (mut wide_table, _) = build_loaded_table("");
    wide_table.columns.push(Column { nullable: false, ..Column::new("batch", Type::Int64) });
    let error = diff_orders("", &wide_table, None).unwrap_err();
    assert!(error.cause.starts_with("`batch` is NOT NULL"), "{error}");
}
