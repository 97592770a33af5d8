//! ClickHouse with real logins, on one server and on two shards: rights, profiles, and readers.

use std::sync::Arc;

use nightload_connectors::clickhouse::client::ConnectOptions;
use nightload_core::connector::ConnectionString;
use test_support::clickhouse::server::{PASSWORD, Server, User};
use test_support::{Shared, clickhouse};

use crate::database::{Backend, Database, DatabaseKind};
use crate::fixture::{TestFixture, build_inserts, wait_until};
use crate::release::for_each_release;

const CLUSTER: &str = "main";
const DATABASE_PRIVILEGES: [&str; 7] =
    ["SELECT", "INSERT", "ALTER TABLE", "CREATE TABLE", "DROP TABLE", "CREATE VIEW", "DROP VIEW"];
const SERVER_RIGHTS: [&str; 5] = [
    "CREATE TEMPORARY TABLE ON *.*",
    "SELECT ON system.mutations",
    "TABLE ENGINE ON Memory",
    "TABLE ENGINE ON MergeTree",
    "TABLE ENGINE ON ReplacingMergeTree",
];
const CLUSTER_RIGHTS: [&str; 6] = [
    "CLUSTER ON *.*",
    "REMOTE ON *.*",
    "SELECT ON system.clusters",
    "TABLE ENGINE ON Distributed",
    "TABLE ENGINE ON ReplicatedMergeTree",
    "TABLE ENGINE ON ReplicatedReplacingMergeTree",
];

/// Each of these settings would end or falsify a load.
const HOSTILE_PROFILE: &str =
    "<max_execution_time>1000</max_execution_time><min_execution_speed>1000000000</min_execution_speed>
    <timeout_before_checking_execution_speed>0.000001</timeout_before_checking_execution_speed><limit>1</limit>
    <final>1</final><join_default_strictness>ANY</join_default_strictness>
    <aggregate_functions_null_for_empty>1</aggregate_functions_null_for_empty>";
const CONSTRAINED_PROFILE: &str = "<max_execution_time>1000</max_execution_time>
    <constraints><max_execution_time><readonly/></max_execution_time></constraints>";

/// Each user loads the database of its own name, except for readers and those that lack a right.
static SERVER: Shared<Server> = Shared::new(|| {
    let mut users = vec![
        build_user("single", list_private_rights("single"), ""),
        build_user("sharded", [list_private_rights("sharded"), CLUSTER_RIGHTS.map(String::from).into()].concat(), ""),
        build_user("limited", list_documented_rights("limited"), HOSTILE_PROFILE),
        build_user("constrained", list_documented_rights("constrained"), CONSTRAINED_PROFILE),
        build_user("hiding", list_private_rights("hiding*"), ""),
        build_user("unprepared", list_documented_rights("hiding*"), ""),
        build_user("analyst", vec!["SELECT ON hiding*.*".into()], ""),
        build_user("reader", vec!["SELECT ON *.*".into()], "<readonly>1</readonly>"),
    ];
    for index in 0..list_documented_rights("checked").len() {
        let mut rights = list_documented_rights("checked");
        rights.remove(index);
        users.push(build_user(&format!("lacks_{index}"), rights, ""));
    }
    Server::start(Some(CLUSTER), &users)
});

fn build_user(name: &str, rights: Vec<String>, profile: &str) -> User {
    User { name: name.to_owned(), rights, profile: profile.to_owned() }
}

fn list_documented_rights(database: &str) -> Vec<String> {
    let database_rights = DATABASE_PRIVILEGES.map(|privilege| format!("{privilege} ON {database}.*"));
    database_rights.into_iter().chain(SERVER_RIGHTS.map(String::from)).collect()
}

/// Those that a package with replicas needs.
fn list_private_rights(database: &str) -> Vec<String> {
    let privileges =
        DATABASE_PRIVILEGES.iter().filter(|privilege| !privilege.ends_with("VIEW")).chain(&["CREATE DATABASE"]);
    let private_rights = privileges.map(|privilege| format!("{privilege} ON nightload_private_{database}.*"));
    private_rights.chain(list_documented_rights(database)).collect()
}

fn add_login(url: &str, user: &str) -> String {
    url.replace("://", &format!("://{user}:{PASSWORD}@"))
}

/// Creates the database `name`, and a package that loads `orders` and `lines` into it as `default`.
fn create_fixture(server_url: &str, name: &str, cluster: Option<&str>) -> TestFixture {
    let database = clickhouse::Database::create(server_url, name, cluster.map(str::to_owned));
    let warehouse =
        Database { kind: DatabaseKind::ClickHouse, url: database.url.clone(), backend: Backend::ClickHouse(database) };
    let fixture = TestFixture::from_databases(Arc::new(Database::new(DatabaseKind::Sqlite)), warehouse);
    fixture.source.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, amount int); CREATE TABLE lines (id int PRIMARY KEY, order_id int)",
    );
    insert_orders(&fixture, 0..100);
    let cluster = cluster.map(|name| format!("cluster = '{name}'")).unwrap_or_default();
    let package = format!(
        "name = 'shop'\n[source]\nurl = '{}'\n[warehouse]\nurl = '{}'\n{cluster}\n\
         [[table]]\nsource = 'orders'\n[[table]]\nsource = 'lines'\n",
        fixture.source.url, fixture.warehouse.url
    );
    std::fs::write(fixture.get_package_path(), package).unwrap();
    fixture
}

fn insert_orders(fixture: &TestFixture, ids: std::ops::Range<u32>) {
    fixture.source.execute(&build_inserts("orders", ids.clone(), |id| format!("{id}, 1")));
    fixture.source.execute(&build_inserts("lines", ids, |id| format!("{id}, {id}")));
}

fn query_as(url: &str, sql: &str) -> Vec<String> {
    try_query_as(url, sql).unwrap()
}

fn try_query_as(url: &str, sql: &str) -> ::clickhouse::error::Result<Vec<String>> {
    let address = ConnectionString::new(url, "".as_ref()).unwrap();
    let login = ConnectOptions::parse(&address).unwrap();
    // The plain client, since `Client` overrides settings, which a read-only profile forbids.
    let client =
        ::clickhouse::Client::default().with_url(login.endpoint).with_user(login.user).with_password(login.password);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let reply = runtime.block_on(async { client.query_raw(sql).fetch_bytes("TSV")?.collect().await })?;
    Ok(String::from_utf8_lossy(&reply).lines().map(str::to_owned).collect())
}

/// Covers every kind of statement: a first load, a lookup, changes, an added column, a sweep and a replacement.
fn load_as_own_user(fixture: &TestFixture, user: &str) {
    fixture.edit_package(&fixture.warehouse.url, &format!("{}?grace=0s", add_login(&fixture.warehouse.url, user)));
    fixture.edit_package("source = 'orders'", "source = 'orders'\nkind = 'dimension'\nsurrogate_key = 'sk'");
    fixture.edit_package(
        "source = 'lines'",
        "source = 'lines'\nlookup.order_sk = { dimension = 'orders', on = ['order_id'] }\nwhere = 't.id >= 0'",
    );
    insert_orders(fixture, 100..1100);
    fixture.run_json("setup");
    fixture.run_json("check");
    fixture.run_load();
    fixture.source.execute("UPDATE orders SET amount = 2; DELETE FROM lines WHERE id = 7");
    let sweep_query = "SELECT count() > 0 FROM system.mutations WHERE database = currentDatabase()";
    wait_until("replaced rows are deleted", || {
        let outcome = fixture.run_command("run").expect_exit(0, &[]);
        assert!(!outcome.stderr.contains("were not deleted"), "{}", outcome.stderr);
        fixture.warehouse.query_value(sweep_query) == "1"
    });
    fixture.source.execute("ALTER TABLE lines ADD note text");
    fixture.run_load();
    let star_join = "SELECT count(), sum(amount), count(note) FROM lines l JOIN orders o ON o.sk = l.order_sk";
    assert_eq!(fixture.warehouse.query_value(star_join), "1099|2198|0");
    fixture.run_json("reload --replace lines");
    fixture.assert_verified();
}

#[test]
fn the_manual_lists_the_rights_that_these_tests_grant() {
    let page = crate::manual::read_repository_file("docs/clickhouse.md");
    let documented = page.split("\n## ").find(|section| section.starts_with("Rights")).unwrap();
    let rights = DATABASE_PRIVILEGES.iter().chain(&SERVER_RIGHTS).chain(&CLUSTER_RIGHTS);
    for word in rights.flat_map(|right| right.split(" ON ")).filter(|word| *word != "*.*") {
        assert!(documented.contains(&format!("`{word}`")), "{word}");
    }
}

#[test]
fn documented_rights_suffice_on_one_server() {
    let server = &*SERVER;
    load_as_own_user(&create_fixture(&server.shard_urls[0], "single", None), "single");
}

#[test]
#[ignore = "slow"]
fn documented_rights_suffice_on_two_shards() {
    let server = &*SERVER;
    load_as_own_user(&create_fixture(&server.url, "sharded", Some(CLUSTER)), "sharded");
    for url in &server.shard_urls {
        let local_rows =
            "SELECT max(total_rows) > 400 FROM system.tables WHERE database = 'sharded' AND name LIKE '%_local'";
        assert_eq!(query_as(url, local_rows), ["1"]);
    }
}

#[test]
fn check_names_each_missing_right() {
    let server = &*SERVER;
    let fixture = create_fixture(&server.shard_urls[0], "checked", None);
    fixture.run_load();
    let mut url = fixture.warehouse.url.clone();
    for (index, right) in list_documented_rights("checked").iter().enumerate() {
        let user = format!("lacks_{index}");
        let user_url = add_login(&fixture.warehouse.url, &user);
        fixture.edit_package(&url, &user_url);
        url = user_url;
        // CREATE TABLE and DROP TABLE imply these.
        if right.contains(" VIEW ") || right.contains(" TEMPORARY ") {
            fixture.run_json("check");
        } else {
            fixture.expect_exit(
                "check",
                4,
                &[&format!("GRANT {} TO `{user}`;", right.replace("checked", "`checked`"))],
            );
        }
    }
    fixture.edit_package(PASSWORD, "wrong-password");
    let outcome = fixture.run_command("run").expect_exit(2, &["check the user and password"]);
    assert!(!outcome.stderr.contains("wrong-password"));
}

/// The tables that `analyst` can read and that have a column `secret`.
fn list_leaking_tables(server_url: &str, database: &str) -> Vec<String> {
    let url = add_login(server_url, "analyst");
    let tables = format!(
        "SELECT database || '.' || table FROM system.columns WHERE name = 'secret' AND database LIKE '%{database}'"
    );
    query_as(&url, &tables)
        .into_iter()
        .filter(|table| try_query_as(&url, &format!("SELECT secret FROM {table}")).is_ok())
        .collect()
}

#[test]
fn a_reader_of_the_database_cannot_read_replicas() {
    let server_url = &SERVER.shard_urls[0];
    let create_hiding_fixture = || {
        let database = format!("hiding_{:08x}", fastrand::u32(..));
        let fixture = create_fixture(server_url, &database, None);
        fixture.source.execute("ALTER TABLE orders ADD secret text DEFAULT 'abc'");
        fixture.edit_package(
            "source = 'orders'",
            "source = 'orders'\nselect = { id = 't.id', size = 'length(t.secret)' }",
        );
        (fixture, database)
    };
    let assert_private = |fixture: &TestFixture, database: &str, expected_total: &str| {
        assert!(list_leaking_tables(server_url, database).is_empty());
        let total = query_as(&add_login(server_url, "analyst"), &format!("SELECT sum(size) FROM {database}.orders"));
        assert_eq!(total, [expected_total]);
        fixture.assert_verified();
    };

    let (fixture, database) = create_hiding_fixture();
    fixture.edit_package(&fixture.warehouse.url, &add_login(&fixture.warehouse.url, "unprepared"));
    let grant = format!("CREATE DATABASE ON `nightload_private_{database}`.* TO `unprepared`;");
    fixture.expect_exit("check", 4, &[&grant]);
    fixture.expect_exit("run", 2, &[&grant]);
    fixture.edit_package("unprepared", "hiding");
    fixture.run_load();
    assert_private(&fixture, &database, "300");

    for_each_release(|release| {
        let (fixture, database) = create_hiding_fixture();
        release.load(&fixture);
        assert_eq!(list_leaking_tables(server_url, &database).len(), 2, "the replica's view and its backing table");
        fixture.source.execute("UPDATE orders SET secret = 'abcd' WHERE id = 1");
        fixture.edit_package(&fixture.warehouse.url, &add_login(&fixture.warehouse.url, "hiding"));
        assert_eq!(fixture.run_load()[0], "orders 0 1 0");
        assert_private(&fixture, &database, "301");
    });
}

#[test]
fn a_profile_neither_ends_nor_falsifies_a_load() {
    let server = &*SERVER;
    for user in ["limited", "constrained"] {
        let fixture = create_fixture(&server.shard_urls[0], user, None);
        fixture.edit_package(&fixture.warehouse.url, &add_login(&fixture.warehouse.url, user));
        fixture.run_load();
        fixture.source.execute("UPDATE orders SET amount = 2");
        assert_eq!(fixture.run_load()[0], "orders 0 100 0");
        assert_eq!(fixture.warehouse.query_value("SELECT count(), sum(amount) FROM orders"), "100|200");
    }
}

#[test]
fn a_subquery_sees_one_commit_while_a_shard_is_behind() {
    let server = &*SERVER;
    for_each_release(|release| {
        let database = format!("behind_{:08x}", fastrand::u32(..));
        let fixture = create_fixture(&server.url, &database, Some(CLUSTER));
        // The views are the release's, so the current binary must replace them.
        release.load(&fixture);
        let sequence = fixture.warehouse.query_value("SELECT max(sequence) FROM nightload_commits");
        insert_orders(&fixture, 100..200);
        fixture.run_load();
        let rewind = format!(
            "ALTER TABLE {database}.nightload_commits DELETE WHERE sequence > {sequence} SETTINGS mutations_sync = 1"
        );
        query_as(&server.shard_urls[1], &rewind);

        let query =
            format!("SELECT count() FROM {database}.lines WHERE order_id IN (SELECT id FROM {database}.orders)");
        let counts: Vec<_> =
            server.shard_urls.iter().flat_map(|url| query_as(&add_login(url, "reader"), &query)).collect();
        assert_eq!(counts, ["200", "100"]);
    });
}

/// A first load reads every other database's list of loaded tables.
#[test]
fn a_first_load_ignores_another_database_that_is_being_dropped() {
    let server = &*SERVER;
    // The second shard, since a released binary loads through the first.
    let other = create_fixture(&server.shard_urls[1], "dropped", None);
    other.run_load();
    other.warehouse.execute("DROP TABLE nightload_commits");
    let error = other.warehouse.try_query_rows("SELECT COUNT(*) FROM nightload_tables").unwrap_err();
    assert!(error.to_string().contains("nightload_commits"), "{error}");
    let fixture = create_fixture(&server.shard_urls[1], "survivor", None);
    assert_eq!(fixture.run_load(), ["orders 100 0 0", "lines 100 0 0"]);
}
