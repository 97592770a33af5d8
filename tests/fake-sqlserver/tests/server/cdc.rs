//! Change data capture, and the ways in which it goes wrong.

use std::time::{Duration, Instant};

use fake_sqlserver::{FakeServer, Options, Result, SignedDuration};

use crate::driver::{Driver, check};
use crate::shop_with;

const ENABLE: &str = "EXEC sys.sp_cdc_enable_table @source_schema = N'dbo', @source_name = N't', @role_name = NULL";
const CHANGES: &str = "SELECT __$operation, id, v FROM cdc.dbo_t_CT ORDER BY __$start_lsn, __$command_id, __$seqval, 1";
const BOUNDS: &str =
    "DECLARE @from binary(10) = sys.fn_cdc_get_min_lsn('dbo_t'), @to binary(10) = sys.fn_cdc_get_max_lsn();";

/// A captured table whose job is stopped.
fn captured(options: Options, columns: &str) -> Result<FakeServer> {
    let server = shop_with(options, &format!("CREATE TABLE t (id int PRIMARY KEY, {columns})"))?;
    server.stop_capture("shop")?;
    server.execute("shop", &format!("EXEC sys.sp_cdc_enable_db; {ENABLE}"))?;
    Ok(server)
}

fn commit_and_capture(server: &FakeServer, sql: &str) -> Result<()> {
    server.execute("shop", sql)?;
    server.capture("shop")
}

#[test]
fn changes_appear_only_when_the_job_gets_to_them() {
    let server = captured(Options::default(), "v int").unwrap();
    let mut driver = Driver::connect(&server).unwrap();
    let sql = "INSERT t VALUES (1, 1); BEGIN TRAN; INSERT t VALUES (9, 9); ROLLBACK; UPDATE t SET v = 2; DELETE t";
    let bounds = format!("{BOUNDS} SELECT @from, @to, sys.fn_cdc_get_min_lsn('absent')");
    check(&mut driver, &[(sql, ""), (CHANGES, ""), (&bounds, "NULL,NULL,0x00000000000000000000")]);
    assert_eq!(server.step_capture("shop", 2).unwrap(), 2);
    check(&mut driver, &[(CHANGES, "2,1,1")]);

    server.start_capture("shop").unwrap();
    let started = Instant::now();
    while driver.ask(CHANGES) != "2,1,1; 3,1,1; 4,1,2; 1,1,2" {
        assert!(started.elapsed() < Duration::from_secs(20), "{}", driver.ask(CHANGES));
    }
    server.fail_capture("shop", 22859, "Log scan failed").unwrap();
    let cases = [
        ("SELECT error_number FROM sys.dm_cdc_errors", "22859"),
        ("SELECT TOP 1 scan_phase, error_count FROM sys.dm_cdc_log_scan_sessions ORDER BY session_id DESC", "Done,1"),
        ("SELECT retention FROM msdb.dbo.cdc_jobs WHERE database_id = DB_ID() AND job_type = 'cleanup'", "4320"),
        ("SELECT is_cdc_enabled FROM sys.databases WHERE name = DB_NAME()", "1"),
        ("SELECT name FROM sys.tables WHERE is_tracked_by_cdc = 1", "t"),
    ];
    check(&mut driver, &cases);
}

#[test]
fn shifted_keys_are_in_the_wrong_order_by_seqval() {
    let server = captured(Options::default(), "v int").unwrap();
    commit_and_capture(&server, "INSERT t VALUES (1, 1), (2, 2); UPDATE t SET id = id + 1").unwrap();
    let by_seqval = "SELECT __$operation, id FROM cdc.dbo_t_CT ORDER BY __$seqval, __$operation";
    let cases = [(CHANGES, "2,1,1; 2,2,2; 1,1,1; 1,2,2; 2,2,1; 2,3,2"), (by_seqval, "2,1; 2,2; 1,1; 2,2; 1,2; 2,3")];
    check(&mut Driver::connect(&server).unwrap(), &cases);

    let old = captured(Options { command_id: false, defer_all_updates: true, ..Options::default() }, "v int").unwrap();
    commit_and_capture(&old, "INSERT t VALUES (1, 1); UPDATE t SET v = 2").unwrap();
    check(&mut Driver::connect(&old).unwrap(), &[(CHANGES, "error 207"), (by_seqval, "2,1; 1,1; 2,1")]);
}

#[test]
fn large_and_computed_values_are_blanked() {
    let columns = "v int, old text, big varchar(max), twice AS v * 2, a int, b int, c int, ninth int";
    let server = captured(Options::default(), columns).unwrap();
    commit_and_capture(
        &server,
        "INSERT t (id, v, old, big) VALUES (1, 1, 'o', 'b'); UPDATE t SET v = 2, ninth = 9; DELETE t",
    )
    .unwrap();
    let read = "SELECT __$operation, __$update_mask, old, big, twice FROM cdc.dbo_t_CT ORDER BY __$seqval, 1";
    let large = "INSERT t (id, big) VALUES (2, REPLICATE(CAST('x' AS varchar(max)), 70000))";
    let cases = [
        (read, "2,0x01FF,o,b,NULL; 3,0x0102,NULL,NULL,NULL; 4,0x0102,o,b,NULL; 1,0x01FF,NULL,b,NULL"),
        (large, "error 7139"),
        ("EXEC sp_configure 'max text repl size', -1; RECONFIGURE", ""),
        ("SELECT name FROM sys.configurations WHERE value_in_use = -1", "max text repl size (B)"),
        (large, ""),
    ];
    check(&mut Driver::connect(&server).unwrap(), &cases);
}

#[test]
fn cleanup_makes_functions_fail_and_tables_fall_silent() {
    let server = captured(Options::default(), "v int").unwrap();
    commit_and_capture(&server, "INSERT t VALUES (1, 1), (2, 2); UPDATE t SET v = 5; DELETE t WHERE id = 2").unwrap();
    let mut driver = Driver::connect(&server).unwrap();
    let from = driver.ask("SELECT sys.fn_cdc_get_min_lsn('dbo_t')");
    let all =
        format!("SELECT COUNT(*) FROM cdc.fn_cdc_get_all_changes_dbo_t({from}, sys.fn_cdc_get_max_lsn(), N'all')");
    let net = format!("{BOUNDS} SELECT __$operation, id, v FROM cdc.fn_cdc_get_net_changes_dbo_t(@from, @to, 'all')");
    check(&mut driver, &[(&all, "5"), (&net, "2,1,5")]);

    server.shift_clock(SignedDuration::from_hours(73));
    server.capture("shop").unwrap();
    check(
        &mut driver,
        &[("SELECT TOP 1 tran_id FROM cdc.lsn_time_mapping ORDER BY start_lsn DESC", "0x00"), (&all, "5")],
    );
    server.clean_up("shop").unwrap();
    let too_low = format!("EXEC sys.sp_cdc_cleanup_change_table 'dbo_t', {from}, 5000");
    check(&mut driver, &[(&all, "error 313"), (CHANGES, ""), (&too_low, "error 22957")]);
}

#[test]
fn ddl_is_followed_ignored_or_refused() {
    let server = captured(Options::default(), "v int, gone int").unwrap();
    let ddl = "ALTER TABLE t ADD added int; ALTER TABLE t DROP COLUMN gone; ALTER TABLE t ALTER COLUMN v bigint";
    commit_and_capture(&server, &format!("INSERT t VALUES (1, 1, 1); {ddl}; INSERT t VALUES (2, 5000000000, 2)"))
        .unwrap();
    let mut driver = Driver::connect(&server).unwrap();
    let second = format!("{ENABLE}, @capture_instance = 'new'");
    let cases = [
        ("SELECT v, gone FROM cdc.dbo_t_CT ORDER BY id", "1,1; 5000000000,NULL"),
        ("SELECT required_column_update FROM cdc.ddl_history ORDER BY ddl_lsn", "0; 0; 1"),
        ("TRUNCATE TABLE t", "error 4711"),
        ("EXEC sp_rename 't.v', 'w', 'COLUMN'", "error 4928"),
        (&second, ""),
        (&format!("{ENABLE}, @capture_instance = 'third'"), "error 22962"),
        ("SELECT IIF(sys.fn_cdc_get_min_lsn('new') > sys.fn_cdc_get_max_lsn(), 'above', 'below')", "above"),
        (
            "SELECT column_name FROM cdc.captured_columns WHERE object_id = OBJECT_ID('cdc.new_CT') ORDER BY column_ordinal",
            "id; v; added",
        ),
        (
            "INSERT t VALUES (3, 3, 3); SELECT TOP 0 * INTO archive FROM t; ALTER TABLE t SWITCH TO archive; EXEC sys.sp_cdc_scan",
            "",
        ),
        ("SELECT COUNT(*) FROM cdc.dbo_t_CT; SELECT COUNT(*) FROM cdc.new_CT; SELECT COUNT(*) FROM t", "3; 1; 0"),
        ("EXEC sys.sp_cdc_disable_table 'dbo', 't', 'dbo_t'; SELECT capture_instance FROM cdc.change_tables", "new"),
        ("EXEC sys.sp_cdc_disable_db; SELECT OBJECT_ID('cdc.change_tables')", "NULL"),
    ];
    check(&mut driver, &cases);
}

#[test]
fn narrowing_a_column_halts_capture() {
    let server = captured(Options::default(), "v bigint").unwrap();
    let halted =
        commit_and_capture(&server, "INSERT t VALUES (1, 5000000000); DELETE t; ALTER TABLE t ALTER COLUMN v int");
    assert_eq!(halted.unwrap_err().number, 8115);
    assert_eq!(server.query("shop", "SELECT error_number FROM sys.dm_cdc_errors").unwrap(), [["8115"]]);
}

#[test]
fn a_restore_rewinds_lsns_and_forks() {
    let server = captured(Options::default(), "v int").unwrap();
    commit_and_capture(&server, "INSERT t VALUES (1, 1)").unwrap();
    let mut driver = Driver::connect(&server).unwrap();
    let (max, fork) = (
        "SELECT sys.fn_cdc_get_max_lsn()",
        "SELECT recovery_fork_guid FROM sys.database_recovery_status WHERE database_id = DB_ID()",
    );
    let (backup, old_fork) = (server.back_up("shop").unwrap(), driver.ask(fork));
    commit_and_capture(&server, "INSERT t VALUES (2, 2)").unwrap();
    let checkpoint = driver.ask(max);
    server.restore(&backup).unwrap();
    commit_and_capture(&server, "INSERT t VALUES (3, 3)").unwrap();
    check(
        &mut driver,
        &[(CHANGES, "2,1,1; 2,3,3"), (max, &checkpoint), ("SELECT COUNT(*) FROM msdb.dbo.restorehistory", "1")],
    );
    assert_ne!(driver.ask(fork), old_fork);
}

#[test]
fn commit_times_are_local_and_lsns_can_carry() {
    let server = captured(Options::default(), "v int").unwrap();
    server.set_utc_offset(180);
    server.set_next_lsn("shop", 0x30_ffff_ffff_ffff).unwrap();
    commit_and_capture(&server, "INSERT t VALUES (1, 1)").unwrap();
    let sql = format!(
        "{BOUNDS} SELECT sys.fn_cdc_increment_lsn(@to), (DATEDIFF(minute, GETUTCDATE(), sys.fn_cdc_map_lsn_to_time(@to)) + 5) / 60"
    );
    check(&mut Driver::connect(&server).unwrap(), &[(&sql, "0x00000031000000000000,3")]);
}
