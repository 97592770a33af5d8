//! First loads of tables with lookups and joins, which are built in ranges and published by a rename.

use fake_sqlserver::{Fault, When};

use crate::database::Database;
use crate::database::DatabaseKind::{ClickHouse, Postgres, SqlServer, Sqlite};
use crate::fixture::{TestFixture, build_inserts};

/// The smallest memory budget, with which a range has 256 rows.
const SETTINGS: &str = "memory = '64KiB'\n";
const DIMENSION: &str = "[[table]]\nsource = 'shops'\nkind = 'dimension'\nsurrogate_key = 'shop_sk'\nhistory = true\n";
const FACT: &str = "[[table]]\nsource = 'sales'\ncolumns = { run_id = true }\n\
    lookup.shop_sk = { dimension = 'shops', on = ['shop_id'], at = 'sold_at' }\n";
const JOINED_FACT: &str = "[[table]]\nsource = 'sales'\ntarget = 'joined'\nwhere = 't.amount > 0'\n\
    join.s = { source = 'shops', on = ['shop_id'] }\n\
    select = { till = 't.till', id = 't.id', city = 's.city', share = '1000 / t.amount' }\n\
    lookup.shop_sk = { dimension = 'shops', on = ['shop_id'], current = true }\n";

/// Shop 2 is unknown, and each seventh sale is dated in the future.
fn create_tables(fixture: &TestFixture, tables: &[&str]) {
    fixture.source.execute(
        "CREATE TABLE shops (id int PRIMARY KEY, city varchar(9)); INSERT INTO shops VALUES (0, 'oslo'), (1, 'bern');
         CREATE TABLE sales (till varchar(9) NOT NULL, id int NOT NULL, shop_id int, sold_at {time}, amount int,
                             PRIMARY KEY (till, id))",
    );
    fixture.source.execute(&build_inserts("sales", 0..700, |id| {
        let till = ["a'", "b"][usize::from(id >= 600)];
        let year = if id % 7 == 0 { 2099 } else { 2020 };
        format!("'{}', {id}, {}, '{year}-06-01 10:00:00', {}", till.replace('\'', "''"), id % 3, id % 10)
    }));
    write_package(fixture, tables);
}

fn write_package(fixture: &TestFixture, tables: &[&str]) {
    fixture.write_package(&format!("{SETTINGS}{}", tables.concat()));
    fixture.edit_package("[source]\n", "[source]\ntimezone = 'Europe/Oslo'\n");
}

/// Each sale is there once, and has the city that its shop has at `sold_at`. Shop 1 has moved from bern to `city`.
#[track_caller]
fn assert_sales_match(fixture: &TestFixture, city: &str) {
    let expected = fixture.source.query_rows(&format!(
        "SELECT id, amount, CASE shop_id WHEN 0 THEN 'oslo' WHEN 1 THEN CASE WHEN id % 7 = 0 THEN '{city}' ELSE 'bern' END END
         FROM sales ORDER BY id"
    ));
    let loaded = "SELECT f.id, f.amount, d.city FROM sales AS f JOIN shops AS d ON d.shop_sk = f.shop_sk ORDER BY f.id";
    assert_eq!(fixture.warehouse.query_rows(loaded), expected);
    assert_eq!(fixture.warehouse.query_value("SELECT COUNT(*) FROM nightload_chunks"), "0");
}

fn lookups_and_joins_are_built_in_ranges(fixture: TestFixture) {
    create_tables(&fixture, &[DIMENSION, FACT, JOINED_FACT]);
    let output = fixture.run_command("run --json").expect_exit(0, &["sales in 5 steps", "joined in 5 steps"]);
    assert_eq!(
        crate::fixture::format_row_counts(&output.parse_json()),
        ["shops 2 0 0", "sales 700 0 0", "joined 630 0 0"]
    );
    fixture.source.execute("UPDATE shops SET city = 'rome' WHERE id = 1");
    fixture.run_load();
    assert_sales_match(&fixture, "rome");
    let expected = "SELECT t.id, s.city, s.city FROM sales AS t LEFT JOIN shops AS s ON s.id = t.shop_id
                    WHERE t.amount > 0 ORDER BY t.id";
    let loaded = "SELECT f.id, f.city, d.city FROM joined AS f JOIN shops AS d ON d.shop_sk = f.shop_sk ORDER BY f.id";
    assert_eq!(fixture.warehouse.query_rows(loaded), fixture.source.query_rows(expected));
}

/// A sale can lack either shop or both, or refer to none. One range has no such sale.
fn a_row_that_lacks_several_members_is_inserted_once(fixture: TestFixture) {
    let fact = "[[table]]\nsource = 'sales'\nlookup.shop_sk = { dimension = 'shops', on = ['shop_id'], current = true }\n\
        lookup.other_sk = { dimension = 'shops', on = ['amount'], current = true }\n";
    create_tables(&fixture, &[DIMENSION, fact]);
    fixture.source.execute(
        "UPDATE sales SET amount = NULL WHERE id % 11 = 0; UPDATE sales SET shop_id = NULL WHERE id % 13 = 0;
         UPDATE sales SET shop_id = 0, amount = 1 WHERE id BETWEEN 200 AND 500",
    );
    assert_eq!(fixture.run_load(), ["shops 2 0 0", "sales 700 0 0"]);
    let loaded = "SELECT f.id, a.id, b.id FROM sales AS f LEFT JOIN shops AS a ON a.shop_sk = f.shop_sk
                  LEFT JOIN shops AS b ON b.shop_sk = f.other_sk ORDER BY f.id";
    let expected = fixture.source.query_rows("SELECT id, shop_id, amount FROM sales ORDER BY id");
    assert_eq!(fixture.warehouse.query_rows(loaded), expected);
    assert_eq!(fixture.warehouse.query_value("SELECT COUNT(*) FROM shops"), "10");
}

each_warehouse!(a_row_that_lacks_several_members_is_inserted_once);

#[test]
fn ranges_are_built_in_sqlite() {
    lookups_and_joins_are_built_in_ranges(TestFixture::new(Sqlite, Sqlite));
}

#[test]
fn ranges_are_built_in_postgres() {
    lookups_and_joins_are_built_in_ranges(TestFixture::new(Sqlite, Postgres));
}

#[test]
fn ranges_are_built_in_sqlserver() {
    lookups_and_joins_are_built_in_ranges(TestFixture::new(Sqlite, SqlServer));
}

#[test]
#[ignore = "slow"]
fn ranges_are_built_in_clickhouse() {
    lookups_and_joins_are_built_in_ranges(TestFixture::new(Postgres, ClickHouse));
}

const LAST_RANGE_STEP: u32 = 2;
const INDEX_STEP: u32 = 4;

/// Has one step of the next build fail as on a full disk.
fn fail_step(fixture: &TestFixture, step_number: u32) {
    fixture.warehouse.execute(&format!(
        "CREATE FUNCTION fail_range() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE disk_full; END$$;
         CREATE TRIGGER fail_range BEFORE UPDATE ON nightload_chunks FOR EACH ROW
         WHEN (NEW.done = 1 AND NEW.chunk = {step_number}) EXECUTE FUNCTION fail_range()",
    ));
    fixture.expect_exit("run", 1, &["free disk space"]);
    fixture.warehouse.execute("DROP FUNCTION fail_range CASCADE");
    assert!(!fixture.warehouse.has_table("sales"));
}

#[test]
fn a_fact_that_is_added_later_is_built_against_current_dimensions_and_resumed() {
    let fixture = TestFixture::postgres();
    create_tables(&fixture, &[DIMENSION]);
    fixture.run_load();
    fixture.source.execute("UPDATE shops SET city = 'rome' WHERE id = 1");
    write_package(&fixture, &[DIMENSION, FACT]);
    fail_step(&fixture, LAST_RANGE_STEP);
    assert_eq!(fixture.warehouse.query_rows("SELECT city FROM shops WHERE id = 1 ORDER BY city"), ["bern", "rome"]);

    fixture.source.execute(
        "UPDATE shops SET city = 'riga' WHERE id = 1; UPDATE sales SET amount = 77 WHERE id IN (1, 699);
         DELETE FROM sales WHERE id IN (2, 698)",
    );
    fixture.expect_exit("run", 0, &["going on with the build of public.sales: 3 steps are left"]);
    assert_sales_match(&fixture, "riga");
    assert_eq!(fixture.warehouse.query_rows("SELECT tablename FROM pg_tables WHERE tablename ~ '_work_'"), [""; 0]);
    fixture.assert_verified();
}

#[test]
fn inferred_members_of_an_unpublished_fact_have_their_own_batch_id() {
    let fixture = TestFixture::new(Sqlite, Postgres);
    let dimension = format!("{DIMENSION}columns = {{ batch_id = true }}\n");
    create_tables(&fixture, &[&dimension]);
    fixture.run_load();
    write_package(&fixture, &[&dimension, FACT]);
    fail_step(&fixture, INDEX_STEP);
    let member_batch_id = fixture.warehouse.query_value("SELECT batch_id FROM shops WHERE id = 2");

    fixture.source.execute("INSERT INTO shops VALUES (3, 'riga')");
    write_package(&fixture, &[&dimension]);
    fixture.run_load();
    let later_rows = format!("SELECT id FROM shops WHERE batch_id > {member_batch_id}");
    assert_eq!(fixture.warehouse.query_rows(&later_rows), ["3"]);
}

#[test]
fn a_build_starts_over_if_its_rows_have_moved_or_its_definition_has_changed() {
    for edits_package in [false, true] {
        let fixture = TestFixture::new(Sqlite, Postgres);
        create_tables(&fixture, &[DIMENSION]);
        fixture.run_load();
        write_package(&fixture, &[DIMENSION, FACT]);
        fail_step(&fixture, LAST_RANGE_STEP);
        if edits_package {
            fixture.edit_package("run_id = true", "changed_at = true");
        } else {
            let tables = fixture.warehouse.query_rows("SELECT tablename FROM pg_tables WHERE tablename ~ '_work_'");
            fixture.warehouse.execute(&format!("VACUUM FULL {}", tables.join(", ")));
        }
        let output = fixture.run_command("run").expect_exit(0, &["sales in 5 steps"]);
        assert!(!output.stderr.contains("going on with the build"), "{}", output.stderr);
        assert_sales_match(&fixture, "bern");
    }
}

#[test]
fn a_bad_row_that_is_corrected_in_the_source_is_not_kept_by_the_build() {
    let fixture = TestFixture::new(Sqlite, Postgres);
    create_tables(&fixture, &[DIMENSION, FACT, &JOINED_FACT.replace("t.amount > 0", "t.amount > 0 OR t.id = 690")]);
    fixture.expect_exit("run", 2, &["id=690", "`share`"]);
    // The first attempt has inferred shop 2, which nothing refers to any more.
    fixture.source.execute("UPDATE sales SET amount = 5 WHERE id = 690; DELETE FROM sales WHERE shop_id = 2");
    assert_eq!(fixture.run_load(), ["shops 2 0 0", "sales 467 0 0", "joined 421 0 0"]);
    assert_eq!(fixture.warehouse.query_rows("SELECT id FROM shops ORDER BY id"), ["0", "1"]);
    assert_sales_match(&fixture, "bern");
}

#[test]
fn a_reference_that_overflows_the_dimension_key_matches_nothing_until_the_key_is_widened() {
    let fixture = TestFixture::postgres();
    create_tables(&fixture, &[DIMENSION, FACT]);
    fixture.source.execute("ALTER TABLE sales ALTER shop_id TYPE bigint; UPDATE sales SET shop_id = 5e9 WHERE id = 2");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT id FROM sales WHERE shop_sk IS NULL"), ["2"]);
    fixture.edit_package("history = true\n", "history = true\ntypes = { id = 'bigint' }\n");
    fixture.run_load();
    assert_sales_match(&fixture, "bern");
}

#[test]
fn each_range_of_lines_finds_its_headers() {
    for key in ["n - 100", "(n + 2) * 7 % 307"] {
        let fixture = TestFixture::postgres();
        fixture.source.execute(&format!(
            "CREATE TABLE orders (id bigint PRIMARY KEY, total int);
             CREATE TABLE lines (order_id bigint, line int, PRIMARY KEY (order_id, line));
             INSERT INTO orders SELECT {key}, n FROM generate_series(1, 300) n;
             INSERT INTO lines SELECT {key}, line FROM generate_series(-1, 302) n, generate_series(1, 3) line"
        ));
        let table =
            "[[table]]\nsource = 'lines'\njoin.o = { source = 'orders', on = 'order_id' }\nadd = { total = 'o.total' }";
        write_package(&fixture, &[table]);
        fixture.expect_exit("run", 0, &["lines in 5 steps"]);
        let expected = "SELECT order_id, line, total FROM lines LEFT JOIN orders ON id = order_id ORDER BY 1, 2";
        let loaded = fixture.warehouse.query_rows("SELECT order_id, line, total FROM lines ORDER BY 1, 2");
        assert_eq!(loaded, fixture.source.query_rows(expected));
    }
}

#[test]
fn a_full_log_in_sqlserver_costs_one_range_and_publishing_writes_no_fact() {
    let database = test_support::sqlserver::Database::new_fake(fake_sqlserver::Options::default());
    let warehouse = Database::from_sqlserver(database);
    let fixture = TestFixture::from_databases(Database::new(Sqlite).into(), warehouse);
    let database = fixture.warehouse.as_sqlserver();
    let server = database.fake_server();
    create_tables(&fixture, &[DIMENSION, FACT]);
    server.inject(
        When::after("sp_executesql%INSERT INTO%TABLOCK").skip(2).always(),
        Fault::error(9002, "The log is full."),
    );
    fixture.expect_exit("run", 1, &["make room"]);
    assert!(!fixture.warehouse.has_table("shops") && !fixture.warehouse.has_table("sales"));

    server.clear_faults();
    server.take_requests();
    fixture.source.execute("UPDATE shops SET city = 'rome' WHERE id = 1");
    let output = fixture.run_command("run").expect_exit(0, &["going on with the build of dbo.sales"]);
    assert!(!output.stderr.contains("copying"), "{}", output.stderr);
    let requests = server.take_requests();
    let count_requests = |text: &str| requests.iter().filter(|sql| sql.contains(text)).count();
    let is_range_fill = |sql: &&String| sql.contains("WITH (TABLOCK) ([till]") && !sql.contains("_work_orphans_");
    assert!((1..3).contains(&requests.iter().filter(is_range_fill).count()));
    assert_eq!(count_requests("INSERT INTO [dbo].[sales]"), 0);
    assert_sales_match(&fixture, "rome");
}

#[test]
fn tables_of_several_chunks_are_indexed_once_and_have_statistics() {
    let fixture = TestFixture::postgres();
    for table in ["first", "second"] {
        // One row fills a page, so the table has two chunks.
        fixture.source.execute(&format!(
            "CREATE TABLE {table} (id int PRIMARY KEY, note text) WITH (fillfactor = 10);
             INSERT INTO {table} SELECT n, lpad('', 500, md5(n::text)) FROM generate_series(1, 4200) n"
        ));
    }
    fixture.write_copy_package(&["first", "second"]);
    assert_eq!(fixture.run_load(), ["first 4200 0 0", "second 4200 0 0"]);
    let catalog = "SELECT relname, (SELECT count(*) FROM pg_index WHERE indrelid = c.oid AND indisprimary),
                          (SELECT count(*) FROM pg_stats WHERE tablename = relname), reltuples
                   FROM pg_class c WHERE relname IN ('first', 'second') ORDER BY 1";
    assert_eq!(fixture.warehouse.query_rows(catalog), ["first|1|2|4200", "second|1|2|4200"]);
}

#[test]
fn the_index_of_a_driving_replica_is_built_beside_its_reader_and_again_after_a_crash() {
    let fixture = TestFixture::postgres();
    create_tables(&fixture, &[DIMENSION]);
    fixture.run_load();
    fixture.source.execute(
        "CREATE TABLE notes (id int PRIMARY KEY, note text) WITH (fillfactor = 10);
         INSERT INTO notes SELECT n, lpad('', 500, md5(n::text)) FROM generate_series(1, 4200) n",
    );
    write_package(&fixture, &[DIMENSION, "[[table]]\nsource = 'notes'\ntarget = 'sales'\nwhere = 't.id > 1'\n"]);
    let list_indexes = || fixture.warehouse.query_rows("SELECT indexname FROM pg_indexes WHERE tablename ~ 'mirror'");
    let range_count = 4200_u32.div_ceil(256);
    fail_step(&fixture, range_count);
    let [index] = &list_indexes()[..] else { panic!("{:?}", list_indexes()) };
    fixture.warehouse.execute(&format!("DROP INDEX {index}"));
    fixture.expect_exit("run", 0, &["going on with the build"]);
    assert_eq!(list_indexes().len(), 1);
    fixture.source.execute("UPDATE notes SET note = 'edited' WHERE id = 2; DELETE FROM notes WHERE id = 3");
    assert_eq!(fixture.run_load()[1], "sales 0 1 1");
    fixture.assert_verified();
}
