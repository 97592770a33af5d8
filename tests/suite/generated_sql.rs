//! The SQL that maintains a small star schema, in each dialect, for review. A snapshot shows that the text changed;
//! only the conformance tests show that it is right.
//!
//! ClickHouse's connector turns each write into inserts of row versions. Its snapshot has the statements before that
//! step, with ClickHouse's types and expressions.

use std::collections::HashSet;

use lazy_regex::regex;
use nightload_connectors::REGISTRY;
use nightload_core::connector::{ConnectionString, query_records};
use nightload_core::model::{Column, DateTimeValue, Table, Type};
use nightload_core::sql::{Expr, FunctionKind, Select, Statement, TableAlias, render_standard_statement};
use nightload_engine::commands::pending::Backlog;
use nightload_engine::config::Package;
use nightload_engine::sqlgen::{PlannedStatement, StatementBuilder};

use crate::database::{Database, DatabaseKind};
use crate::fixture::TestFixture;

const SOURCE_SCHEMA: &str = "
    CREATE TABLE customers (id int PRIMARY KEY, name varchar(40), segment varchar(9));
    CREATE TABLE orders (id int PRIMARY KEY, customer int, ordered_at {time}, amount int);
    CREATE TABLE regions (id int PRIMARY KEY, name varchar(40))";

const PACKAGE: &str = "
[[table]]
source = 'customers'
kind = 'dimension'
surrogate_key = 'sk'
history = ['segment']
[[table]]
source = 'orders'
kind = 'fact'
lookup.customer_sk = { dimension = 'customers', on = ['customer'], at = 'ordered_at' }
[[table]]
source = 'regions'
";

#[test]
fn in_clickhouse() {
    insta::assert_snapshot!("clickhouse", render_star_schema_sql(DatabaseKind::ClickHouse));
}

#[test]
fn in_postgres() {
    insta::assert_snapshot!("postgres", render_star_schema_sql(DatabaseKind::Postgres));
}

#[test]
fn in_sqlite() {
    insta::assert_snapshot!("sqlite", render_star_schema_sql(DatabaseKind::Sqlite));
}

#[test]
fn in_sqlserver() {
    insta::assert_snapshot!("sqlserver", render_star_schema_sql(DatabaseKind::SqlServer));
}

fn render_star_schema_sql(warehouse: DatabaseKind) -> String {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, warehouse);
    fixture.source.execute(SOURCE_SCHEMA);
    fixture.write_package(PACKAGE);
    fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
    let connection_string = ConnectionString::new(&fixture.warehouse.url, "".as_ref()).unwrap();
    let dialect = REGISTRY.open_warehouse(&connection_string, &Default::default()).unwrap().dialect();
    let package = Package::read(&fixture.get_package_path(), REGISTRY).unwrap();
    let backlog = Backlog::open(&package, false).unwrap();
    let model = &backlog.plan.model;

    let mut script = String::new();
    for (index, target) in model.targets.iter().enumerate() {
        script += &format!("-- {}\n\n", target.name.name);
        for planned in build_statements(StatementBuilder::new(dialect, model, index, 1)) {
            let sql = match (warehouse, &planned.statement) {
                // The connector defines these itself, and the standard renderer has no form for them.
                (DatabaseKind::ClickHouse, Statement::CreateTemporaryTable { .. } | Statement::CreateIndex { .. }) => {
                    continue;
                }
                (DatabaseKind::ClickHouse, statement) => render_standard_statement(dialect, statement).unwrap(),
                (_, statement) => dialect.render_statement(statement).unwrap(),
            };
            if !sql.is_empty() {
                script +=
                    &regex!(r" (FROM|WHERE|SET|UNION ALL|(?:LEFT |CROSS |INNER )?JOIN) ").replace_all(&sql, "\n  $1 ");
                script += ";\n\n";
            }
        }
    }
    // A test database has a random name, and other names contain a hash of it.
    regex!(r"_[0-9a-f]{8,}").replace_all(&script, "_<hash>").into_owned()
}

/// The statements that create a target, and those that apply one batch of staged changes to it.
fn build_statements(builder: StatementBuilder<'_>) -> Vec<PlannedStatement> {
    let target = builder.target;
    let mut statements = Vec::from(builder.create_schema_and_table(&target.name, target.list_columns()));
    statements.extend(builder.create_indexes(&Table::new(target.name.clone()), "", true));
    statements.push(builder.create_stage());
    let stage = builder.get_stage();
    statements.extend(builder.insert_inferred_members(&stage));
    let rows = builder.resolve_lookups(&stage).unwrap();
    statements.extend(builder.delete_rows());
    statements.extend(builder.flag_key_only_deletes());
    if target.history {
        statements.extend(builder.write_versions(&rows, false));
    } else {
        statements.push(builder.update_existing_rows(&rows, None));
        statements.push(builder.insert_missing_rows(&rows, None));
    }
    let clock = DateTimeValue::parse_instant("2027-01-04T00:00:00Z").unwrap();
    statements.extend(builder.record_future_dated_rows(&stage, clock).unwrap());
    statements
}

#[test]
fn row_hashes_tell_rows_apart_and_functions_are_classified() {
    use DatabaseKind::{ClickHouse, Postgres, SqlServer, Sqlite};
    for (kind, volatile) in [(Sqlite, "random"), (Postgres, "random"), (SqlServer, "newid"), (ClickHouse, "rand")] {
        let database = Database::new(kind);
        let connection_string = ConnectionString::new(&database.url, "".as_ref()).unwrap();
        let mut warehouse = REGISTRY.open_warehouse(&connection_string, &Default::default()).unwrap();
        let dialect = warehouse.dialect();
        let types = [Type::TEXT, Type::TEXT, Type::Decimal(Some((9, 2))), Type::INSTANT];
        let columns = types.map(|ty| dialect.map_column(&Column::new("c", ty), false));
        let mut compute_hash = |row: &str| {
            let values = row.split(',').map(|value| Expr::Native(value.to_owned())).zip(columns.clone());
            let hash = Select::default().add_named_column("hash", Expr::RowHash(values.collect()));
            let records = query_records(&mut *warehouse, &[("hash", Type::Uuid)], &Select::scan(hash, TableAlias("h")));
            records.unwrap()[0].get_text(0).to_owned()
        };
        let rows = ["'ab',''", "'a','b'", "'A','b'", "'a ','b'", "'ab',NULL", "NULL,'ab'", "'a','b',3", "'a','b',3.5"];
        assert_eq!(HashSet::from(rows.map(&mut compute_hash)).len(), rows.len(), "{kind:?}");
        assert_eq!(compute_hash("'a','b',3,NULL"), compute_hash("'a','b',3.0,NULL"), "{kind:?}");

        let kinds = warehouse.classify_functions(&["abs", "sum", "rank", volatile].map(str::to_owned)).unwrap();
        let expected =
            [("sum", FunctionKind::Aggregate), ("rank", FunctionKind::Aggregate), (volatile, FunctionKind::Volatile)];
        assert_eq!(kinds, expected.map(|(name, kind)| (name.to_owned(), kind)).into(), "{kind:?}");
    }
}
