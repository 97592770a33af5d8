//! Source tables with SQL Server's special features, and the rights that reading them needs.

use fake_sqlserver::{Fault, Options, When};
use nightload_core::model::{CaptureMethod, Severity, SystemVersioning, TableName};
use test_support::sqlserver::Database;

use crate::capture::{Reader, TWO_TABLES, create_fake_database_with};
use crate::fixture::TestFixture;

const TABLE_T: &str = "[[table]]\nsource = 't'\n";
const TEMPORAL_TABLE: &str = "CREATE TABLE t (
    id int PRIMARY KEY, rare int SPARSE NULL,
    valid_from datetime2 GENERATED ALWAYS AS ROW START HIDDEN NOT NULL,
    valid_to datetime2 GENERATED ALWAYS AS ROW END HIDDEN NOT NULL, PERIOD FOR SYSTEM_TIME (valid_from, valid_to)
) WITH (SYSTEM_VERSIONING = ON (HISTORY_TABLE = dbo.t_history))";

fn build_options(major_version: i64) -> Options {
    Options { major_version, ..Options::default() }
}

fn list_blockers(url: &str, capture: CaptureMethod, table: &str) -> String {
    Reader::new(url, "shop", capture, &[table]).list_diagnostics(Severity::Blocker)
}

#[test]
fn a_system_versioned_table_loads_with_its_hidden_and_sparse_columns() {
    let schema = format!("{TEMPORAL_TABLE}; INSERT t (id) VALUES (1), (2); CREATE COLUMNSTORE INDEX c ON t (id)");
    let fixture = TestFixture::new(Database::new_fake(build_options(13)), &schema, TABLE_T);
    fixture.run_load();
    fixture.source.execute("UPDATE t SET rare = 7 WHERE id = 1; INSERT t (id) VALUES (3)");
    assert_eq!(fixture.run_load(), 2);
    let query = "SELECT id, rare, valid_from, valid_to FROM t ORDER BY id";
    assert_eq!(fixture.warehouse.query_rows(query), fixture.source.query_rows(query));
    assert_eq!(fixture.source.query_rows("SELECT * FROM t WHERE id = 1"), ["1|7"]);

    let expected = SystemVersioning {
        history_table: TableName::new("dbo", "t_history"),
        valid_from: "valid_from".to_owned(),
        valid_to: "valid_to".to_owned(),
    };
    let reader = Reader::new(&fixture.source.url, "shop", CaptureMethod::Cdc, &["t"]);
    assert_eq!(reader.feeds[0].table.system_versioning, Some(expected));
    assert!(list_blockers(&fixture.source.url, CaptureMethod::Cdc, "t_history").contains("is the history table"));
}

#[test]
fn tables_that_cannot_be_captured_are_refused_and_the_remedy_works() {
    let column_set =
        "CREATE TABLE t (id int PRIMARY KEY, v int SPARSE NULL, rest xml COLUMN_SET FOR ALL_SPARSE_COLUMNS)";
    let plain = "CREATE TABLE t (id int PRIMARY KEY NONCLUSTERED, v int)";
    for (schema, feature, capture) in [
        (column_set.to_owned(), "the column set `rest`", "tracking"),
        (format!("{plain}; CREATE CLUSTERED COLUMNSTORE INDEX c ON t"), "the columnstore index `c`", "full"),
        (format!("{plain}; CREATE COLUMNSTORE INDEX c ON t (v)"), "the columnstore index `c`", "full"),
        (format!("{plain}; ALTER DATABASE CURRENT SET CONTAINMENT = PARTIAL"), "a contained database", "full"),
    ] {
        let fixture = TestFixture::new(Database::new_fake(Options::default()), &schema, TABLE_T);
        fixture.source.execute("INSERT t (id, v) VALUES (1, 2)");
        let output = fixture.expect_exit("check", 4);
        assert!(output.contains(feature) && output.contains(capture), "{output}");
        assert!(fixture.expect_exit("run", 2).contains(feature));
        fixture.edit_package(TABLE_T, &format!("{TABLE_T}capture = '{capture}'"));
        fixture.run_load();
        assert_eq!(fixture.warehouse.query_rows("SELECT id, v FROM t"), ["1|2"]);
    }
}

#[test]
fn check_executes_the_reads_and_names_the_function_of_a_computed_column() {
    let function = "CREATE FUNCTION dbo.triple (@n int) RETURNS int AS BEGIN RETURN @n * 3 END";
    let database = create_fake_database_with(Options::default(), function);
    database.execute(&format!("{TWO_TABLES}; CREATE TABLE t (id int PRIMARY KEY, code AS dbo.triple(id))"));
    let url = database.create_login_without(&[("EXECUTE", "")]);
    let blockers = list_blockers(&url, CaptureMethod::Cdc, "t");
    assert!(blockers.contains("`code`") && blockers.contains("GRANT EXECUTE ON [dbo].[triple] TO"), "{blockers}");

    let mut reader = Reader::cdc(&database, &["t", "a"]);
    assert_eq!(reader.list_diagnostics(Severity::Warning), "");
    database.execute("INSERT t VALUES (2)");
    assert_eq!(reader.read(), ["insert t 2|6"]);
    let change_table = database.query_rows("SELECT OBJECT_NAME(MAX(object_id)) FROM cdc.change_tables").remove(0);
    let url = database.create_login_without(&[("SELECT", &format!("cdc.{change_table}"))]);
    assert!(list_blockers(&url, CaptureMethod::Cdc, "a").contains("cannot read the changes of dbo.a"));

    let mut reader = Reader::new(&database.url, "tracked", CaptureMethod::Tracking, &["b"]).start_capture();
    let fault = Fault::error(22117, "Change tracking is not supported on a secondary replica.");
    database.fake_server().inject(When::before("CHANGETABLE").always(), fault);
    assert!(reader.list_diagnostics(Severity::Blocker).contains("error 22117"));
}

#[test]
fn the_narrower_grants_of_2022_are_recognized() {
    for major_version in [13, 16] {
        let schema = "CREATE TABLE t (id int PRIMARY KEY, v varchar(9) MASKED WITH (FUNCTION = 'default()'))";
        let database = create_fake_database_with(build_options(major_version), schema);
        Reader::cdc(&database, &["t"]);
        let url = database.create_login_without(&[("UNMASK", &database.name), ("VIEW DATABASE STATE", "")]);
        let diagnostics = Reader::new(&url, "shop", CaptureMethod::Cdc, &["t"]).list_diagnostics(Severity::Warning);
        let found = ["GRANT UNMASK TO", "GRANT VIEW DATABASE STATE"].map(|grant| diagnostics.contains(grant));
        assert_eq!((found, diagnostics.is_empty()), ([major_version == 13; 2], major_version == 16), "{diagnostics}");
        let url = database.create_login_without(&[("UNMASK", "")]);
        assert!(list_blockers(&url, CaptureMethod::Cdc, "t").contains("masked values"));
    }
}

#[test]
fn excluded_columns_stay_out_of_the_change_table_until_they_are_loaded() {
    let schema =
        "CREATE TABLE t (id int PRIMARY KEY, [a,b] int, price int, total AS price * 2, ssn char(3), memo text);
        INSERT t VALUES (1, 1, 10, '123', 'x')";
    let fixture = TestFixture::new(Database::new(), schema, TABLE_T);
    for (command, exit_code) in [("check", 4), ("run", 2), ("setup", 2)] {
        assert!(fixture.expect_exit(command, exit_code).contains("WRITETEXT and UPDATETEXT on `memo`"));
    }
    assert_eq!(fixture.source.query_rows("SELECT name FROM sys.tables WHERE is_tracked_by_cdc = 1"), [""; 0]);
    fixture.edit_package(TABLE_T, &format!("{TABLE_T}exclude = ['ssn', 'price', 'memo']"));
    fixture.run_load();
    assert!(!fixture.run_json("check").to_string().contains("WRITETEXT"));
    let captured = fixture.source.query_rows("SELECT column_name FROM cdc.captured_columns ORDER BY column_ordinal");
    assert_eq!(captured, ["id", "a,b", "price", "total"]);
    fixture.source.execute("UPDATE t SET price = 11");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT total FROM t"), ["22"]);

    fixture.source.execute("INSERT t VALUES (2, 2, 20, '456', 'y')");
    fixture.edit_package("'ssn', ", "");
    fixture.run_load();
    fixture.source.execute("UPDATE t SET ssn = '789' WHERE id = 1");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT id, ssn FROM t ORDER BY id"), ["1|789", "2|456"]);
    assert_eq!(fixture.source.query_rows("SELECT 1 FROM cdc.captured_columns WHERE column_name = 'memo'"), [""; 0]);
}

#[test]
fn a_dropped_column_without_an_id_keeps_its_earlier_changes_apart_from_its_successor() {
    let options = Options { forgets_dropped_column_ids: true, ..Options::default() };
    let database = create_fake_database_with(options, TWO_TABLES);
    let mut reader = Reader::cdc(&database, &["a"]);
    database.execute("INSERT a VALUES (1, 'x'); ALTER TABLE a DROP COLUMN v");
    database.execute("ALTER TABLE a ADD v varchar(20)");
    assert_eq!(reader.read(), ["insert a 1|x"]);
    let mut reader = reader.restart_with_tables(&database, &["a"]).start_capture();
    database.execute("UPDATE a SET v = 'y'");
    assert_eq!(reader.read(), ["update a 1|y"]);
}

#[test]
fn pages_are_bounded_and_complete_if_the_index_lacks_the_command_id() {
    let database = create_fake_database_with(Options { indexes_command_id: false, ..Options::default() }, TWO_TABLES);
    let mut reader = Reader::cdc(&database, &["a"]);
    let values: Vec<_> = (0..400).map(|id| format!("({id}, 'x')")).collect();
    database.execute(&format!(
        "INSERT a VALUES {}; UPDATE a SET id = id + 1; UPDATE a SET v = 'y'; DELETE a",
        values.join(", ")
    ));
    database.fake_server().take_requests();
    let transactions = reader.read();
    let change_counts: Vec<_> = transactions.iter().map(|changes| changes.split(", ").count()).collect();
    assert_eq!(change_counts, [400, 800, 400, 400]);
    assert!(transactions[1].rfind("delete") < transactions[1].find("insert"));
    assert_eq!(database.fake_server().take_requests().iter().filter(|sql| sql.contains("MAX(lsn)")).count(), 2);
}

#[test]
fn a_rebuild_of_a_switchable_table_is_told_from_a_switch_by_its_row_count() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY, v int); CREATE TABLE staged (id int PRIMARY KEY, v int);
        INSERT t VALUES (1, 0), (2, 0); INSERT staged VALUES (9, 0);
        EXEC sys.sp_cdc_enable_db; EXEC sys.sp_cdc_enable_table 'dbo', 't', @role_name = NULL";
    let fixture =
        TestFixture::new(Database::new_fake(Options { partitions: 3, ..Options::default() }), schema, TABLE_T);
    let fake = fixture.source.fake_server();
    fixture.run_load();
    // Only a reconciliation would undo this.
    fixture.warehouse.execute("UPDATE t SET v = -1 WHERE id = 2");
    fixture.source.execute("INSERT t VALUES (3, 0), (4, 0); DELETE t WHERE id = 1; ALTER TABLE t REBUILD");
    assert_eq!(fixture.run_load(), 3);
    assert_eq!(fixture.warehouse.query_rows("SELECT v FROM t WHERE id = 2"), ["-1"]);

    // An insert that the count misses and the log has would explain the row that was switched in.
    fixture.source.execute("ALTER TABLE staged SWITCH TO t");
    let name = fixture.source.name.clone();
    let insert = Fault::run(move |server| server.execute(&name, "INSERT t VALUES (5, 0)").unwrap());
    fake.inject(When::after("SELECT COUNT_BIG(*) AS n FROM dbo.t"), insert);
    fixture.run_load();
    assert_eq!(fake.clear_faults(), 0);
    assert_eq!(fixture.warehouse.query_rows("SELECT id FROM t WHERE id > 3 ORDER BY id"), ["4", "5", "9"]);
}

#[test]
fn status_sets_a_lock_timeout_before_it_reads_a_change_table() {
    let fixture =
        TestFixture::new(Database::new_fake(Options::default()), "CREATE TABLE t (id int PRIMARY KEY)", TABLE_T);
    fixture.run_load();
    fixture.source.fake_server().take_requests();
    fixture.run_json("status");
    let requests = fixture.source.fake_server().take_requests();
    let first_read = requests.iter().position(|sql| sql.contains("cdc.lsn_time_mapping")).unwrap();
    let timeout_count = requests[..first_read].iter().filter(|sql| *sql == "SET LOCK_TIMEOUT 12000").count();
    assert_eq!(timeout_count, 2, "one for the source and one for the warehouse: {requests:?}");
}
