//! Faults that other loaders have had with SQL Server, through the command line.

use std::time::Duration;

use fake_sqlserver::{Fault, Options, SignedDuration, When};
use nightload_core::model::DateTimeValue;
use test_support::sqlserver::Database;

use crate::fixture::TestFixture;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v varchar(9) UNIQUE); INSERT t VALUES (1, 'x'), (2, 'y')";
const DIMENSION: &str = "[[table]]\nsource = 't'\nkind = 'dimension'\n";

fn load_dimension(source: Database, schema: &str, settings: &str) -> TestFixture {
    let fixture = TestFixture::new(source, schema, &format!("{DIMENSION}{settings}"));
    fixture.run_load();
    fixture
}

fn create_fake_database() -> Database {
    Database::new_fake(Options::default())
}

impl TestFixture {
    fn query_rows(&self, columns: &str) -> Vec<String> {
        self.warehouse.query_rows(&format!("SELECT {columns}, is_deleted FROM t ORDER BY id"))
    }

    fn advance_clock_hours(&self, hours: i64) {
        self.source.fake_server().shift_clock(SignedDuration::from_hours(hours));
        self.source.fake_server().capture(&self.source.name).unwrap();
    }
}

#[test]
fn the_last_of_two_updates_in_one_transaction_wins() {
    let fixture = load_dimension(
        Database::new(),
        "CREATE TABLE t (id int PRIMARY KEY, v varchar(9)); INSERT t VALUES (1, 'x')",
        "",
    );
    fixture.source.execute("BEGIN TRAN; UPDATE t SET v = 'a' WHERE id = 1; UPDATE t SET v = 'b' WHERE id = 1; COMMIT");
    fixture.run_load();
    assert_eq!(fixture.query_rows("v"), ["b|false"]);
}

#[test]
fn an_update_logged_as_a_delete_and_an_insert_leaves_the_row_live() {
    for source in [Database::new(), Database::new_fake(Options { command_id: false, ..Options::default() })] {
        let fixture = load_dimension(source, TABLE, "");
        fixture.source.execute("UPDATE t SET v = v + '!'");
        fixture.run_load();
        assert_eq!(fixture.query_rows("v"), ["x!|false", "y!|false"]);
        fixture.source.execute("UPDATE t SET id = id + 1");
        fixture.run_load();
        assert_eq!(fixture.query_rows("id, v"), ["1|x!|true", "2|x!|false", "3|y!|false"]);
    }
}

#[test]
fn idle_runs_keep_the_position_ahead_of_cleanup() {
    let fixture = load_dimension(create_fake_database(), TABLE, "");
    for _ in 0..5 {
        let before = fixture.query_position();
        fixture.advance_clock_hours(24);
        fixture.source.fake_server().clean_up(&fixture.source.name).unwrap();
        assert!(fixture.run_load() == 0 && fixture.query_position() > before);
    }
}

#[test]
fn cleanup_past_the_position_is_a_gap_that_reload_repairs() {
    let fixture = load_dimension(create_fake_database(), TABLE, "");
    fixture.source.execute("UPDATE t SET v = 'a' WHERE id = 1; DELETE t WHERE id = 2");
    fixture.advance_clock_hours(100);
    fixture.advance_clock_hours(100);
    fixture.source.fake_server().clean_up(&fixture.source.name).unwrap();
    let error = fixture.expect_exit("run", 3);
    assert!(error.contains("dbo.t") && error.contains("cleanup removed") && error.contains("reload"), "{error}");
    assert_eq!(fixture.query_rows("v"), ["x|false", "y|false"]);
    fixture.run_json("reload");
    assert_eq!((fixture.run_load(), fixture.query_rows("v")), (0, vec!["a|false".to_owned(), "y|true".to_owned()]));
}

#[test]
fn capture_that_was_turned_off_is_a_gap_also_once_it_is_back() {
    let fixture = load_dimension(Database::new(), TABLE, "");
    fixture.source.execute("EXEC sys.sp_cdc_disable_table 'dbo', 't', 'all'; UPDATE t SET v = 'a' WHERE id = 1");
    assert!(fixture.expect_exit("run", 3).contains("dbo.t"));
    fixture.source.execute("EXEC sys.sp_cdc_enable_table 'dbo', 't', @role_name = NULL");
    assert!(fixture.expect_exit("run", 3).contains("dbo.t"));
    fixture.run_json("reload");
    assert_eq!(fixture.query_rows("v"), ["a|false", "y|false"]);
}

#[test]
fn a_new_column_is_backfilled_whoever_makes_the_second_instance() {
    for by_the_dba in [true, false] {
        let fixture = load_dimension(Database::new(), TABLE, "");
        fixture.source.execute("ALTER TABLE t ADD c int");
        fixture.source.execute("UPDATE t SET c = id * 10; INSERT t VALUES (3, 'z', 30); DELETE t WHERE id = 3");
        if by_the_dba {
            fixture
                .source
                .execute("EXEC sys.sp_cdc_enable_table 'dbo', 't', @capture_instance = 't2', @role_name = NULL");
        }
        fixture.source.execute("UPDATE t SET c = 11 WHERE id = 1");
        fixture.run_load();
        assert_eq!(fixture.query_rows("v, c"), ["x|11|false", "y|20|false", "z|NULL|true"]);
        fixture.run_json("cleanup");
        assert_eq!(fixture.source.query_rows("SELECT COUNT(*) FROM cdc.change_tables"), ["1"]);
        fixture.source.execute("UPDATE t SET c = 21 WHERE id = 2");
        assert_eq!((fixture.run_load(), fixture.query_rows("c")[1].as_str()), (1, "21|false"));
    }
}

#[test]
fn a_first_load_before_the_first_scan_is_made_once() {
    let fixture = TestFixture::new(create_fake_database(), TABLE, DIMENSION);
    let (fake, name) = (fixture.source.fake_server(), fixture.source.name.clone());
    fake.stop_capture(&name).unwrap();
    fixture.run_json("setup");
    fake.inject(
        When::before("dm_cdc_log_scan_sessions").skip(5),
        Fault::run(move |server| server.start_capture(&name).unwrap()),
    );
    fixture.run_load();
    fake.take_requests();
    fixture.source.execute("INSERT t VALUES (3, 'z')");
    assert_eq!((fixture.run_load(), fixture.run_load(), fixture.query_rows("v").len()), (1, 0, 3));
    assert!(fake.take_requests().iter().all(|sql| !sql.contains("nightload_work")));
}

#[test]
fn a_deleted_row_keeps_a_text_value_that_the_log_leaves_out() {
    let enable_cdc = test_support::sqlserver::format_enable_cdc("t");
    let schema = format!("CREATE TABLE t (id int PRIMARY KEY, body text NOT NULL); {enable_cdc}");
    let fixture = load_dimension(Database::new(), &schema, "");
    fixture.source.execute("INSERT t VALUES (1, 'kept')");
    fixture.run_load();
    fixture.source.execute("DELETE t; INSERT t VALUES (2, 'brief'); DELETE t");
    fixture.run_load();
    assert_eq!(fixture.query_rows("body"), ["kept|true", "brief|true"]);
}

#[test]
fn a_computed_column_follows_its_inputs() {
    let schema =
        "CREATE TABLE t (id int PRIMARY KEY, qty int, price money, total AS qty * price); INSERT t VALUES (1, 1, 2.5)";
    let fixture = load_dimension(Database::new(), schema, "");
    fixture.source.execute("UPDATE t SET qty = 2");
    fixture.run_load();
    assert_eq!(fixture.query_rows("total"), ["5.0000|false"]);
}

#[test]
fn versions_and_lag_are_in_utc_on_a_server_three_hours_ahead() {
    let source = create_fake_database();
    source.fake_server().set_utc_offset(180);
    let (fixture, start) = (load_dimension(source, TABLE, "history = true"), DateTimeValue::now());
    fixture.source.execute("UPDATE t SET v = 'a' WHERE id = 1");
    fixture.source.fake_server().capture(&fixture.source.name).unwrap();
    let lag = fixture.run_json("status")["lag_seconds"].as_f64().unwrap();
    assert!(0.0 < lag && lag < 60.0, "{lag}");
    fixture.run_load();
    let versions = fixture.warehouse.query_rows("SELECT v, is_current FROM t WHERE id = 1 ORDER BY valid_from");
    assert_eq!(versions, ["x|false", "a|true"]);
    let opened =
        DateTimeValue::parse_instant(&fixture.warehouse.query_rows("SELECT valid_from FROM t WHERE v = 'a'")[0])
            .unwrap();
    assert!(opened.seconds_since(start).abs() < 60.0, "{opened}");
}

#[test]
fn the_first_run_after_the_first_load_brings_even_what_capture_has_not_reached() {
    let fixture = load_dimension(create_fake_database(), TABLE, "");
    fixture.source.fake_server().delay_capture(&fixture.source.name, Duration::from_millis(700)).unwrap();
    fixture.source.execute("INSERT t VALUES (3, 'z'); DELETE t WHERE id = 1");
    assert_eq!(fixture.run_load(), 2);
    assert_eq!(fixture.query_rows("v"), ["x|true", "y|false", "z|false"]);
}

#[test]
fn writes_during_the_copy_are_replayed_over_it() {
    for capture in ["cdc", "tracking"] {
        let source = Database::new_fake(Options { blank_unchanged_lobs: true, ..Options::default() });
        let schema = "CREATE TABLE t (id int PRIMARY KEY, v int, note nvarchar(max)); INSERT t VALUES (1, 1, 'a'), (2, 2, 'b'), (3, 3, 'c')";
        let fixture = TestFixture::new(source, schema, &format!("{DIMENSION}capture = '{capture}'"));
        // With another login, the rows pass through the loader.
        fixture.edit_package(&fixture.warehouse.url, &fixture.warehouse.create_login_without(&[]));
        let name = fixture.source.name.clone();
        let writes = "UPDATE t SET v = 9 WHERE id = 1; UPDATE t SET id = 4 WHERE id = 2; DELETE t WHERE id = 3; INSERT t VALUES (5, 5, 'e')";
        let write = Fault::run(move |server| server.execute(&name, writes).unwrap());
        fixture.source.fake_server().inject(When::after_rows(1, "note FROM dbo.t"), write);
        fixture.run_load();
        assert_eq!(fixture.source.fake_server().clear_faults(), 0);
        assert_eq!(fixture.query_rows("id, v, note"), ["1|9|a|false", "4|2|b|false", "5|5|e|false"], "{capture}");
    }
}

#[test]
fn a_key_stays_one_row_through_its_spellings() {
    let fixture = load_dimension(
        Database::new(),
        "CREATE TABLE t (id varchar(9) PRIMARY KEY, v int); INSERT t VALUES ('a', 1)",
        "",
    );
    fixture.source.execute("UPDATE t SET id = 'A '; UPDATE t SET v = 2 WHERE id = 'a'");
    fixture.run_load();
    assert_eq!(fixture.query_rows("id, v"), ["A |2|false"]);
    fixture.source.execute("DELETE t; INSERT t VALUES ('a', 3)");
    fixture.run_load();
    assert_eq!(fixture.query_rows("id, v"), ["a|3|false"]);
}

#[test]
fn a_column_that_was_converted_in_place_is_read_again() {
    let fixture = load_dimension(
        Database::new(),
        "CREATE TABLE t (id int PRIMARY KEY, v decimal(9,3)); INSERT t VALUES (1, 1.239)",
        "",
    );
    fixture.source.execute("ALTER TABLE t ALTER COLUMN v decimal(8,2)");
    fixture.run_load();
    assert_eq!(fixture.query_rows("v"), ["1.240|false"]);
}

#[test]
fn a_lost_reply_to_the_commit_loads_nothing_twice() {
    let fixture = load_dimension(create_fake_database(), TABLE, "history = true");
    for skip in 1..3 {
        fixture.source.execute(&format!("UPDATE t SET v = '{skip}' WHERE id = 1"));
        fixture.source.fake_server().inject(When::after("COMMIT TRANSACTION").skip(skip), Fault::Disconnect);
        fixture.run_load();
        assert_eq!(fixture.source.fake_server().clear_faults(), 0);
    }
    assert_eq!(fixture.warehouse.query_rows("SELECT v FROM t WHERE id = 1 ORDER BY valid_from"), ["x", "1", "2"]);
}

#[test]
fn lag_is_not_zero_while_capture_is_stopped_or_tracked_changes_wait() {
    let fixture = load_dimension(create_fake_database(), TABLE, "");
    fixture.source.fake_server().stop_capture(&fixture.source.name).unwrap();
    fixture.source.fake_server().shift_clock(SignedDuration::from_mins(30));
    let status = fixture.run_json("status");
    assert!(status["state"] == "capture_stopped" && status["lag_seconds"].as_f64() >= Some(1800.0), "{status}");
    assert!(fixture.expect_exit("check", 4).contains("sp_cdc_start_job"));

    let fixture = load_dimension(create_fake_database(), TABLE, "capture = 'tracking'");
    fixture.source.fake_server().shift_clock(SignedDuration::from_mins(10));
    // On a busy machine, `status` runs out of time and gives a bound instead.
    let exact = (0..20).map(|_| fixture.run_json("status")).find(|status| status["lag_exact"] == true).unwrap();
    assert_eq!(exact["lag_seconds"], 0.0);
    fixture.source.execute("DELETE t WHERE id = 1");
    fixture.source.fake_server().shift_clock(SignedDuration::from_mins(30));
    let status = fixture.run_json("status");
    assert!(status["lag_exact"] == false && status["lag_seconds"].as_f64() >= Some(1800.0), "{status}");
}

#[test]
fn a_rowversion_that_commits_late_is_not_skipped() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY, rv rowversion); INSERT t (id) VALUES (1)";
    let fixture = load_dimension(create_fake_database(), schema, "capture = 'timestamp'\ncursor = 'rv'");
    let late = fixture.source.fake_server().hold_rowversion(&fixture.source.name).unwrap();
    fixture.source.execute("INSERT t (id) VALUES (3)");
    fixture.run_load();
    late.commit("INSERT t (id) VALUES (2)").unwrap();
    fixture.run_load();
    assert_eq!(fixture.query_rows("id"), ["1|false", "2|false", "3|false"]);
}

#[test]
fn every_type_of_time_is_a_cursor_to_its_last_digit() {
    for native in ["datetime2(7)", "datetimeoffset(7)", "datetime", "smalldatetime", "date"] {
        let now = format!("CAST(CAST(SYSUTCDATETIME() AS datetime2(0)) AS {native})");
        let precise = "'2024-01-01T10:00:00.1234567'";
        let schema = format!(
            "CREATE TABLE t (id int PRIMARY KEY, v int, at {native});
             INSERT t VALUES (1, 1, CAST({precise} AS datetime2(7))), (2, 2, CAST({precise} AS datetime2(7)))"
        );
        let fixture =
            TestFixture::new(Database::new(), &schema, &format!("{DIMENSION}capture = 'timestamp'\ncursor = 'at'"));
        fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
        fixture.run_load();
        fixture.source.execute(&format!("UPDATE t SET v = 9, at = {now} WHERE id = 1; DELETE t WHERE id = 2"));
        fixture.run_load();
        assert_eq!(fixture.query_rows("v"), ["9|false", "2|true"], "{native}");
        fixture.run_json("verify");
    }
}

#[test]
fn a_default_that_old_rows_do_not_store_is_not_taken_for_null() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY, v int, active bit NOT NULL DEFAULT 1); INSERT t (id) VALUES (1)";
    let fixture = load_dimension(create_fake_database(), schema, "");
    fixture.source.execute("UPDATE t SET v = 2");
    fixture.source.fake_server().capture(&fixture.source.name).unwrap();
    let instance = fixture.source.query_rows("SELECT capture_instance FROM cdc.change_tables").remove(0);
    fixture.source.execute(&format!("UPDATE cdc.{instance}_CT SET active = NULL"));
    assert_eq!((fixture.run_load(), fixture.query_rows("v, active")), (1, vec!["2|true|false".to_owned()]));
}

#[test]
fn text_that_capture_would_garble_is_refused_and_tracking_takes_it() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY, v varchar(9) COLLATE Cyrillic_General_CI_AS,
                                  w varchar(9) COLLATE Latin1_General_BIN2); INSERT t VALUES (1, N'жук', 'x')";
    let fixture = TestFixture::new(Database::new(), schema, DIMENSION);
    let error = fixture.expect_exit("run", 2);
    assert!(error.contains("`v` is not in the database's code page") && !error.contains("`w`"), "{error}");
    fixture.edit_package("kind", "capture = 'tracking'\nselect = { id = 'id', loud = 'UPPER(v)' }\nkind");
    fixture.run_load();
    assert_eq!(fixture.query_rows("loud"), ["ЖУК|false"]);
}

#[test]
fn check_and_status_warn_before_retention_runs_out_and_when_cleanup_has_stopped() {
    let fixture = load_dimension(create_fake_database(), TABLE, "");
    let warnings = || [fixture.run_json("status")["warnings"].to_string(), fixture.run_json("check").to_string()];
    fixture.source.execute("DELETE t WHERE id = 1");
    fixture.advance_clock_hours(0);
    fixture.advance_clock_hours(24);
    assert!(warnings().iter().all(|text| !text.contains("running out")));
    fixture.advance_clock_hours(36);
    assert!(warnings().iter().all(|text| text.contains("running out") && !text.contains("cleanup job")));
    fixture.advance_clock_hours(72);
    fixture.run_load();
    assert!(warnings().iter().all(|text| !text.contains("running out") && text.contains("cleanup job")));
    fixture.source.fake_server().clean_up(&fixture.source.name).unwrap();
    assert_eq!(warnings()[0], "[]");
}

#[test]
fn tables_without_a_log_are_read_without_locks_too() {
    let fixture = load_dimension(Database::new(), TABLE, "capture = 'full'");
    assert_eq!(
        fixture.source.query_rows("SELECT snapshot_isolation_state FROM sys.databases WHERE name = DB_NAME()"),
        ["1"]
    );
}

#[test]
fn the_first_and_the_last_day_are_times_to_look_up_in_any_zone() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY, v int); INSERT t VALUES (1, 1);
        CREATE TABLE f (id int PRIMARY KEY, t_id int, at datetime2(0));
        INSERT f VALUES (1, 1, '0001-01-01T00:00:00'), (2, 1, '9999-12-31T23:59:59')";
    let tables = "history = true\nsurrogate_key = 'sk'\n[[table]]\nsource = 'f'\n\
                  lookup.sk = { dimension = 't', on = ['t_id'], at = 'at' }";
    for zone in ["Asia/Tokyo", "America/Lima"] {
        let fixture = TestFixture::new(Database::new(), schema, &format!("{DIMENSION}{tables}"));
        fixture.edit_package("[warehouse]", &format!("timezone = '{zone}'\n[warehouse]"));
        fixture.run_load();
        fixture.source.execute("UPDATE t SET v = 2");
        fixture.run_load();
        assert_eq!(fixture.warehouse.query_rows("SELECT t.v FROM f JOIN t ON t.sk = f.sk ORDER BY f.id"), ["1", "2"]);
    }
}

#[test]
fn a_restore_that_uses_rowversions_again_has_the_table_read_in_full() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY, v int, rv rowversion); INSERT t (id, v) VALUES (1, 0), (2, 0)";
    let fixture = load_dimension(create_fake_database(), schema, "capture = 'timestamp'\ncursor = 'rv'");
    let backup = fixture.source.fake_server().back_up(&fixture.source.name).unwrap();
    fixture.source.execute("UPDATE t SET v = 1 WHERE id = 1");
    assert_eq!(fixture.run_load(), 1);
    fixture.source.fake_server().restore(&backup).unwrap();
    fixture.source.execute("UPDATE t SET v = 2 WHERE id = 2; UPDATE t SET v = 3 WHERE id = 2");
    fixture.run_load();
    assert_eq!((fixture.query_rows("v"), fixture.run_load()), (vec!["0|false".to_owned(), "3|false".to_owned()], 0));
}

#[test]
fn rows_that_are_switched_in_have_the_table_read_again() {
    let schema =
        "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE staged (id int PRIMARY KEY); INSERT staged VALUES (1);
        EXEC sys.sp_cdc_enable_db; EXEC sys.sp_cdc_enable_table 'dbo', 't', @role_name = NULL";
    let fixture = load_dimension(Database::new_fake(Options { partitions: 3, ..Options::default() }), schema, "");
    assert!(fixture.run_json("check").to_string().contains("allows partitions to be switched"));
    fixture.source.execute("ALTER TABLE staged SWITCH TO t");
    fixture.run_load();
    assert_eq!((fixture.query_rows("id"), fixture.run_load()), (vec!["1|false".to_owned()], 0));
}
