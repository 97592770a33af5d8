//! Settings, logins, TLS, retention and failover.

use super::{ITEMS_TABLE, assert_gap, assert_same_rows, load_items, move_to_own_server, start_server};
use crate::database::{Database, DatabaseKind};
use crate::fixture::{TestFixture, wait_until};

each_flavor!(the_printed_script_prepares_a_default_server, loading_survives_failover_but_not_a_lost_log);

fn the_printed_script_prepares_a_default_server(fixture: TestFixture) {
    let is_mysql = fixture.source.kind == DatabaseKind::Mysql;
    let default = if is_mysql { "--gtid-mode=OFF" } else { "--binlog-format=MIXED" };
    let options = [default, "--binlog-row-metadata=MINIMAL", "--binlog-expire-logs-seconds=3600"];
    let server = start_server(fixture.source.kind, &options);
    let fixture = TestFixture::from_databases(Database::create_on_mysql(&server).into(), fixture.warehouse);
    fixture.source.execute(ITEMS_TABLE);
    fixture.source.execute(
        "DROP USER IF EXISTS ''@localhost; CREATE USER etl@localhost IDENTIFIED BY 'p@ss'; GRANT SELECT ON items TO etl@localhost",
    );
    fixture.write_copy_package(&["items"]);
    fixture.edit_package("root@", "etl:p%40ss@");
    fixture.edit_package("?ssl-mode=DISABLED", "");

    let setting = if is_mysql { "gtid_mode = ON" } else { "binlog_format = 'ROW'" };
    let fixes = [setting, "binlog_row_metadata = 'FULL'", "GRANT REPLICATION SLAVE", "binlog_expire_logs_seconds"];
    fixture.expect_exit("check", 4, &fixes);
    fixture.expect_exit("run", 2, &["setup --print"]);
    let script = fixture.run_command("setup --print").expect_exit(0, &fixes).stdout;
    fixture.source.execute(&format!("{script}\nSET binlog_format = 'ROW'"));
    fixture.expect_exit("check", 0, &["168 hours"]);
    assert_eq!(fixture.run_load(), ["items 2 0 0"]);
    fixture.source.execute("UPDATE items SET n = 5");
    assert_eq!(fixture.run_load(), ["items 0 2 0"]);
    assert!(fixture.run_json("status").to_string().contains("\"retention_left_seconds\":604800"));

    fixture.edit_package("p%40ss", "s3cret");
    let output = fixture.run_command("run").expect_exit(2, &["Access denied"]);
    assert!(!output.stderr.contains("s3cret"));
}

fn loading_survives_failover_but_not_a_lost_log(fixture: TestFixture) {
    let (fixture, primary) = move_to_own_server(fixture);
    let replica = start_server(fixture.source.kind, &[]);
    let execute_on_replica = |sql: &str| {
        let url = fixture.source.url.replace(&primary.port.to_string(), &replica.port.to_string());
        test_support::mysql::connect(&url).unwrap().query(sql).unwrap()
    };
    replica.configure_replication(&primary);
    test_support::mysql::connect(&replica.url("mysql")).unwrap().query("START REPLICA").unwrap();
    load_items(&fixture);

    // Two readers of one server must not evict each other.
    let second = fixture.add_warehouse();
    second.write_copy_package(&["items"]);
    let followers = [fixture.spawn("run --follow"), second.spawn("run --follow")];
    for n in ["10", "11"] {
        fixture.source.execute(&format!("UPDATE items SET n = {n}"));
        for warehouse in [&fixture.warehouse, &second.warehouse] {
            wait_until("the update arrives", || {
                warehouse.try_query_rows("SELECT n FROM items").is_ok_and(|rows| rows == [n; 2])
            });
        }
    }
    for follower in followers {
        let stderr = follower.kill().stderr;
        assert!(!stderr.contains("trying again"), "{stderr}");
    }

    fixture.source.execute("INSERT INTO items VALUES (3, 3)");
    replica.wait_for_primary(&primary);
    execute_on_replica("STOP REPLICA; FLUSH BINARY LOGS; INSERT INTO items VALUES (4, 4)");
    fixture.edit_package(&format!(":{}/", primary.port), &format!(":{}/", replica.port));
    assert_eq!(fixture.run_load(), ["items 2 0 0"]);
    // The old primary lacks the last row.
    fixture.edit_package(&format!(":{}/", replica.port), &format!(":{}/", primary.port));
    assert_gap(&fixture, "reload");

    fixture.source.execute("UPDATE items SET n = 20; FLUSH BINARY LOGS; UPDATE items SET n = 21; FLUSH BINARY LOGS");
    let list_files = || fixture.source.query_exact_values("SHOW BINARY LOGS");
    wait_until("the files are purged", || {
        fixture.source.execute(&format!("PURGE BINARY LOGS TO '{}'", list_files().last().unwrap()));
        list_files().len() == 1
    });
    assert_gap(&fixture, "reload");

    // The new log uses the same GTIDs again, and has more of them.
    let reset = if fixture.source.kind == DatabaseKind::Mysql { "RESET BINARY LOGS AND GTIDS" } else { "RESET MASTER" };
    fixture.source.execute(&format!("{reset}; {}", "UPDATE items SET n = n + 1;".repeat(40)));
    assert_gap(&fixture, "reload");
}

/// During a group commit, the log has a transaction that no snapshot sees yet.
#[test]
fn a_first_load_during_a_group_commit_loses_no_row() {
    let (fixture, _server) = move_to_own_server(TestFixture::new(DatabaseKind::Mysql, DatabaseKind::Sqlite));
    fixture.source.execute(&format!("{ITEMS_TABLE}; SET GLOBAL binlog_group_commit_sync_delay = 1000000"));
    fixture.write_copy_package(&["items"]);
    let read_offset = || fixture.source.query_rows("SHOW BINARY LOG STATUS")[0].split('|').nth(1).unwrap().to_owned();
    let earlier_offset = read_offset();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            test_support::mysql::connect(&fixture.source.url).unwrap().query("INSERT INTO items VALUES (3, 3)").unwrap()
        });
        wait_until("the row is in the log", || read_offset() != earlier_offset);
        fixture.run_load();
    });
    fixture.run_load();
    assert_same_rows(&fixture, "id, n FROM items");
}

#[test]
fn the_certificate_is_verified_as_the_url_says() {
    let (fixture, server) = move_to_own_server(TestFixture::new(DatabaseKind::Mysql, DatabaseKind::Sqlite));
    fixture.source.execute(&format!("{ITEMS_TABLE}; SET GLOBAL require_secure_transport = ON"));
    std::fs::copy(server.data_directory().join("ca.pem"), fixture.directory.path().join("ca.pem")).unwrap();
    // The server's own authority has signed its certificate, which names no host.
    for (options, code) in [
        ("ssl-mode=DISABLED", 2),
        ("ssl-mode=VERIFY_CA", 2),
        ("ssl-ca=ca.pem", 2),
        ("ssl-mode=VERIFY_CA&ssl-ca=ca.pem", 0),
        ("ssl-mode=REQUIRED", 0),
    ] {
        fixture.write_copy_package(&["items"]);
        fixture.edit_package("ssl-mode=DISABLED", options);
        fixture.source.execute("UPDATE items SET n = n + 1");
        assert_eq!(fixture.run_command("run").code, Some(code), "{options}");
    }
    assert_same_rows(&fixture, "id, n FROM items");
}
