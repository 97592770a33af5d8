//! Binds package files to a small fixed catalog, for tests that need no database.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use nightload_core::Result;
use nightload_core::model::{Column, Index, Table, TableName, Type};

use crate::config::{Diagnostics, Package};
use crate::plan::bind::Binder;
use crate::plan::{DeclaredTypes, Model, TableMetadata, Target};
use crate::test_dialect::TestDialect;

const HEADER: &str = "name = 'shop'\nsource.url = 'test:source'\nwarehouse.url = 'test:warehouse'\n";

pub struct TestModel {
    pub package: Package,
    pub model: Model,
}

/// A table whose primary key is `id`.
fn build_source_table(name: &str, other_columns: &[(&str, Type)]) -> (String, Table) {
    let mut table = Table::new(TableName::new("app", name));
    for (id, (column_name, ty)) in (1..).zip([("id", Type::Int64)].iter().chain(other_columns)) {
        table.columns.push(Column {
            id,
            nullable: id > 1,
            native: format!("{ty:?}"),
            ..Column::new(*column_name, *ty)
        });
    }
    table.indexes.push(Index { columns: vec!["id".to_owned()], primary: true, unique: true });
    (name.to_owned(), table)
}

impl TestModel {
    /// `tables` has the `[[table]]` entries of a package file. The targets are not sorted yet.
    pub fn bind(tables: &str) -> Result<Self> {
        let package = Package::parse(format!("{HEADER}{tables}"), Path::new("shop.toml"), Default::default())?;
        let order_columns = [("customer_id", Type::Int64), ("amount", Type::Int64), ("placed_at", Type::INSTANT)];
        let sources = HashMap::from([
            build_source_table("orders", &order_columns),
            build_source_table("customers", &[("name", Type::TEXT), ("region_id", Type::Int64)]),
            build_source_table("regions", &[("name", Type::TEXT)]),
        ]);
        let diagnostics = Diagnostics::default();
        let binder = Binder {
            package: &package,
            dialect: &TestDialect,
            diagnostics: &diagnostics,
            sources: &sources,
            declared_types: &DeclaredTypes::default(),
            queries: &Default::default(),
            warehouse_schema: "dw",
            warehouse_tables: &[],
            irregular_tables: &BTreeSet::new(),
            table_metadata: &BTreeMap::new(),
        };
        let bound = binder.bind();
        let model = diagnostics.into_result(bound)?;
        Ok(Self { package, model })
    }

    pub fn build_metadata(&self, target: &Target) -> TableMetadata {
        TableMetadata::from_target(target, &self.package, &self.model.list_target_names(), &self.model.schema)
    }
}
