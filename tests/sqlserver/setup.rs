//! Setting capture up, sharing it between packages, and taking it down.

use std::time::Duration;

use fake_sqlserver::{Edition, Fault, Hosting, Options, SignedDuration, When};
use nightload_core::ErrorKind;
use nightload_core::connector::{CaptureStatus, SourceSettings};
use nightload_core::model::{CaptureMethod, Severity};
use test_support::sqlserver::Database;

use crate::capture::{Reader, TWO_TABLES, create_fake_database_with};

const LEFTOVERS: &str =
    "SELECT is_cdc_enabled, (SELECT COUNT(*) FROM sys.change_tracking_databases WHERE database_id = DB_ID()),
    OBJECT_ID('dbo.nightload_capture') FROM sys.databases WHERE name = DB_NAME()";
const NONE: [&str; 1] = ["false|0|NULL"];

const DEADLOCK_MESSAGE: &str =
    "Could not modify the verbose logging status. The error returned was 1205: 'deadlocked'.";

impl Reader {
    fn set_up_capture(&mut self) -> nightload_core::Result<()> {
        self.source.require_capture_admin().unwrap().set_up_capture(&self.feeds)
    }

    fn clean_up(&mut self) -> String {
        self.source
            .require_capture_admin()
            .unwrap()
            .clean_up_changes(&self.feeds, self.position.as_ref().unwrap())
            .unwrap()
            .join("; ")
    }

    /// The text and remedy of each finding that is at least so severe.
    pub fn list_diagnostics(&mut self, min_severity: Severity) -> String {
        let tables: Vec<_> = self.feeds.iter().map(|captured_table| &captured_table.table).collect();
        let diagnostics = self
            .source
            .check_prerequisites(&self.feeds, &tables)
            .unwrap()
            .into_iter()
            .filter(|found| found.severity >= min_severity);
        diagnostics.map(|found| format!("{}: {}\n", found.text, found.remedy.unwrap_or_default())).collect()
    }
}

#[test]
fn the_last_package_to_leave_removes_everything() {
    for capture in [CaptureMethod::Cdc, CaptureMethod::Tracking] {
        let database = Database::new();
        database.execute(TWO_TABLES);
        let mut test = Reader::new(&database.url, "test", capture, &["a", "b"]).start_capture();
        let mut live = Reader::new(&database.url, "live", capture, &["a"]);
        assert!(matches!(
            live.source.require_change_log().unwrap().inspect_capture(&live.feeds).unwrap()[..],
            [CaptureStatus::Outdated(_)]
        ));
        live = live.start_capture();
        assert_eq!(
            live.source.require_capture_admin().unwrap().plan_setup(&live.feeds).unwrap(),
            "-- Capture is set up already.\n"
        );

        assert_eq!(test.source.require_capture_admin().unwrap().tear_down_capture().unwrap().len(), 1);
        assert_eq!(
            test.source.require_change_log().unwrap().inspect_capture(&test.feeds).unwrap()[1],
            CaptureStatus::Off
        );
        database.execute("INSERT a VALUES (1, 'x')");
        assert_eq!(live.read(), ["insert a 1|x"]);
        assert_eq!(live.source.require_capture_admin().unwrap().tear_down_capture().unwrap().len(), 3);
        assert_eq!(database.query_rows(LEFTOVERS), NONE);
        assert_eq!(live.source.require_capture_admin().unwrap().tear_down_capture().unwrap(), [""; 0]);
    }
}

#[test]
fn another_tools_capture_is_read_but_never_freed_shortened_or_removed() {
    let database = create_fake_database_with(Options::default(), TWO_TABLES);
    database.execute("EXEC sys.sp_cdc_enable_db; EXEC sys.sp_cdc_enable_table 'dbo', 'a', @role_name = NULL");
    let settings = SourceSettings {
        capture: "nightload_shop".into(),
        retention: Some(Duration::from_secs(3600)),
        ..SourceSettings::default()
    };
    let mut reader = Reader::with(&database.url, settings, CaptureMethod::Cdc, &["a", "b"]).start_capture();
    database.execute("INSERT a VALUES (1, 'x'); INSERT a VALUES (2, 'x'); INSERT b VALUES (1, 'x')");
    assert_eq!(reader.read().len(), 3);
    let output_text = reader.clean_up();
    assert!(
        output_text.contains("left dbo_a alone") && output_text.contains("left the retention at 4320"),
        "{output_text}"
    );
    reader.source.require_capture_admin().unwrap().tear_down_capture().unwrap();
    assert_eq!(
        database.query_rows("SELECT capture_instance, (SELECT COUNT(*) FROM cdc.dbo_a_CT) FROM cdc.change_tables"),
        ["dbo_a|2"]
    );
}

#[test]
fn cleanup_frees_only_what_every_package_has_loaded() {
    let database = create_fake_database_with(Options::default(), TWO_TABLES);
    let settings = SourceSettings {
        capture: "nightload_fast".into(),
        retention: Some(Duration::from_secs(7 * 86_400)),
        ..SourceSettings::default()
    };
    let mut fast = Reader::with(&database.url, settings, CaptureMethod::Cdc, &["a"]).start_capture();
    let mut slow = Reader::new(&database.url, "slow", CaptureMethod::Cdc, &["a"]).start_capture();
    for id in 0..3 {
        database.fake_server().shift_clock(SignedDuration::from_secs(1));
        database.execute(&format!("INSERT a VALUES ({id}, 'x')"));
    }
    let instance = database.query_rows("SELECT capture_instance FROM cdc.change_tables").remove(0);
    let kept = || database.query_rows(&format!("SELECT COUNT(*) FROM cdc.{instance}_CT"));
    assert_eq!(fast.read().len(), 3);
    assert!(fast.clean_up().contains("set the retention to 10080 minutes"));
    assert_eq!(kept(), ["3"]);
    assert_eq!(slow.read().len(), 3);
    fast.clean_up();
    assert_eq!((kept(), slow.read()), (vec!["1".to_owned()], vec![]));
    let health =
        fast.source.require_change_log().unwrap().check_health(&fast.feeds, fast.position.as_ref().unwrap()).unwrap();
    assert_eq!(health.retention_left_seconds, Some(7.0 * 86_400.0));
}

#[test]
fn a_failed_setup_leaves_nothing_and_the_printed_script_does_the_same_as_setup() {
    let database =
        create_fake_database_with(Options::default(), &format!("{TWO_TABLES}; ALTER TABLE b ADD note nvarchar(max)"));
    let mut reader = Reader::new(&database.url, "shop", CaptureMethod::Cdc, &["a", "b"]);
    let fault =
        Fault::error(22832, "Could not update the metadata. The error returned was 15517: 'no such principal'.");
    database.fake_server().inject(When::after("sp_cdc_enable_table").skip(1), fault);
    assert_eq!(reader.set_up_capture().unwrap_err().kind, ErrorKind::Setup);
    assert_eq!(database.query_rows(LEFTOVERS), NONE);

    reader
        .source
        .require_capture_admin()
        .unwrap()
        .plan_setup(&reader.feeds)
        .unwrap()
        .split("\nGO\n")
        .filter(|sql| !sql.is_empty())
        .for_each(|sql| database.execute(sql));
    assert!(
        reader
            .source
            .require_change_log()
            .unwrap()
            .inspect_capture(&reader.feeds)
            .unwrap()
            .iter()
            .all(|state| matches!(state, CaptureStatus::On(_)))
    );
    // Capture must not limit what the application may write.
    database.execute("INSERT b VALUES (1, 'x', REPLICATE(CAST(N'x' AS nvarchar(max)), 100000))");
    assert_eq!(Reader::cdc(&database, &["a", "b"]).list_diagnostics(Severity::Warning), "");
}

#[test]
fn check_names_each_missing_right() {
    let database =
        create_fake_database_with(Options::default(), &format!("{TWO_TABLES}; ALTER TABLE a ADD twice AS id * 2"));
    Reader::cdc(&database, &["a"]);
    for (capture, right, on, remedy) in [
        (CaptureMethod::Cdc, "SELECT", "dbo.a", "GRANT SELECT ON [dbo].[a]"),
        (CaptureMethod::Cdc, "SELECT", "cdc", "GRANT SELECT ON SCHEMA::cdc"),
        (CaptureMethod::Cdc, "VIEW DEFINITION", "", "GRANT VIEW DEFINITION ON [dbo].[a]"),
        (CaptureMethod::Cdc, "VIEW DATABASE STATE", "", "GRANT VIEW DATABASE STATE"),
        (CaptureMethod::Tracking, "VIEW CHANGE TRACKING", "", "GRANT VIEW CHANGE TRACKING ON [dbo].[a]"),
    ] {
        let diagnostics = Reader::new(&database.create_login_without(&[(right, on)]), "shop", capture, &["a"])
            .list_diagnostics(Severity::Warning);
        assert!(diagnostics.contains(remedy) && diagnostics.lines().count() == 1, "{right}: {diagnostics}");
    }
    let mut reader = Reader::new(
        &database.create_login_without(&[("db_owner", ""), ("sysadmin", "")]),
        "shop",
        CaptureMethod::Cdc,
        &["b"],
    );
    assert!(
        reader
            .source
            .require_capture_admin()
            .unwrap()
            .set_up_capture(&reader.feeds)
            .unwrap_err()
            .to_string()
            .contains("an owner must run `nightload setup`")
    );
}

#[test]
fn editions_without_cdc_are_sent_to_tracking_and_azure_needs_no_msdb() {
    let standard = create_fake_database_with(Options { edition: Edition::Standard, ..Options::default() }, TWO_TABLES);
    let diagnostics =
        Reader::new(&standard.url, "shop", CaptureMethod::Cdc, &["a"]).list_diagnostics(Severity::Blocker);
    assert!(diagnostics.contains("capture = \"tracking\""), "{diagnostics}");

    let azure = create_fake_database_with(Options { edition: Edition::Azure, ..Options::default() }, TWO_TABLES);
    let mut reader = Reader::cdc(&azure, &["a"]);
    azure.execute("INSERT a VALUES (1, 'x')");
    assert_eq!(reader.read(), ["insert a 1|x"]);
    assert_eq!(reader.list_diagnostics(Severity::Warning), "");
}

/// Makes `sp_cdc_enable_table` fail as a deadlock victim, and leave its instance behind.
fn inject_partial_failure(database: &Database, when: When) {
    let name = database.name.clone();
    let fake = database.fake_server();
    fake.inject(when.clone(), Fault::run(move |server| server.make_instance_incomplete(&name).unwrap()));
    fake.inject(when, Fault::error(22834, DEADLOCK_MESSAGE));
}

#[test]
fn setup_retries_a_deadlock_and_keeps_the_tables_that_succeeded() {
    let database = create_fake_database_with(Options::default(), TWO_TABLES);
    let list_captured_tables =
        || database.query_rows("SELECT OBJECT_NAME(source_object_id) FROM cdc.change_tables ORDER BY 1");
    let mut reader = Reader::new(&database.url, "shop", CaptureMethod::Cdc, &["a", "b"]);
    inject_partial_failure(&database, When::after("sp_cdc_enable_table%N'b'").always());
    assert_eq!(reader.set_up_capture().unwrap_err().kind, ErrorKind::Transient);
    assert_eq!(list_captured_tables(), ["a"]);

    database.fake_server().clear_faults();
    inject_partial_failure(&database, When::after("sp_cdc_enable_table"));
    let mut reader = reader.start_capture();
    assert_eq!((database.fake_server().clear_faults(), list_captured_tables()), (0, vec!["a".into(), "b".into()]));
    database.execute("INSERT b VALUES (1, 'x')");
    assert_eq!(reader.read(), ["insert b 1|x"]);
    reader.source.require_capture_admin().unwrap().tear_down_capture().unwrap();
    assert_eq!(database.query_rows(LEFTOVERS), NONE);
}

#[test]
fn an_instance_whose_table_is_not_tracked_is_a_gap_and_is_replaced_only_if_owned() {
    let database = create_fake_database_with(Options::default(), TWO_TABLES);
    let mut reader = Reader::cdc(&database, &["a"]);
    database.fake_server().make_instance_incomplete(&database.name).unwrap();
    database.execute("INSERT a VALUES (1, 'lost')");
    let statuses = reader.source.require_change_log().unwrap().inspect_capture(&reader.feeds).unwrap();
    assert_eq!(statuses, [CaptureStatus::Off]);
    assert!(reader.expect_gap().contains("turned off"));
    assert!(reader.list_diagnostics(Severity::Risk).contains("run `nightload setup`, which replaces it"));

    let mut reader = Reader::cdc(&database, &["a"]);
    database.execute("INSERT a VALUES (2, 'x')");
    assert_eq!(reader.read(), ["insert a 2|x"]);
    assert_eq!(database.query_rows("SELECT COUNT(*) FROM cdc.change_tables"), ["1"]);

    database.execute("EXEC sys.sp_cdc_enable_table 'dbo', 'b', @role_name = NULL");
    database.fake_server().make_instance_incomplete(&database.name).unwrap();
    let blockers = Reader::new(&database.url, "shop", CaptureMethod::Cdc, &["b"]).list_diagnostics(Severity::Blocker);
    assert!(blockers.contains("dbo_b gets no changes") && blockers.contains("sp_cdc_disable_table"), "{blockers}");
}

#[test]
fn hosted_servers_use_their_own_procedures_and_never_get_a_write_limit_unasked() {
    for (edition, hosting, remedy) in [
        (Edition::Enterprise, Hosting::AmazonRds, "parameter group"),
        (Edition::Enterprise, Hosting::CloudSql, "database flag"),
        (Edition::Azure, Hosting::SelfManaged, "sys.sp_cdc_enable_table yourself"),
    ] {
        let schema = "CREATE TABLE t (id int PRIMARY KEY, note nvarchar(max))";
        let database = create_fake_database_with(Options { edition, hosting, ..Options::default() }, schema);
        let mut reader = Reader::new(&database.url, "shop", CaptureMethod::Cdc, &["t"]);
        let blockers = reader.list_diagnostics(Severity::Blocker);
        assert!(blockers.contains("65536 bytes to `note`") && blockers.contains(remedy), "{blockers}");
        assert!(
            !reader.source.require_capture_admin().unwrap().plan_setup(&reader.feeds).unwrap().contains("sp_configure")
        );

        reader.feeds[0].columns.pop();
        assert_eq!(reader.list_diagnostics(Severity::Risk), "");
        let mut reader = reader.start_capture();
        database.execute("INSERT t VALUES (1, N'x')");
        assert_eq!(reader.read(), ["insert t 1"]);
        reader.source.require_capture_admin().unwrap().tear_down_capture().unwrap();
        assert_eq!(database.query_rows(LEFTOVERS), NONE);
    }
}
