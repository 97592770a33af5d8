//! Transactions, locks and logins of a SQL Server warehouse.

use std::sync::Arc;

use fake_sqlserver::{Fault, Options, PASSWORD, When};
use nightload_connectors::REGISTRY;
use nightload_core::ErrorKind;
use nightload_core::connector::{Warehouse, WarehouseSettings};
use nightload_core::model::{Cell, Column, Rows, Severity, TableName, Type, Value};
use nightload_core::sql::{Expr, JoinHint, Query, Relation, RowMatch, Select, Statement, TableAlias, TableKind};
use test_support::sqlserver::{Database, parse_url};

use crate::types::open_warehouse;

fn build_hook(sql: &str) -> Statement {
    Statement::Hook(sql.to_owned())
}

/// Statements that fill the temporary table `stage` with the numbers below `count`, in a column of this name.
fn build_stage_statements(warehouse: &dyn Warehouse, name: &str, count: i64) -> [Statement; 2] {
    let (table, mut rows) = (TableName::new_temporary("stage"), Rows::default());
    let columns = vec![warehouse.dialect().map_column(&Column::new(name, Type::Int32), false)];
    (0..count).for_each(|id| rows.start_row(1).write_cell_with(|out| Value::Int(id).encode(&columns[0], out)).unwrap());
    [
        Statement::CreateTemporaryTable {
            table: table.clone(),
            columns: columns.clone(),
            index: vec![Expr::unqualified_column(name)],
        },
        Statement::BulkLoad { table, kind: TableKind::Temporary, columns, key: vec![0], rows: Arc::new(rows) },
    ]
}

#[test]
fn each_statement_reports_its_rows_and_temporary_tables_start_empty() {
    let database = Database::new();
    database.execute("CREATE TABLE t (id int IDENTITY PRIMARY KEY, v int)");
    let (mut warehouse, table) = (open_warehouse(&database), TableName::new("dbo", "t"));
    let columns = warehouse.describe_tables(std::slice::from_ref(&table)).unwrap().remove(0).unwrap().columns;
    let matching = |name: &str| {
        Some(RowMatch {
            relation: Relation::Native("[#stage]".into()),
            on: vec![(TableAlias::TARGET.named("id"), TableAlias::SOURCE.named(name))],
            joins: JoinHint::Seek,
        })
    };
    let statements = [
        &build_stage_statements(warehouse.as_ref(), "a", 2000)[..],
        &[Statement::Insert {
            table: table.clone(),
            columns,
            query: Query::Native("SELECT a, 0 FROM [#stage]".into()),
            joins: JoinHint::Scan,
        }],
        &build_stage_statements(warehouse.as_ref(), "a", 5),
        &[Statement::Update {
            table: table.clone(),
            from: matching("a"),
            set: vec![("v".into(), TableAlias::SOURCE.named("a"))],
            filter: Expr::TRUE,
        }],
        &build_stage_statements(warehouse.as_ref(), "b", 3),
        &[Statement::Delete { table, from: matching("b"), filter: TableAlias::TARGET.named("v").gt(0) }],
        &[Statement::Count { rows: Select::scan_native("t"), joins: JoinHint::Scan }],
    ];
    warehouse.begin_write().unwrap();
    assert_eq!(warehouse.execute_statements(&statements.concat()).unwrap(), [0, 2000, 2000, 0, 5, 5, 0, 3, 2, 1998]);
    warehouse.commit_transaction().unwrap();
    assert_eq!(database.query_rows("SELECT SUM(v) FROM t"), ["7"]);

    warehouse.begin_write().unwrap();
    warehouse.execute_statements(&build_stage_statements(warehouse.as_ref(), "c", 1)).unwrap();
    let found = warehouse.describe_query("SELECT c * 1.5 AS x FROM [#stage]").unwrap();
    assert_eq!((found[0].name.as_str(), found[0].ty), ("x", Type::Decimal(Some((13, 1)))));
}

#[test]
fn nothing_commits_after_a_statement_has_failed() {
    let database = Database::new();
    database.execute("CREATE TABLE t (id int PRIMARY KEY)");
    let mut warehouse = open_warehouse(&database);
    for failing in ["INSERT t VALUES (1)", "SELEC 1 2", "SELECT * FROM missing", "ROLLBACK", "RAISERROR ('no', 16, 1)"]
    {
        warehouse.begin_write().unwrap();
        let error = warehouse
            .execute_statements(&[
                build_hook("INSERT t VALUES (1)"),
                build_hook(failing),
                build_hook("INSERT t VALUES (2)"),
            ])
            .unwrap_err();
        assert!(error.cause.contains("step failed"), "{error}");
        assert!(
            warehouse.execute_statements(&[build_hook("INSERT t VALUES (3)")]).is_err()
                && warehouse.commit_transaction().is_err()
        );
        warehouse.roll_back_transaction().unwrap();
        assert_eq!(database.query_rows("SELECT COUNT(*) FROM t"), ["0"], "{failing}");
    }
}

#[test]
fn a_lock_has_one_holder_and_outlives_transactions() {
    let database = Database::new();
    let (mut first, mut second) = (open_warehouse(&database), open_warehouse(&database));
    first.begin_write().unwrap();
    first.execute_statements(&[build_hook("SELECT 1")]).unwrap();
    assert!(first.try_acquire_lock("shop").unwrap());
    first.roll_back_transaction().unwrap();
    assert!(!second.try_acquire_lock("shop").unwrap() && second.try_acquire_lock("Shop").unwrap());
    assert_ne!(first.get_identity().unwrap(), open_warehouse(&database.create_sibling()).get_identity().unwrap());
}

#[test]
fn lost_connections_deadlocks_and_throttling_are_transient() {
    let database = Database::new_fake(Options::default());
    for (when, fault) in [
        (When::after_rows(100, "BULK ROWS"), Fault::Disconnect),
        (When::after("COMMIT"), Fault::Disconnect),
        (When::before("CREATE TABLE"), Fault::error(1205, "deadlock")),
        (When::before("CREATE TABLE"), Fault::error(40501, "busy")),
    ] {
        let mut warehouse = open_warehouse(&database);
        database.fake_server().inject(when, fault);
        warehouse.begin_write().unwrap();
        let error = warehouse
            .execute_statements(&build_stage_statements(warehouse.as_ref(), "a", 2000))
            .and_then(|_| warehouse.commit_transaction())
            .unwrap_err();
        assert_eq!(error.kind, ErrorKind::Transient, "{error}");
    }
}

#[test]
fn certificates_are_verified_unless_the_url_says_otherwise() {
    let database = Database::new_fake(Options::default());
    let connect = |url: String| REGISTRY.open_warehouse(&parse_url(&url), &WarehouseSettings::default()).map(drop);
    let with = |setting: &str| connect(database.url.replace("TrustServerCertificate=true", setting));
    let untrusted = with("").unwrap_err();
    assert!(
        untrusted.kind == ErrorKind::Setup && untrusted.to_string().contains("TrustServerCertificate"),
        "{untrusted}"
    );
    with(&format!("ServerCertificate={}", database.fake_server().certificate_path().display())).unwrap();
    with("Encrypt=false").unwrap();

    let refused = connect(database.url.replace(PASSWORD, "hunter2")).unwrap_err();
    assert!(refused.kind == ErrorKind::Setup && !refused.to_string().contains("hunter2"), "{refused}");
    let plain = Database::new_fake(Options { tls: false, ..Options::default() });
    assert!(connect(plain.url.clone()).is_err());
}

#[test]
fn check_names_missing_rights_and_advises_row_versioning() {
    let database = Database::new_fake(Options::default());
    let check = |url: &str| {
        let findings = REGISTRY
            .open_warehouse(&parse_url(url), &WarehouseSettings::default())
            .unwrap()
            .check_privileges(&["dbo", "mart"])
            .unwrap();
        findings
            .into_iter()
            .filter(|found| found.severity > Severity::Ok)
            .filter_map(|found| found.remedy)
            .collect::<Vec<_>>()
    };
    let remedies = check(&database.create_login_without(&[("CREATE SCHEMA", ""), ("INSERT", "dbo")]));
    assert!(remedies[0].contains("ON SCHEMA::[dbo]") && remedies[1].contains("CREATE SCHEMA"), "{remedies:?}");
    assert!(remedies[2].contains("READ_COMMITTED_SNAPSHOT ON"));
    database.execute(&format!("ALTER DATABASE {} SET READ_COMMITTED_SNAPSHOT ON", database.name));
    assert_eq!(check(&database.url), [""; 0]);
}

#[test]
fn a_bulk_load_keeps_its_nulls_and_gives_other_columns_their_defaults() {
    let database = Database::new();
    database.execute("CREATE TABLE t (given int DEFAULT 1, omitted int DEFAULT 2)");
    let (mut warehouse, table) = (open_warehouse(&database), TableName::new("dbo", "t"));
    let columns =
        warehouse.describe_tables(std::slice::from_ref(&table)).unwrap().remove(0).unwrap().columns[..1].to_vec();
    for cell in [Cell::Null, Cell::Value(&[0, 0, 0, 7])] {
        let mut rows = Rows::default();
        (0..2000).for_each(|_| rows.start_row(1).write_cell(cell));
        let (table, columns, rows) = (table.clone(), columns.clone(), Arc::new(rows));
        warehouse
            .execute_statements(&[Statement::BulkLoad { table, kind: TableKind::Target, columns, key: vec![0], rows }])
            .unwrap();
    }
    assert_eq!(
        database.query_rows("SELECT given, omitted, COUNT(*) FROM t GROUP BY given, omitted ORDER BY 1"),
        ["NULL|2|2000", "7|2|2000"]
    );
}
