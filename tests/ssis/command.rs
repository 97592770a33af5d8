//! The command itself, reading the state from a server.

use std::process::{Command, Output};

use fake_sqlserver::{FakeServer, PASSWORD, USER};

use crate::dtsx::{Flow, sql};
use crate::queries::{build_customer_dimension, build_product_dimension, build_sales_fact};
use crate::{Project, build_customer_tasks};

const FINISHED: &str = "TFEND/CS/0x0000002A000001F00003/TS/2024-01-31T02:00:00.0000000/";

/// A server with this state, and a project that points to it. The capture instance is not named after its table.
fn start_server(state: &str) -> (FakeServer, Project) {
    let server = FakeServer::start().unwrap();
    server.execute("master", "CREATE DATABASE Shop; CREATE DATABASE Dwh").unwrap();
    let source = "CREATE TABLE client (id int PRIMARY KEY, name nvarchar(50), email varchar(50));
        EXEC sys.sp_cdc_enable_db;
        EXEC sys.sp_cdc_enable_table 'dbo', 'client', 'sales_customers', @role_name = NULL";
    server.execute("Shop", source).unwrap();
    let states = format!(
        "CREATE TABLE cdc_states (name nvarchar(256) UNIQUE, state nvarchar(256));
         INSERT cdc_states VALUES ('other', 'ERROR'), ('CDC_State', '{state}')"
    );
    server.execute("Dwh", &states).unwrap();
    let project = create_project(&server, &build_customer_tasks("CDC_State"));
    (server, project)
}

fn create_project(server: &FakeServer, tasks: &[String]) -> Project {
    let format_connection_string =
        |database| format!("Data Source=127.0.0.1,{};Initial Catalog={database};User ID={USER};", server.port());
    Project::on(&format_connection_string("Shop"), &format_connection_string("Dwh"), &[tasks])
}

fn run_nightload(project: &Project, arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nightload"));
    command.current_dir(project.path("")).envs([("SOURCE_PASSWORD", PASSWORD), ("WAREHOUSE_PASSWORD", PASSWORD)]);
    command.args(arguments).output().unwrap()
}

fn run_import(project: &Project, options: &[&str]) -> Output {
    run_nightload(project, &[&["import-ssis", "1.dtsx"], options].concat())
}

fn read_package_file(project: &Project) -> String {
    std::fs::read_to_string(project.path("nightload.toml")).unwrap()
}

#[test]
fn the_stored_state_and_the_real_table_name_come_from_the_server() {
    let (_server, project) = start_server(FINISHED);
    let output = run_import(&project, &["--trust-server-certificate", "--json"]);
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["start_at"], "0x0000002A000001F00003", "{report}");
    assert_eq!(report["tables"][0]["source"], "dbo.client");
    assert!(read_package_file(&project).contains("start_at = \"0x0000002A000001F00003\""));
    assert!(!read_package_file(&project).contains(PASSWORD));
}

#[test]
fn an_unsafe_state_writes_no_file() {
    let (_server, project) = start_server(&FINISHED.replace("TFEND", "TFREDO"));
    let output = run_import(&project, &["--trust-server-certificate"]);
    assert_eq!(output.status.code(), Some(2));
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("CDC_State in Dwh.dbo.cdc_states: it cannot be taken over")
    );
    assert!(!project.path("nightload.toml").exists());
}

#[test]
fn without_the_server_the_file_has_no_state_and_is_never_replaced() {
    let (_server, project) = start_server(FINISHED);
    // The server's certificate is not trusted.
    let output = run_import(&project, &[]);
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("not taken over"));
    assert_eq!(run_import(&project, &["--offline", "--state", FINISHED]).status.code(), Some(2));
    assert!(!read_package_file(&project).contains("start_at"));
    std::fs::remove_file(project.path("nightload.toml")).unwrap();
    assert!(run_import(&project, &["--offline", "--state", FINISHED]).status.success());
    assert!(read_package_file(&project).contains("start_at"));
}

#[test]
fn a_shop_switches_without_a_reload() {
    let (server, project) = start_server(FINISHED);
    server.execute("Shop", "INSERT client VALUES (1, 'Ann', NULL), (2, 'Bob', NULL), (3, 'Cy', NULL)").unwrap();
    server.capture("Shop").unwrap();
    let loaded = server.query("Shop", "SELECT sys.fn_cdc_get_max_lsn()").unwrap().remove(0).remove(0);
    // A copy would repair the third name, so it shows whether one was made.
    let by_ssis = format!(
        "EXEC('CREATE SCHEMA mart');
         CREATE TABLE mart.DimCustomer (CustomerId int PRIMARY KEY, Name nvarchar(50),
                                        IsDeleted bit NOT NULL DEFAULT 0, DeletedOn datetime2);
         INSERT mart.DimCustomer (CustomerId, Name) VALUES (1, 'Ann'), (2, 'Bob'), (3, 'not copied');
         UPDATE cdc_states SET state = 'TFEND/CS/{loaded}/' WHERE name = 'CDC_State'"
    );
    server.execute("Dwh", &by_ssis).unwrap();
    let since = "UPDATE client SET name = 'Anna' WHERE id = 1; DELETE client WHERE id = 2; INSERT client VALUES (4, 'Di', NULL)";
    server.execute("Shop", since).unwrap();

    for output in [run_import(&project, &["--trust-server-certificate"]), run_nightload(&project, &["run"])] {
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    let rows = server.query("Dwh", "SELECT Name, IsDeleted FROM mart.DimCustomer ORDER BY CustomerId").unwrap();
    assert_eq!(rows, [["Anna", "0"], ["Bob", "1"], ["not copied", "0"], ["Di", "0"]]);
}

#[test]
fn imported_queries_load_and_follow_changes() {
    let server = FakeServer::start().unwrap();
    server.execute("master", "CREATE DATABASE Shop; CREATE DATABASE Dwh").unwrap();
    let source = "CREATE TABLE customers (id int PRIMARY KEY, name nvarchar(9), city nvarchar(9));
        CREATE TABLE brands (code int PRIMARY KEY, label nvarchar(9));
        CREATE TABLE products (id int PRIMARY KEY, brand_id int);
        CREATE TABLE sales (sale_id int PRIMARY KEY, product_id int, quantity int);
        CREATE TABLE returns (id int PRIMARY KEY, item int, amount int);
        INSERT customers VALUES (1, 'Ann', 'Oslo'); INSERT brands VALUES (1, 'acme'); INSERT products VALUES (1, 1), (2, 9);
        INSERT sales VALUES (1, 1, 5), (2, 2, 0), (3, 7, 1); INSERT returns VALUES (4, 2, 3)";
    server.execute("Shop", source).unwrap();
    server.execute("Shop", "CREATE VIEW big_sales AS SELECT sale_id FROM sales WHERE quantity > 1").unwrap();
    let copy_view = Flow::rows("big_sales", "sale_id").insert("Source.out", "BigSale", "sale_id").task("View");
    let other_tasks =
        [build_customer_dimension(), build_product_dimension(), sql("Clear", "DELETE BigSale"), copy_view];
    let project = create_project(&server, &[other_tasks.as_slice(), &build_sales_fact()].concat());
    let run_command = |arguments: &[&str]| {
        let output = run_nightload(&project, arguments);
        assert!(output.status.success(), "{}{}", String::from_utf8_lossy(&output.stderr), read_package_file(&project));
    };

    run_command(&["import-ssis", "1.dtsx", "--trust-server-certificate"]);
    assert!(!read_package_file(&project).contains("capture = \"full\""));
    run_command(&["run"]);
    server
        .execute("Shop", "UPDATE customers SET city = 'Rome'; UPDATE sales SET quantity = 4 WHERE sale_id = 2")
        .unwrap();
    run_command(&["run"]);

    let query_rows =
        |sql: &str| -> Vec<String> { server.query("Dwh", sql).unwrap().iter().map(|row| row.join(" ")).collect() };
    assert_eq!(query_rows("SELECT city, IsCurrent FROM DimCustomer ORDER BY StartDate"), ["Oslo 0", "Rome 1"]);
    assert_eq!(query_rows("SELECT sale_id FROM BigSale ORDER BY sale_id"), ["1", "2"]);
    let sales = "SELECT SaleId, Total, COALESCE(p.ProductId, s.ProductKey), COALESCE(Brand, '-')
        FROM FactSales s LEFT JOIN DimProduct p ON p.ProductKey = s.ProductKey ORDER BY SaleId";
    assert_eq!(query_rows(sales), ["1 10 1 ACME", "2 8 2 -", "3 2 -1 -", "4 -6 2 -"]);
}
