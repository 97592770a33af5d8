//! What a read of CDC or Change Tracking sends, and when it refuses.

use std::collections::BTreeMap;

use fake_sqlserver::{Edition, Fault, Options, SignedDuration, When};
use nightload_connectors::REGISTRY;
use nightload_core::connector::{CaptureStatus, CapturedTable, ChangeSink, CursorWatermark, Source, SourceSettings};
use nightload_core::model::{
    CaptureMethod, Cell, Change, Column, DateTimeValue, Position, Row, Table, TableName, Type, Value,
};
use nightload_core::{ErrorKind, Result};
use test_support::sqlserver::{Database, parse_url};

/// A package's side of a source.
pub struct Reader {
    pub source: Box<dyn Source>,
    pub feeds: Vec<CapturedTable>,
    pub position: Option<Position>,
    pub times: Vec<DateTimeValue>,
}

/// Each transaction as text, such as `insert t 1|a, delete t 2`.
#[derive(Default)]
struct RecordingSink<'a> {
    feeds: &'a [CapturedTable],
    transactions: Vec<Vec<String>>,
    times: Vec<DateTimeValue>,
}

impl ChangeSink for RecordingSink<'_> {
    fn accepts_transaction(&self, _time: DateTimeValue) -> bool {
        true
    }

    fn begin_transaction(&mut self, time: DateTimeValue) -> Result<()> {
        self.transactions.push(Vec::new());
        self.times.push(time);
        Ok(())
    }

    fn write_change(&mut self, captured_table: usize, change: Change<'_>) -> Result<()> {
        let captured_table = &self.feeds[captured_table];
        let cell = |row: Row<'_>, index: usize| match row.cell(index) {
            Cell::Unchanged => "?".to_owned(),
            cell => Value::decode(cell, &captured_table.columns[index]).unwrap().to_string(),
        };
        let format_row =
            |row| (0..captured_table.columns.len()).map(|index| cell(row, index)).collect::<Vec<_>>().join("|");
        let (operation, row) = match change {
            Change::Insert(row) => ("insert", format_row(row)),
            Change::Update { old: Some(old), new } if old.cell(0) != new.cell(0) => {
                ("move", format!("{} {}", cell(old, 0), format_row(new)))
            }
            Change::Update { new, .. } => ("update", format_row(new)),
            Change::Delete(row) => ("delete", cell(row, 0)),
            Change::Truncate => ("truncate", String::new()),
        };
        self.transactions.last_mut().unwrap().push(format!("{operation} {} {row}", captured_table.table.name.name));
        Ok(())
    }

    fn end_transaction(&mut self, _position: &dyn Fn() -> Result<Position>, _pausing: bool) -> Result<()> {
        Ok(())
    }
}

impl Reader {
    /// Each table's first column is its key.
    pub fn new(url: &str, package: &str, capture: CaptureMethod, tables: &[&str]) -> Self {
        let settings = SourceSettings { capture: format!("nightload_{package}"), ..SourceSettings::default() };
        Self::with(url, settings, capture, tables)
    }

    pub fn with(url: &str, settings: SourceSettings, capture: CaptureMethod, tables: &[&str]) -> Self {
        let mut source = REGISTRY.open_source(&parse_url(url), settings).unwrap();
        let names: Vec<_> = tables.iter().map(|table| TableName::new("dbo", *table)).collect();
        let tables = source.connection().describe_tables(&names).unwrap().into_iter().flatten();
        let feeds = tables
            .map(|table| CapturedTable {
                columns: table.columns.clone(),
                table,
                key: vec![0],
                capture,
                source_group: Default::default(),
            })
            .collect();
        Self { source, feeds, position: None, times: Vec::new() }
    }

    pub fn start_capture(mut self) -> Self {
        self.source.require_capture_admin().unwrap().set_up_capture(&self.feeds).unwrap();
        self.position = self
            .position
            .or_else(|| Some(self.source.require_change_log().unwrap().get_start_position(&self.feeds).unwrap()));
        self
    }

    pub fn cdc(database: &Database, tables: &[&str]) -> Self {
        Self::new(&database.url, "shop", CaptureMethod::Cdc, tables).start_capture()
    }

    /// The same package after a change to its tables.
    pub fn restart_with_tables(self, database: &Database, tables: &[&str]) -> Self {
        Self { position: self.position, ..Self::new(&database.url, "shop", CaptureMethod::Cdc, tables) }
    }

    pub fn try_read(&mut self) -> Result<Vec<String>> {
        let (end, mut log) = (
            self.source.require_change_log().unwrap().get_end_position(&self.feeds, true)?,
            RecordingSink { feeds: &self.feeds, ..RecordingSink::default() },
        );
        let reached = self.source.require_change_log().unwrap().read_changes(
            &self.feeds,
            self.position.as_ref().unwrap(),
            &end.position,
            &mut log,
        )?;
        self.source.require_change_log().unwrap().acknowledge_position(&reached)?;
        (self.position, self.times) = (Some(reached), log.times);
        Ok(log.transactions.iter().map(|changes| changes.join(", ")).collect())
    }

    pub fn read(&mut self) -> Vec<String> {
        self.try_read().unwrap()
    }

    /// The cause of the gap that a read must meet.
    pub fn expect_gap(&mut self) -> String {
        let error = self.try_read().unwrap_err();
        assert_eq!(error.kind, ErrorKind::Gap, "{error}");
        error.cause
    }
}

pub const TWO_TABLES: &str =
    "CREATE TABLE a (id int PRIMARY KEY, v varchar(20)); CREATE TABLE b (id int PRIMARY KEY, v varchar(20))";

pub fn create_fake_database_with(options: Options, sql: &str) -> Database {
    let database = Database::new_fake(options);
    database.execute(sql);
    database
}

fn build_numbers_query(count: usize) -> String {
    let digits = "(VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9))";
    format!(
        "(SELECT a.n + 10 * b.n + 100 * c.n + 1000 * d.n AS n FROM {digits} a (n), {digits} b (n), {digits} c (n), {digits} d (n)) x
         WHERE n < {count}"
    )
}

#[test]
fn tables_are_merged_in_commit_order() {
    let database = Database::new();
    database.execute(TWO_TABLES);
    let mut reader = Reader::cdc(&database, &["a", "b"]);
    database.execute(
        "INSERT b VALUES (1, 'x');
         BEGIN TRAN; INSERT a VALUES (1, 'p'); UPDATE a SET v = 'q'; UPDATE a SET v = 'r'; DELETE b; COMMIT;
         BEGIN TRAN; DELETE a; ROLLBACK; INSERT b VALUES (2, NULL)",
    );
    let expected = ["insert b 1|x", "insert a 1|p, update a 1|q, update a 1|r, delete b 1", "insert b 2|NULL"];
    assert_eq!(reader.read(), expected);
    assert_eq!(reader.read(), [""; 0]);
}

#[test]
fn pages_and_transactions_larger_than_a_page_lose_nothing() {
    let database = Database::new();
    database.execute(TWO_TABLES);
    let mut reader = Reader::cdc(&database, &["a", "b"]);
    database.execute(&format!("INSERT a SELECT n, 'x' FROM {}", build_numbers_query(1500)));
    for round in 0..9 {
        database.execute(&format!(
            "UPDATE a SET v = '{round}' WHERE id < 170; INSERT b SELECT {round} * 300 + n, 'y' FROM {}",
            build_numbers_query(300)
        ));
    }
    let sizes: Vec<_> = reader.read().iter().map(|changes| changes.split(", ").count()).collect();
    assert_eq!(sizes, [vec![1500], [170, 300].repeat(9)].concat());
}

#[test]
fn round_trips_do_not_grow_with_idle_tables() {
    let trips = |count: usize| {
        let names: Vec<_> = (0..count).map(|index| format!("t{index}")).collect();
        let sql: String = names.iter().map(|name| format!("CREATE TABLE {name} (id int PRIMARY KEY);")).collect();
        let database = create_fake_database_with(Options::default(), &sql);
        let mut reader = Reader::cdc(&database, &names.iter().map(String::as_str).collect::<Vec<_>>());
        database.execute("INSERT t0 VALUES (1)");
        database.fake_server().take_requests();
        assert_eq!(reader.read(), ["insert t0 1"]);
        database.fake_server().take_requests().iter().filter(|sql| !sql.contains("dm_cdc_log_scan_sessions")).count()
    };
    assert_eq!(trips(1), trips(12));
}

#[test]
fn shifted_keys_end_right_with_and_without_the_command_id() {
    let mut random = fastrand::Rng::with_seed(3);
    for (command_id, defer_all_updates) in [(true, false), (false, false), (false, true)] {
        let database =
            create_fake_database_with(Options { command_id, defer_all_updates, ..Options::default() }, TWO_TABLES);
        let (mut reader, mut model) = (Reader::cdc(&database, &["a"]), BTreeMap::new());
        for _ in 0..15 {
            let statements = (0..random.usize(1..5)).map(|_| {
                let (id, v) = (random.i32(0..6), random.u8(0..2));
                match random.u8(0..6) {
                    0 | 1 => format!("IF NOT EXISTS (SELECT 1 FROM a WHERE id = {id}) INSERT a VALUES ({id}, '{v}')"),
                    2 => format!("UPDATE a SET id = id + 1 WHERE id >= {id}"),
                    3 => format!("UPDATE a SET id = 5 - id, v = '{v}'"),
                    4 => format!("UPDATE a SET v = '{v}' WHERE id <= {id}"),
                    _ => format!("DELETE a WHERE id = {id}"),
                }
            });
            let sql = format!("BEGIN TRAN; {}; COMMIT", statements.collect::<Vec<_>>().join("; "));
            database.execute(&sql);
            for change in reader.read().iter().flat_map(|changes| changes.split(", ")) {
                let row = change.rsplit(' ').next().unwrap();
                let id: i32 = row.split('|').next().unwrap().parse().unwrap();
                if change.starts_with("delete") {
                    model.remove(&id)
                } else {
                    model.insert(id, row.to_owned())
                };
            }
            assert_eq!(
                model.values().cloned().collect::<Vec<_>>(),
                database.query_rows("SELECT * FROM a ORDER BY id"),
                "{sql}"
            );
        }
    }
}

#[test]
fn large_and_computed_columns_never_arrive_as_a_false_null() {
    let padding: String = (0..8).map(|index| format!("p{index} bit, ")).collect();
    let database = create_fake_database_with(
        Options { blank_unchanged_lobs: true, ..Options::default() },
        &format!(
            "CREATE TABLE t (id int PRIMARY KEY, qty int, {padding} note nvarchar(max), total AS qty * 2, size AS LEN(note) + qty)"
        ),
    );
    let mut reader = Reader::cdc(&database, &["t"]);
    reader.feeds[0].columns.drain(2..10);
    database.execute("INSERT t (id, qty, note) VALUES (1, 1, N'abc'); UPDATE t SET qty = 2");
    assert_eq!(reader.read(), ["insert t 1|1|abc|2|4", "update t 1|2|?|4|5"]);
    database.execute("UPDATE t SET note = NULL; DELETE t");
    assert_eq!(reader.read(), ["update t 1|2|NULL|4|NULL", "delete t 1"]);
}

#[test]
fn a_key_that_is_not_unique_in_the_source_or_changes_only_its_spelling_is_followed() {
    let database = Database::new();
    database.execute("CREATE TABLE n (code int NOT NULL, v int); CREATE TABLE s (code varchar(9) NOT NULL, v int)");
    let mut reader = Reader::cdc(&database, &["n", "s"]);
    database
        .execute("INSERT n VALUES (1, 1); INSERT s VALUES ('a', 1); UPDATE n SET code = 2; UPDATE s SET code = 'A '");
    assert_eq!(reader.read()[2..], ["move n 1 2|1", "move s a A |1"]);
}

#[test]
fn a_second_instance_takes_over_where_it_starts() {
    let database = Database::new();
    database.execute(TWO_TABLES);
    let mut reader = Reader::cdc(&database, &["a"]);
    for (column, expected) in
        [("c", ["insert a 1|x|NULL", "update a 1|y|7"]), ("d", ["insert a 1|x|NULL|NULL", "update a 1|y|NULL|7"])]
    {
        database.execute("DELETE a");
        reader.read();
        database.execute(&format!("ALTER TABLE a ADD {column} int"));
        database.execute(&format!("INSERT a (id, v, {column}) VALUES (1, 'x', 7)"));
        reader = reader.restart_with_tables(&database, &["a"]);
        assert!(matches!(
            reader.source.require_change_log().unwrap().inspect_capture(&reader.feeds).unwrap()[..],
            [CaptureStatus::Outdated(_)]
        ));
        reader = reader.start_capture();
        database.execute("UPDATE a SET v = 'y'");
        assert_eq!(reader.read(), expected);
        assert_eq!(database.query_rows("SELECT COUNT(*) FROM cdc.change_tables"), ["2"]);
    }
}

#[test]
fn cleanup_before_or_during_a_read_is_a_gap() {
    for when in [None, Some(When::before("_CT%WHERE")), Some(When::before("_CT%WHERE").skip(2))] {
        let database = create_fake_database_with(Options::default(), TWO_TABLES);
        let mut reader = Reader::cdc(&database, &["a", "b"]);
        database.execute(&format!("INSERT a SELECT n, 'x' FROM {}", build_numbers_query(1200)));
        database.fake_server().shift_clock(SignedDuration::from_secs(2));
        database.execute("INSERT b VALUES (1, 'y')");
        database.fake_server().capture(&database.name).unwrap();
        let name = database.name.clone();
        match when {
            Some(when) => database.fake_server().inject(when, Fault::run(move |server| server.purge(&name).unwrap())),
            None => database.fake_server().purge(&name).unwrap(),
        }
        assert!(reader.expect_gap().contains("dbo.a: the warehouse is at 0x"));
        assert_eq!(database.fake_server().clear_faults(), 0);
    }
}

#[test]
fn a_restore_is_a_gap_even_once_the_log_has_passed_the_position() {
    for capture in [CaptureMethod::Cdc, CaptureMethod::Tracking] {
        let database = create_fake_database_with(Options::default(), TWO_TABLES);
        let mut reader = Reader::new(&database.url, "shop", capture, &["a"]).start_capture();
        let backup = database.fake_server().back_up(&database.name).unwrap();
        database.execute("INSERT a VALUES (1, 'lost')");
        reader.read();
        database.fake_server().restore(&backup).unwrap();
        database.execute("INSERT a VALUES (2, 'x'); INSERT a VALUES (3, 'x'); INSERT a VALUES (4, 'x')");
        assert!(reader.expect_gap().contains("restored"));
    }
}

#[test]
fn a_switched_partition_is_a_gap() {
    let database = create_fake_database_with(Options::default(), TWO_TABLES);
    let mut reader = Reader::cdc(&database, &["a"]);
    database.execute("INSERT a VALUES (1, 'x'); ALTER TABLE a SWITCH TO b");
    assert!(reader.expect_gap().contains("dbo.a: a partition was switched"));
}

#[test]
fn a_run_waits_for_a_slow_job_and_names_a_stopped_one() {
    let database = create_fake_database_with(Options::default(), TWO_TABLES);
    let (mut reader, fake) = (Reader::cdc(&database, &["a"]), database.fake_server());
    fake.set_next_lsn(&database.name, 0x99_0000_0001_FFFF).unwrap();
    fake.delay_capture(&database.name, std::time::Duration::from_millis(400)).unwrap();
    database.execute("INSERT a VALUES (1, 'x')");
    assert_eq!(reader.read(), ["insert a 1|x"]);

    fake.stop_capture(&database.name).unwrap();
    database.execute("INSERT a VALUES (2, 'x')");
    fake.shift_clock(SignedDuration::from_mins(6));
    let health = reader
        .source
        .require_change_log()
        .unwrap()
        .check_health(&reader.feeds, reader.position.as_ref().unwrap())
        .unwrap();
    assert!(health.stopped.is_some() && health.capture_lag_seconds.unwrap() >= 360.0, "{health:?}");
    let error = reader.try_read().unwrap_err().to_string();
    assert!(error.contains("the capture job is not running") && error.contains("sp_cdc_start_job"), "{error}");
    fake.start_capture(&database.name).unwrap();
    assert_eq!(reader.read(), ["insert a 2|x"]);
}

#[test]
fn commit_times_are_utc_across_a_change_of_the_clocks() {
    let database = create_fake_database_with(Options::default(), TWO_TABLES);
    database.fake_server().set_utc_offset(180);
    let (mut reader, before) = (Reader::cdc(&database, &["a"]), DateTimeValue::now());
    database.execute("INSERT a VALUES (1, 'x')");
    database.fake_server().set_utc_offset(120);
    database.execute("INSERT a VALUES (2, 'x')");
    assert_eq!(reader.read().len(), 2);
    assert!(reader.times.iter().all(|time| time.seconds_since(before).abs() < 60.0), "{:?}", reader.times);
}

#[test]
fn another_tools_position_is_taken_over_with_read_rights_only() {
    let database = create_fake_database_with(Options::default(), TWO_TABLES);
    database.execute("EXEC sys.sp_cdc_enable_db; EXEC sys.sp_cdc_enable_table 'dbo', 'a', @role_name = NULL; INSERT a VALUES (1, 'x')");
    database.fake_server().capture(&database.name).unwrap();
    let done = database.query_rows("SELECT sys.fn_cdc_get_max_lsn()").remove(0);
    database.execute("INSERT a VALUES (2, 'y')");

    let url =
        database.create_login_without(&[("sysadmin", ""), ("db_owner", ""), ("CREATE TABLE", ""), ("UPDATE", "")]);
    let mut reader = Reader::new(&url, "shop", CaptureMethod::Cdc, &["a"]).start_capture();
    for wrong in ["0x01", "0xFF000000000000000000", "42"] {
        assert_eq!(
            reader.source.require_change_log().unwrap().parse_position(&reader.feeds, wrong).unwrap_err().kind,
            ErrorKind::Setup
        );
    }
    reader.position = Some(reader.source.require_change_log().unwrap().parse_position(&reader.feeds, &done).unwrap());
    assert_eq!(reader.read(), ["insert a 2|y"]);
}

#[test]
fn change_tracking_sends_each_changed_row_as_it_is_now() {
    let database = Database::new();
    database.execute(&format!("{TWO_TABLES}; INSERT a VALUES (1, 'x'); INSERT b VALUES (1, 'x')"));
    let mut reader = Reader::new(&database.url, "shop", CaptureMethod::Tracking, &["a", "b"]).start_capture();
    database.execute("UPDATE a SET v = 'y'; UPDATE a SET v = 'z'; DELETE b");
    assert_eq!(reader.read(), ["update a 1|z, delete b 1"]);
    database.execute("INSERT b VALUES (2, 'x')");
    assert_eq!((reader.read(), reader.read()), (vec!["insert b 2|x".to_owned()], vec![]));
}

#[test]
fn change_tracking_that_expires_even_in_mid_read_is_a_gap() {
    let database = create_fake_database_with(Options { edition: Edition::Express, ..Options::default() }, TWO_TABLES);
    let mut reader = Reader::new(&database.url, "shop", CaptureMethod::Tracking, &["a"]).start_capture();
    database.execute("INSERT a VALUES (1, 'x')");
    let name = database.name.clone();
    database
        .fake_server()
        .inject(When::before("BEGIN TRANSACTION"), Fault::run(move |server| server.expire_tracking(&name).unwrap()));
    assert!(reader.expect_gap().contains("dbo.a: the warehouse is at version"));
}

#[test]
fn horizons_stay_behind_open_transactions() {
    let database = create_fake_database_with(Options::default(), "CREATE TABLE t (id int PRIMARY KEY, v rowversion)");
    let mut reader = Reader::new(&database.url, "shop", CaptureMethod::Cdc, &["t"]);
    let late = database.fake_server().hold_rowversion(&database.name).unwrap();
    database.execute("INSERT t (id) VALUES (2)");
    let Some(CursorWatermark::Cell(horizon, _)) =
        reader.source.get_cursor_watermark(&reader.feeds[0].columns[1]).unwrap()
    else {
        panic!()
    };
    late.commit("INSERT t (id) VALUES (1)").unwrap();
    assert_eq!(database.query_rows("SELECT v FROM t WHERE id = 1"), [format!("0x{}", hex::encode_upper(horizon))]);

    database.fake_server().set_utc_offset(180);
    database.execute("BEGIN TRAN; INSERT t (id) VALUES (3)");
    database.fake_server().shift_clock(SignedDuration::from_mins(10));
    let Some(CursorWatermark::Time(horizon)) =
        reader.source.get_cursor_watermark(&Column::new("at", Type::Timestamp(3))).unwrap()
    else {
        panic!()
    };
    assert!((0.0..60.0).contains(&DateTimeValue::now().seconds_since(horizon)), "{horizon}");
}

#[test]
fn chunks_are_even_and_cover_every_row_once() {
    const ROW_COUNT: usize = 1000;
    let database = Database::new_fake(Options::default());
    let tables = [
        ("skewed", "id bigint PRIMARY KEY", "n * n * n - 5000"),
        (
            "guid",
            "id uniqueidentifier PRIMARY KEY",
            "CAST(HASHBYTES('MD5', CAST(n AS varchar(9))) AS uniqueidentifier)",
        ),
        ("named", "id varchar(9) PRIMARY KEY", "CONCAT(CASE n % 2 WHEN 0 THEN 'é''' ELSE 'É''' END, n)"),
        ("tenants", "tenant int, id int, PRIMARY KEY (tenant, id)", "n / 900, n % 900"),
        ("heap", "id int PRIMARY KEY NONCLUSTERED", "n"),
        ("nullable", "id int PRIMARY KEY NONCLUSTERED, day int", "n, NULLIF(n / 10, 50)"),
    ];
    for (name, columns, values) in tables {
        let numbers = build_numbers_query(ROW_COUNT);
        database.execute(&format!(
            "CREATE TABLE {name} ({columns}); INSERT {name} SELECT {values} FROM {numbers} ORDER BY n"
        ));
    }
    database.execute("CREATE CLUSTERED INDEX by_day ON nullable (day)");
    let mut reader = Reader::new(&database.url, "shop", CaptureMethod::Tracking, &tables.map(|(name, ..)| name));
    for captured_table in &reader.feeds {
        let table = Table { estimated_rows: 1_000_000, ..captured_table.table.clone() };
        let chunks = reader.source.split_table(&table, &[]).unwrap();
        let count_rows = |chunk| database.query_rows(&format!("SELECT COUNT(*) FROM {chunk}"))[0].parse().unwrap();
        let row_counts: Vec<usize> = chunks.iter().map(count_rows).collect();
        assert_eq!(row_counts.iter().sum::<usize>(), ROW_COUNT, "{chunks:?}");
        // The sample has only 20 rows.
        assert!(row_counts.iter().all(|count| *count < ROW_COUNT / 2), "{row_counts:?} {chunks:?}");
    }
    // A stale estimate leaves too few rows in the sample.
    database.execute("DELETE heap WHERE id > 20");
    let table = Table { estimated_rows: 1_000_000, ..reader.feeds[4].table.clone() };
    assert_eq!(reader.source.split_table(&table, &[]).unwrap().len(), 4);
}

#[test]
fn a_heap_without_an_index_is_split_by_its_most_selective_column() {
    let database = Database::new_fake(Options::default());
    database.execute(&format!(
        "CREATE TABLE t (tenant int NOT NULL, note varchar(max), amount int);
         INSERT t SELECT 1, 'a', NULLIF(n, 7) FROM {} ORDER BY n",
        build_numbers_query(1000)
    ));
    let mut reader = Reader::new(&database.url, "shop", CaptureMethod::Cdc, &["t"]);
    let table = Table { estimated_rows: 500_000_000, ..reader.feeds[0].table.clone() };
    let chunks = reader.source.split_table(&table, &[]).unwrap();
    let count_rows = |chunk| database.query_rows(&format!("SELECT COUNT(*) FROM {chunk}"))[0].parse().unwrap();
    let row_counts: Vec<usize> = chunks.iter().map(count_rows).collect();
    // Sixteen ranges, and the rows with NULL.
    assert_eq!((row_counts.len(), row_counts.iter().sum()), (17, 1000), "{chunks:?}");
    assert!(row_counts.iter().all(|count| *count < 250), "{row_counts:?}");
}
