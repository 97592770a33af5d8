//! What loads send to the server: how much, in which form, and what stays inside it.

use std::collections::BTreeSet;

use fake_sqlserver::{Fault, Options, When};
use test_support::sqlserver::{Database, shop};

use crate::fixture::TestFixture;

/// Source and warehouse are on two servers.
fn create_shop_fixture(order_count: u32) -> TestFixture {
    let fixture =
        TestFixture::from_databases(Database::new_fake(Options::default()), Database::new_fake(Options::default()));
    shop::create_shop(&fixture.source, order_count);
    fixture.write_package(&shop::format_package(&fixture.source, &fixture.warehouse));
    fixture
}

/// The text of each statement that `requests` pass to `sp_executesql`, without the arguments.
fn list_parameterized_statements(requests: &[String]) -> BTreeSet<&str> {
    let calls = requests.iter().flat_map(|request| request.split("EXEC sp_executesql N'").skip(1));
    calls.map(|call| call.split_once("end of statement]'").unwrap().0).collect()
}

#[test]
fn a_day_costs_the_same_at_any_table_size_and_reuses_its_statements() {
    let fixtures = [100, 1000].map(create_shop_fixture);
    let [small, large] = fixtures.each_ref().map(|fixture| {
        let take_usage = || [&fixture.source, &fixture.warehouse].map(|database| database.take_usage().unwrap());
        fixture.run_load();
        shop::run_day(&fixture.source, 1);
        take_usage();
        fixture.warehouse.fake_server().take_requests();
        fixture.run_load();
        take_usage()
    });
    let ([small_source, small_warehouse], [large_source, large_warehouse]) = (small, large);
    assert_eq!(large_warehouse.statement_count, small_warehouse.statement_count);
    assert_eq!(large_warehouse.round_trip_count, small_warehouse.round_trip_count);
    // The number of digits in times varies. The first load of the larger shop sends 70,000 bytes more.
    assert!(large_warehouse.received_bytes.abs_diff(small_warehouse.received_bytes) < 2000);
    assert!(large_warehouse.sent_bytes.abs_diff(small_warehouse.sent_bytes) < 200);
    // The source is polled until its capture job has caught up. The larger shop has 60,000 bytes more.
    assert!(large_source.sent_bytes < small_source.sent_bytes + 10_000, "{large_source:?} {small_source:?}");

    let fixture = &fixtures[0];
    let first_day = fixture.warehouse.fake_server().take_requests();
    shop::run_day(&fixture.source, 2);
    fixture.run_load();
    let second_day = fixture.warehouse.fake_server().take_requests();
    let statements = list_parameterized_statements(&second_day);
    assert!(statements.len() > 20);
    assert_eq!(statements, list_parameterized_statements(&first_day));
    let is_literal_dml = |line: &&str| ["INSERT INTO", "UPDATE", "DELETE"].iter().any(|verb| line.starts_with(verb));
    assert_eq!(second_day.iter().flat_map(|request| request.lines()).find(is_literal_dml), None);
    fixture.run_json("verify");
}

const COPIED_TABLES: &str = "
    CREATE TABLE plain (id int IDENTITY PRIMARY KEY, name varchar(9), note ntext, version rowversion);
    CREATE TABLE converted (id int PRIMARY KEY, amount float);
    INSERT plain (name, note) VALUES ('é', N'ж'), (NULL, NULL); INSERT converted VALUES (1, 1.26)";
const COPY_PACKAGE: &str = "[[table]]\nsource = 'plain'\nkind = 'dimension'\nsurrogate_key = 'sk'\n\
    [[table]]\nsource = 'converted'\ntypes = { amount = 'decimal(9, 1)' }";

/// Loads, and returns the source tables that the warehouse has read itself.
fn list_locally_copied_tables(fixture: &TestFixture) -> Vec<&'static str> {
    fixture.source.execute(&test_support::sqlserver::format_enable_cdc("plain"));
    fixture.run_load();
    let requests = fixture.warehouse.fake_server().take_requests();
    let rows = "SELECT id, name, note, CAST(version AS bigint) FROM plain ORDER BY id";
    assert_eq!(fixture.warehouse.query_rows(rows), fixture.source.query_rows(rows));
    assert_eq!(fixture.warehouse.query_rows("SELECT amount FROM converted"), ["1.3"]);
    let is_copied = |table: &&str| {
        let name = format!("FROM [{}].[dbo].[{table}]", fixture.source.name);
        requests.iter().any(|sql| sql.contains("WITH (TABLOCK)") && sql.contains(&name))
    };
    ["plain", "converted"].into_iter().filter(is_copied).collect()
}

#[test]
fn unconverted_tables_are_copied_within_one_instance() {
    for setting in ["", "{source} SET READ_COMMITTED_SNAPSHOT ON", "{warehouse} SET ALLOW_SNAPSHOT_ISOLATION ON"] {
        let fixture = TestFixture::new(Database::new_fake(Options::default()), COPIED_TABLES, COPY_PACKAGE);
        if !setting.is_empty() {
            let setting =
                setting.replace("{source}", &fixture.source.name).replace("{warehouse}", &fixture.warehouse.name);
            fixture.source.execute(&format!("ALTER DATABASE {setting}"));
        }
        // The log is replayed over a chunk that was read before this change.
        let source = fixture.source.name.clone();
        let update = move |server: &fake_sqlserver::Control| {
            server.execute(&source, "UPDATE plain SET name = 'late' WHERE id = 2").unwrap()
        };
        fixture.source.fake_server().inject(When::before("INSERT BULK%converted"), Fault::run(update));
        assert_eq!(list_locally_copied_tables(&fixture), ["plain"], "{setting}");
    }
}

#[test]
fn another_login_or_a_clone_of_the_server_is_not_read_locally() {
    let fixture = TestFixture::new(Database::new_fake(Options::default()), COPIED_TABLES, COPY_PACKAGE);
    fixture.edit_package(&fixture.warehouse.url, &fixture.warehouse.create_login_without(&[]));
    assert_eq!(list_locally_copied_tables(&fixture), [""; 0]);

    // Both servers have the same name, and a database with the source's name and id.
    let source = Database::new_fake(Options::default());
    let clone = Database::new_fake_named(&source.name);
    [&source, &clone].iter().for_each(|database| database.execute(COPIED_TABLES));
    clone.execute("DELETE plain");
    let fixture = TestFixture::from_databases(source, clone.create_sibling());
    fixture.source.execute(&test_support::sqlserver::format_enable_cdc("plain"));
    let (source, warehouse) = (&fixture.source.url, &fixture.warehouse.url);
    fixture.write_package(&format!(
        "name = 'shop'\n[source]\nurl = '{source}'\n[warehouse]\nurl = '{warehouse}'\n{COPY_PACKAGE}"
    ));
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT COUNT(*) FROM plain"), ["2"]);
    assert!(fixture.warehouse.fake_server().take_requests().iter().any(|sql| sql.contains("nightload_probe_")));
}
