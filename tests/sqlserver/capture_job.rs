//! Telling whether the capture job is alive and has caught up, and reading beside it.

use fake_sqlserver::{FakeServer, Fault, Options, SecondaryKind, SignedDuration, When};
use nightload_core::connector::CaptureHealth;
use nightload_core::model::{CaptureMethod, Severity};
use nightload_core::sql::Select;
use test_support::sqlserver::Database;

use crate::capture::{Reader, TWO_TABLES, create_fake_database_with};
use crate::fixture::TestFixture;

/// Matches each read of the job's status once.
const STATUS_QUERY: &str = "AS clock%MAX(create_date)";

impl Reader {
    fn check_health(&mut self) -> CaptureHealth {
        self.source.require_change_log().unwrap().check_health(&self.feeds, self.position.as_ref().unwrap()).unwrap()
    }
}

#[test]
fn empty_scans_prove_nothing_while_a_secondary_is_down() {
    for kind in [SecondaryKind::AvailabilityReplica, SecondaryKind::Mirror] {
        let database = create_fake_database_with(Options::default(), TWO_TABLES);
        let (fake, name) = (database.fake_server(), database.name.clone());
        fake.start_secondary(&name, kind).unwrap();
        let mut reader = Reader::cdc(&database, &["a"]);
        assert_eq!(reader.read(), [""; 0]);

        fake.stop_secondary(&name).unwrap();
        database.execute("INSERT a VALUES (1, 'x')");
        fake.shift_clock(SignedDuration::from_mins(20));
        // Until the job has scanned since the clock moved, it seems not to run at all.
        let mut causes = std::iter::repeat_with(|| reader.check_health().stopped.unwrap());
        assert!(causes.find(|cause| !cause.contains("is not running")).unwrap().contains("waits for a secondary"));
        assert!(reader.check_health().capture_lag_seconds.unwrap() >= 1200.0);
        assert!(reader.list_diagnostics(Severity::Risk).contains("trace flag 1448"));

        let restart = Fault::run(move |server| server.start_secondary(&name, kind).unwrap());
        fake.inject(When::before(STATUS_QUERY).skip(5), restart);
        assert_eq!((reader.read(), fake.clear_faults()), (vec!["insert a 1|x".to_owned()], 0));
    }
}

#[test]
fn a_login_that_cannot_see_the_secondaries_waits_for_a_later_commit() {
    let database = create_fake_database_with(Options::default(), TWO_TABLES);
    let (fake, name) = (database.fake_server(), database.name.clone());
    fake.start_secondary(&name, SecondaryKind::AvailabilityReplica).unwrap();
    let position = Reader::cdc(&database, &["a"]).position;
    let url = database.create_login_without(&[("VIEW SERVER STATE", "")]);
    let mut reader = Reader { position, ..Reader::new(&url, "shop", CaptureMethod::Cdc, &["a"]) };
    assert!(reader.list_diagnostics(Severity::Warning).contains("GRANT VIEW SERVER STATE"));

    let commit = Fault::run(move |server| server.execute(&name, "INSERT a VALUES (1, 'x')").unwrap());
    fake.inject(When::before(STATUS_QUERY).skip(5), commit);
    assert_eq!(reader.read(), ["insert a 1|x"]);
}

#[test]
fn a_scan_that_never_ends_is_waited_for_only_while_it_advances() {
    let database = create_fake_database_with(Options::default(), TWO_TABLES);
    let (fake, name) = (database.fake_server(), database.name.clone());
    let mut reader = Reader::cdc(&database, &["a"]);
    fake.interrupt_scan(&name).unwrap();
    // Each read of the status takes five minutes. The scan advances for longer than the loader's grace period.
    let advancing_read_count = 32;
    let advance_clock = Fault::run(|server| server.shift_clock(SignedDuration::from_mins(5)));
    fake.inject(When::after(STATUS_QUERY).always(), advance_clock);
    let advance_scan = Fault::run(move |server| server.advance_scan(&name).unwrap());
    fake.inject(When::after(STATUS_QUERY).times(advancing_read_count), advance_scan);

    let error = reader.try_read().unwrap_err();
    assert!(error.cause.contains("has not finished its scan"), "{error}");
    assert_eq!(fake.clear_faults(), 1, "the loader gave up while the scan advanced");
    assert!(reader.check_health().stopped.is_some());
}

#[test]
fn change_tables_are_read_without_locks_and_following_skips_the_survey() {
    let database = create_fake_database_with(Options::default(), TWO_TABLES);
    let mut reader = Reader::cdc(&database, &["a"]);
    database.execute("INSERT a VALUES (1, 'x')");
    database.fake_server().lock_change_tables(&database.name).unwrap();
    assert!(database.query_records("SELECT * FROM cdc.lsn_time_mapping").is_err());
    assert_eq!(reader.check_health().stopped, None);
    assert_eq!(reader.read(), ["insert a 1|x"]);

    database.fake_server().take_requests();
    let end = reader.source.require_change_log().unwrap().get_end_position(&reader.feeds, false).unwrap();
    assert_eq!(Some(end.position), reader.position);
    let requests = database.fake_server().take_requests().concat();
    assert!(["ddl_history", "captured_columns", "sys.partitions"].iter().all(|view| !requests.contains(view)));
}

#[test]
fn a_copy_reads_only_the_replica_that_its_position_came_from() {
    let database = create_fake_database_with(Options::default(), &format!("{TWO_TABLES}; INSERT a VALUES (1, 'x')"));
    let lagging = FakeServer::start_with(Options { server_name: "LAGGING".into(), ..Options::default() }).unwrap();
    lagging.create_database(&database.name).unwrap();
    lagging.execute(&database.name, TWO_TABLES).unwrap();
    let mut reader = Reader::new(&database.url, "shop", CaptureMethod::Cdc, &["a"]);
    let table = reader.feeds[0].table.clone();

    database.fake_server().inject(When::login(&database.name).times(2), Fault::Redirect(lagging.port()));
    let mut row_count = 0;
    for mut connection in reader.source.open_snapshot(&[&table], 2).unwrap().readers {
        let mut count_row = |_: nightload_core::model::Row<'_>| {
            row_count += 1;
            Ok(())
        };
        connection.scan_rows(&table.columns, &Select::scan_native("a"), &mut count_row).unwrap();
    }
    assert_eq!(row_count, 2);

    database.fake_server().inject(When::login(&database.name).always(), Fault::Redirect(lagging.port()));
    assert!(reader.source.open_snapshot(&[&table], 1).err().unwrap().cause.contains("another server than FAKE"));
}

#[test]
fn a_job_that_pauses_is_not_stopped_within_its_interval_or_the_capture_timeout() {
    let fixture = TestFixture::new(Database::new_fake(Options::default()), TWO_TABLES, "[[table]]\nsource = 'a'");
    let fake = fixture.source.fake_server();
    fixture.run_json("setup");
    fixture.source.execute("EXEC sys.sp_cdc_change_job @job_type = N'capture', @pollinginterval = 1800");
    let owner_setting = format!("url = '{}'", fixture.source.url);
    let reader_setting = format!("url = '{}'", fixture.source.create_login_without(&[("db_owner", "")]));
    fixture.edit_package(&owner_setting, &reader_setting);
    fake.shift_clock(SignedDuration::from_mins(2));
    fixture.run_json("check");

    fake.shift_clock(SignedDuration::from_mins(18));
    assert!(fixture.expect_exit("check", 4).contains("raise `capture_timeout`"));
    let extended_setting = format!("{reader_setting}\ncapture_timeout = '35m'");
    fixture.edit_package(&reader_setting, &extended_setting);
    fixture.run_json("check");
    // An owner reads the interval from the job.
    fixture.edit_package(&extended_setting, &owner_setting);
    fixture.run_json("check");
}
