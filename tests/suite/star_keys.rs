//! `add`, `indexes`, `overwrite`, `batch_id`, `calendar` and `history_from`.

use crate::database::{Database, DatabaseKind};
use crate::fixture::{TestFixture, format_row_counts};

each_warehouse!(
    added_and_overwritten_columns_follow_changes_and_edits,
    a_calendar_has_the_day_of_each_fact,
    a_query_looks_up_the_day_of_an_aggregated_time,
    past_versions_are_loaded_from_an_archive_table,
    a_joined_table_has_the_past_of_each_archive,
    inclusive_end_dates_keep_one_day_versions,
);

fn count_indexes(warehouse: &Database, table: &str) -> usize {
    let sql = match warehouse.kind {
        DatabaseKind::Sqlite => format!("SELECT name FROM sqlite_schema WHERE type = 'index' AND tbl_name = '{table}'"),
        DatabaseKind::Postgres => format!("SELECT indexname FROM pg_indexes WHERE tablename = '{table}'"),
        DatabaseKind::SqlServer => {
            format!("SELECT name FROM sys.indexes WHERE object_id = OBJECT_ID('{table}') AND index_id > 0")
        }
        DatabaseKind::Mysql | DatabaseKind::Mariadb => unreachable!("it is no warehouse"),
        DatabaseKind::ClickHouse => format!(
            "SELECT name FROM system.data_skipping_indices WHERE database = currentDatabase() AND name LIKE '{table}%'"
        ),
    };
    warehouse.query_rows(&sql).len()
}

fn added_and_overwritten_columns_follow_changes_and_edits(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE items (id int PRIMARY KEY, name varchar(9), phone varchar(9), qty int);
         INSERT INTO items VALUES (1, 'one', 'a', 10), (2, 'two', 'b', 20), (3, 'three', 'c', 30)",
    );
    fixture.write_package(
        "[[table]]\nsource = 'items'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\noverwrite = ['phone']\n\
         add = { twice = 'qty * 2' }\nindexes = [['name', 'twice'], 'batch_id']\ncolumns.batch_id = true",
    );
    let query_versions = |filter: &str| {
        fixture.warehouse.query_rows(&format!("SELECT id, name, phone, twice FROM items {filter} ORDER BY id, sk"))
    };
    let filter_later_batches =
        || format!("WHERE batch_id > {}", fixture.warehouse.query_value("SELECT MAX(batch_id) FROM items"));
    fixture.run_load();
    let index_count = count_indexes(&fixture.warehouse, "items");

    let since_first_load = filter_later_batches();
    fixture.source.execute("UPDATE items SET qty = 11 WHERE id = 1");
    fixture.source.execute("UPDATE items SET name = 'Two' WHERE id = 2");
    fixture.run_load();
    assert_eq!(query_versions(&since_first_load), ["1|one|a|20", "1|one|a|22", "2|two|b|40", "2|Two|b|40"]);

    let since_second_load = filter_later_batches();
    fixture.source.execute("UPDATE items SET phone = 'x' WHERE id = 1");
    fixture.source.execute("UPDATE items SET phone = 'y', qty = 12 WHERE id = 1");
    fixture.source.execute("UPDATE items SET phone = 'z' WHERE id = 1");
    fixture.run_load();
    assert_eq!(query_versions(&since_second_load), ["1|one|z|20", "1|one|z|22", "1|one|z|24"]);

    let since_third_load = filter_later_batches();
    fixture.edit_package("['phone']", "['phone', 'name']");
    fixture.edit_package(", 'batch_id']", "]");
    fixture.run_load();
    assert_eq!(query_versions(&since_third_load), ["2|Two|b|40"]);
    assert_eq!(count_indexes(&fixture.warehouse, "items"), index_count - 1);
    fixture.assert_verified();

    // This edit rebuilds the table.
    fixture.edit_package("'sk'", "'item_sk'");
    fixture.run_json("reload --replace");
    assert_eq!(count_indexes(&fixture.warehouse, "items"), index_count - 1);
}

#[test]
fn starting_history_advances_batch_id() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    fixture.source.execute("CREATE TABLE shops (id int PRIMARY KEY, name text); INSERT INTO shops VALUES (1, 'a')");
    fixture.write_package("[[table]]\nsource = 'shops'\ncolumns.batch_id = true");
    fixture.run_load();
    let last_batch = fixture.warehouse.query_value("SELECT MAX(batch_id) FROM shops");
    fixture.edit_package("columns.", "history = true\ncolumns.");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows(&format!("SELECT name FROM shops WHERE batch_id > {last_batch}")), ["a"]);
}

#[test]
fn an_overwritten_column_takes_its_lookup_along_and_is_repaired() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    fixture.source.execute(
        "CREATE TABLE regions (id int PRIMARY KEY); INSERT INTO regions VALUES (7), (8);
         CREATE TABLE shops (id int PRIMARY KEY, name text, region int); INSERT INTO shops VALUES (1, 'a', 7)",
    );
    fixture.write_package(
        "[[table]]\nsource = 'regions'\nkind = 'dimension'\nsurrogate_key = 'sk'\n\
         [[table]]\nsource = 'shops'\nhistory = ['name']\noverwrite = 'region'\ncolumns.batch_id = true\n\
         lookup.region_sk = { dimension = 'regions', on = 'region' }",
    );
    fixture.run_load();
    fixture.source.execute("UPDATE shops SET name = 'b'; UPDATE shops SET region = 8");
    fixture.run_load();
    let versions = "SELECT name, region, region_sk FROM shops ORDER BY valid_from";
    assert_eq!(fixture.warehouse.query_rows(versions), ["a|8|2", "b|8|2"]);

    let last_batch = fixture.warehouse.query_value("SELECT MAX(batch_id) FROM shops");
    fixture.warehouse.execute("UPDATE shops SET region = 7, region_sk = 1 WHERE name = 'a'");
    fixture.expect_exit("verify", 4, &["overwritten column"]);
    fixture.run_json("verify --repair");
    assert_eq!(fixture.warehouse.query_rows(versions), ["a|8|2", "b|8|2"]);
    assert_eq!(fixture.warehouse.query_rows(&format!("SELECT name FROM shops WHERE batch_id > {last_batch}")), ["a"]);
}

fn a_calendar_has_the_day_of_each_fact(fixture: TestFixture) {
    let instant = match fixture.source.kind {
        DatabaseKind::SqlServer => "datetimeoffset",
        _ => "timestamptz",
    };
    fixture.source.execute(&format!(
        "CREATE TABLE sales (id int PRIMARY KEY, sold {{time}}, paid {instant});
         INSERT INTO sales VALUES (1, '2024-03-01 23:59:59.999999', '2024-02-29 23:30:00+00:00'), (2, '2024-02-27', NULL)"
    ));
    fixture.write_package(
        "[[table]]\nsource = 'sales'\nkind = 'fact'\nlookup.sold_key = { dimension = 'days', on = 'sold' }\n\
         lookup.paid_key = { dimension = 'days', on = 'paid', if_null = 0 }\n\
         [[table]]\ntarget = 'days'\ncalendar = { start = 2024-02-29, end = '2024-03-02', fiscal_start_month = 3 }\n\
         rename.day_name = 'label'\nexclude = 'iso_year'\nadd.period = 'fiscal_year * 100 + fiscal_month'",
    );
    fixture.edit_package("[warehouse]", "timezone = 'Europe/Oslo'\n[warehouse]");
    assert_eq!(fixture.run_load(), ["sales 2 0 0", "days 5 0 0"]);
    fixture.source.execute(
        "INSERT INTO sales VALUES (3, '2024-03-04 08:00:00', '2024-03-02 23:30:00+02:00'), (4, '2200-01-01', NULL)",
    );
    fixture.run_load();
    assert_eq!(
        fixture.warehouse.query_rows("SELECT id, sold_key, paid_key FROM sales ORDER BY id"),
        ["1|20240301|20240301", "2|20240227|0", "3|20240304|20240302", "4|22000101|0"]
    );
    let days = "SELECT date_key, date, label, is_weekend, period FROM days ORDER BY date_key";
    assert_eq!(
        fixture.warehouse.query_rows(days),
        [
            "0|NULL|NULL|NULL|NULL",
            "20240227|2024-02-27|Tuesday|0|202412",
            "20240228|2024-02-28|Wednesday|0|202412",
            "20240229|2024-02-29|Thursday|0|202412",
            "20240301|2024-03-01|Friday|0|202501",
            "20240302|2024-03-02|Saturday|1|202501",
            "20240303|2024-03-03|Sunday|1|202501",
            "20240304|2024-03-04|Monday|0|202501",
            "22000101|2200-01-01|Wednesday|0|220011",
        ]
    );

    fixture.edit_package("end = '2024-03-02', fiscal_start_month = 3", "end = '2024-03-05'");
    assert_eq!(fixture.run_load(), ["sales 0 0 0", "days 1 8 0"]);
    assert_eq!(fixture.warehouse.query_value("SELECT period FROM days WHERE date_key = 22000101"), "220001");
    fixture.assert_verified();
}

fn a_query_looks_up_the_day_of_an_aggregated_time(fixture: TestFixture) {
    let instant = if fixture.source.kind == DatabaseKind::SqlServer { "datetimeoffset" } else { "timestamptz" };
    fixture.source.execute(&format!(
        "CREATE TABLE sales (id int PRIMARY KEY, shop int NOT NULL, sold {{time}}, paid {instant});
         INSERT INTO sales VALUES (1, 7, '2024-02-29 23:30:00', '2024-02-29 23:30:00+00:00')"
    ));
    fixture.write_package(
        "[[table]]\ntarget = 'days'\ncalendar = { start = 2024-02-29, end = 2024-02-29 }\n\
         [[table]]\ntarget = 'shops'\n\
         query = 'SELECT shop, MIN(sold) AS first_sold, MAX(paid) AS last_paid FROM sales GROUP BY shop'\n\
         lookup.sold_key = { dimension = 'days', on = 'first_sold' }\n\
         lookup.paid_key = { dimension = 'days', on = 'last_paid' }",
    );
    fixture.edit_package("[warehouse]", "timezone = '+01:00'\n[warehouse]");
    let keys = "SELECT sold_key, paid_key FROM shops";
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows(keys), ["20240229|20240301"]);

    fixture.source.execute("INSERT INTO sales VALUES (2, 7, '2024-03-02 08:00:00', '2024-03-02 23:30:00+00:00')");
    fixture.expect_exit("run --dry-run", 0, &["1 changes to read"]);
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows(keys), ["20240229|20240303"]);
    assert_eq!(fixture.warehouse.query_value("SELECT COUNT(*) FROM days"), "4");
    fixture.assert_verified();
}

#[test]
fn a_damaged_calendar_is_repaired_and_a_new_one_reaches_flagged_rows() {
    let fixture = TestFixture::postgres();
    fixture.source.execute(
        "CREATE TABLE sales (id int PRIMARY KEY, sold date);
         INSERT INTO sales VALUES (1, '2024-01-02'), (2, '2024-01-06'), (3, 'infinity')",
    );
    fixture.write_package("[[table]]\nsource = 'sales'\nkind = 'fact'\n");
    fixture.run_load();
    fixture.source.execute("DELETE FROM sales WHERE id = 2");
    fixture.edit_package(
        "kind = 'fact'\n",
        "kind = 'fact'\nlookup.day = { dimension = 'calendar', on = 'sold' }\n\
         [[table]]\ncalendar = { start = 2024-01-01, end = 2024-01-03 }",
    );
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT day FROM sales ORDER BY id"), ["20240102", "20240106", "NULL"]);

    fixture.warehouse.execute("DELETE FROM calendar WHERE day = 5; UPDATE calendar SET year = 1 WHERE day = 1");
    fixture.expect_exit("verify", 4, &["(date=2024-01-05)", "(date=2024-01-01)"]);
    assert_eq!(format_row_counts(&fixture.run_json("reload calendar")), ["sales 0 0 0", "calendar 1 1 0"]);
    fixture.assert_verified();
}

#[test]
fn a_query_sees_the_days_that_lookups_add_to_a_calendar() {
    let fixture = TestFixture::postgres();
    fixture.source.execute("CREATE TABLE sales (id int PRIMARY KEY, sold date)");
    fixture.write_package(
        "[[table]]\ntarget = 'days'\ncalendar = { start = 2024-01-30, end = 2024-01-31 }\nadd.period = 'year * 100 + month'\n\
         [[table]]\ntarget = 'months'\ncolumns.batch_id = true\nindexes = ['day_count']\n\
         query = \"SELECT period, COUNT(*) AS day_count FROM ref('days') GROUP BY period\"\n\
         [[table]]\nsource = 'sales'\nlookup.day = { dimension = 'days', on = 'sold' }",
    );
    fixture.run_load();
    fixture.source.execute("INSERT INTO sales VALUES (1, '2024-02-03')");
    fixture.run_load();
    let months = "SELECT period, day_count FROM months ORDER BY batch_id";
    assert_eq!(fixture.warehouse.query_rows(months), ["202401|2", "202402|3"]);

    fixture
        .source
        .execute("CREATE TABLE refunds (id int PRIMARY KEY, paid date); INSERT INTO refunds VALUES (1, '2024-01-28')");
    fixture.edit_package(
        "source = 'sales'",
        "source = 'refunds'\nlookup.day = { dimension = 'days', on = 'paid' }\n[[table]]\nsource = 'sales'",
    );
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows(months), ["202402|3", "202401|4"]);
    fixture.assert_verified();
}

/// Key 1 has changed, key 2 was deleted, key 3 has returned after four hours, and key 4 has no past.
const PEOPLE: &str = "
    CREATE TABLE people (id int PRIMARY KEY, city varchar(9), visits int, since {time});
    CREATE TABLE archive (id int, city varchar(9), visits int, since {time}, until {time});
    INSERT INTO people VALUES (1, 'Rome', 4, '2022-01-01'), (3, 'Bern', 2, '2021-01-01 04:00:00'), (4, 'Riga', 1, '2020-01-01');
    INSERT INTO archive VALUES (1, 'Oslo', 1, '2019-01-01', '2020-01-01'), (1, 'Oslo', 2, '2020-01-01', '2020-12-31 23:59:59'),
        (1, 'Brief', 2, '2021-01-01', '2021-01-01'), (1, 'Kiel', 3, '2021-01-01', '2022-01-01'),
        (2, 'Lund', 1, '2019-01-01', '2021-01-01'), (3, 'Graz', 1, '2019-01-01', '2021-01-01')";
const PEOPLE_TABLE: &str = "[[table]]\nsource = 'people'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = ['city']\n\
    history_from = { source = 'archive', valid_from = 'since', valid_to = 'until' }\n";

fn past_versions_are_loaded_from_an_archive_table(fixture: TestFixture) {
    fixture.source.execute(PEOPLE);
    fixture.source.execute(
        "CREATE TABLE trips (id int PRIMARY KEY, person int, made {time});
         INSERT INTO trips VALUES (1, 1, '2020-06-01'), (2, 1, '2021-06-01'), (3, 1, '2023-06-01'), (4, 2, '2020-06-01')",
    );
    fixture.write_package(&format!(
        "{PEOPLE_TABLE}[[table]]\nsource = 'trips'\nlookup.person_sk = {{ dimension = 'people', on = 'person', at = 'made' }}\n\
         {}target = 'regulars'\ndeletes = 'hard'\nwhere = 'visits > 1'\nadd.score = '10 / (visits - 1)'",
        PEOPLE_TABLE
    ));
    fixture.edit_package("[warehouse]", "timezone = '+01:00'\n[warehouse]");
    fixture.run_load();
    assert_eq!(
        fixture
            .warehouse
            .query_rows("SELECT id, city, visits, is_deleted, valid_from FROM people ORDER BY id, valid_from"),
        [
            "1|Oslo|2|0|1900-01-01 00:00:00",
            "1|Kiel|3|0|2020-12-31 23:00:00",
            "1|Rome|4|0|2021-12-31 23:00:00",
            "2|Lund|1|0|1900-01-01 00:00:00",
            "2|Lund|1|1|2020-12-31 23:00:00",
            "3|Graz|1|0|1900-01-01 00:00:00",
            "3|Graz|1|1|2020-12-31 23:00:00",
            "3|Bern|2|0|2021-01-01 03:00:00",
            "4|Riga|1|0|1900-01-01 00:00:00",
        ]
    );
    let cities = "SELECT p.city FROM trips t JOIN people p ON p.sk = t.person_sk ORDER BY t.id";
    assert_eq!(fixture.warehouse.query_rows(cities), ["Oslo", "Kiel", "Rome", "Lund"]);
    assert_eq!(
        fixture.warehouse.query_rows("SELECT id, city FROM regulars ORDER BY id, valid_from"),
        ["1|Oslo", "1|Kiel", "1|Rome", "3|Bern"]
    );

    fixture.source.execute("DROP TABLE archive; UPDATE people SET city = 'Nice' WHERE id = 4");
    fixture.run_json("reload");
    assert_eq!(fixture.warehouse.query_value("SELECT COUNT(*) FROM people"), "10");
    fixture.assert_verified();
}

/// A town's region is reached through a table that has no archive, and `mayor` is in no archive.
fn a_joined_table_has_the_past_of_each_archive(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE towns (id int PRIMARY KEY, county int, twin int, name varchar(9), mayor int, since {time});
         CREATE TABLE towns_past (id int, county int, twin int, name varchar(9), since {time}, until {time});
         CREATE TABLE counties (id int PRIMARY KEY, region int); INSERT INTO counties VALUES (1, 1), (2, 2);
         CREATE TABLE regions (id int PRIMARY KEY, name varchar(9)); INSERT INTO regions VALUES (1, 'North'), (3, 'East');
         CREATE TABLE regions_past (id int, name varchar(9), since {time}, until {time});
         INSERT INTO regions_past VALUES (1, 'Upper', '2016-01-01', '2020-01-01'), (1, 'Top', '2020-01-01', '2022-01-01'),
             (2, 'South', '2010-01-01', '2023-01-01');
         INSERT INTO towns VALUES (1, 2, NULL, 'Oslo', 0, '2021-01-01'), (2, 1, 1, 'Kiel', 0, '2020-06-01');
         INSERT INTO towns_past VALUES (1, 1, NULL, 'Aslo', '2015-01-01', '2021-01-01'), (3, 1, NULL, 'Lund', '2019-01-01', '2020-01-01')",
    );
    let format_archive =
        |table| format!("history_from = {{ source = '{table}_past', valid_from = 'since', valid_to = 'until' }}");
    let (town_archive, region_archive) = (format_archive("towns"), format_archive("regions"));
    let table = format!(
        "[[table]]\nsource = 'towns'\nkind = 'dimension'\nhistory = true\njoin.c = {{ source = 'counties', on = 'county' }}\n\
         join.r = {{ source = 'regions', on = 'c.region', {region_archive} }}\n"
    );
    fixture.write_package(&format!(
        "{table}{town_archive}\njoin.w = {{ source = 'towns', on = 'twin', {town_archive} }}\n\
         select = {{ id = 't.id', name = 't.name', region = 'upper(r.name)', twin = 'w.name' }}\n\
         {table}target = 'named'\nwhere = \"r.name <> 'Top'\"\nselect = {{ id = 't.id', mayor = 't.mayor', region = 'r.name' }}"
    ));
    fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
    fixture.run_load();
    let list_versions = |columns: &str, table: &str| {
        let sql = format!("SELECT id, {columns}, is_deleted, valid_from FROM {table} ORDER BY id, valid_from");
        Vec::from_iter(fixture.warehouse.query_rows(&sql).iter().map(|row| row.replace("-01-01 00:00:00", "")))
    };
    assert_eq!(
        list_versions("name, region, twin", "towns"),
        [
            "1|Aslo|UPPER|NULL|0|1900",
            "1|Aslo|TOP|NULL|0|2020",
            "1|Oslo|SOUTH|NULL|0|2021",
            "1|Oslo|NULL|NULL|0|2023",
            "2|Kiel|TOP|Aslo|0|1900",
            "2|Kiel|TOP|Oslo|0|2021",
            "2|Kiel|NORTH|Oslo|0|2022",
            "3|Lund|UPPER|NULL|0|1900",
            "3|Lund|UPPER|NULL|1|2020",
        ]
    );
    assert_eq!(
        list_versions("region", "named"),
        ["1|South|0|1900", "1|South|1|2023", "2|Upper|0|1900", "2|Upper|1|2020", "2|North|0|2022"]
    );
    fixture.source.execute("UPDATE regions SET name = 'Polar' WHERE id = 1");
    assert_eq!(fixture.run_load(), ["towns 0 1 0", "named 0 1 0"]);
    fixture.assert_verified();
}

/// In Oslo, 2021-03-28 has 23 hours.
fn inclusive_end_dates_keep_one_day_versions(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE people (id int PRIMARY KEY, city varchar(9)); INSERT INTO people VALUES (1, 'Rome');
         CREATE TABLE archive (id int, city varchar(9), since date, until date);
         INSERT INTO archive VALUES (1, 'Oslo', '2020-01-01', '2021-03-27'), (1, 'Kiel', '2021-03-28', '2021-03-28'),
             (1, 'Lund', '2021-03-29', '2021-06-30'), (1, 'Graz', '2021-07-02', '2021-12-31')",
    );
    fixture.write_package(PEOPLE_TABLE);
    fixture.edit_package("[warehouse]", "timezone = 'Europe/Oslo'\n[warehouse]");
    fixture.run_load();
    assert_eq!(
        fixture.warehouse.query_rows("SELECT city, is_deleted, valid_from FROM people ORDER BY valid_from"),
        [
            "Oslo|0|1900-01-01 00:00:00",
            "Kiel|0|2021-03-27 23:00:00",
            "Lund|0|2021-03-28 22:00:00",
            "Lund|1|2021-06-30 22:00:00",
            "Graz|0|2021-07-01 22:00:00",
            "Rome|0|2021-12-31 23:00:00",
        ]
    );
}

#[test]
fn a_system_versioned_table_brings_its_own_past() {
    let options = fake_sqlserver::Options { major_version: 13, ..Default::default() };
    let server = test_support::sqlserver::Database::new_fake(options);
    let source = Database::from_sqlserver(server);
    let fixture = TestFixture::from_databases(source.into(), Database::new(DatabaseKind::Postgres));
    fixture.source.execute(
        "CREATE TABLE people (id int PRIMARY KEY, city varchar(9), since datetime2 GENERATED ALWAYS AS ROW START NOT NULL,
             until datetime2 GENERATED ALWAYS AS ROW END NOT NULL, PERIOD FOR SYSTEM_TIME (since, until))
         WITH (SYSTEM_VERSIONING = ON (HISTORY_TABLE = dbo.archive))",
    );
    for change in [
        "INSERT INTO people (id, city) VALUES (1, 'Oslo'), (2, 'Lund')",
        "UPDATE people SET city = 'Kiel' WHERE id = 1",
        "DELETE FROM people WHERE id = 2",
        "INSERT INTO people (id, city) VALUES (2, 'Rome')",
    ] {
        fixture.source.execute(change);
    }
    fixture.write_package("[[table]]\nsource = 'people'\nkind = 'dimension'\nhistory = ['city']\nhistory_from = true");
    fixture.edit_package("[warehouse]", "timezone = 'Asia/Tokyo'\n[warehouse]");
    fixture.run_load();
    assert_eq!(
        fixture.warehouse.query_rows("SELECT id, city, is_deleted FROM people ORDER BY id, valid_from"),
        ["1|Oslo|0", "1|Kiel|0", "2|Lund|0", "2|Lund|1", "2|Rome|0"]
    );
    let is_dated_in_utc = "SELECT bool_and(valid_from = since AT TIME ZONE 'UTC') FROM people WHERE is_current";
    assert_eq!(fixture.warehouse.query_value(is_dated_in_utc), "1");
    fixture.assert_verified();
}

#[test]
fn a_bad_archive_row_is_named_before_anything_changes() {
    for source in [DatabaseKind::Sqlite, DatabaseKind::Postgres, DatabaseKind::SqlServer] {
        let fixture = TestFixture::new(source, DatabaseKind::Sqlite);
        fixture.source.execute(PEOPLE);
        fixture.write_package(PEOPLE_TABLE);
        fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
        for (period, problem) in [
            ("'2020-06-01', '2021-06-01'", "overlaps"),
            ("'2022-01-01', NULL", "open-ended"),
            ("'2022-01-01', '9999-12-31'", "open-ended"),
            ("'2022-02-01', '2022-01-01'", "after its end"),
        ] {
            fixture.source.execute(&format!("INSERT INTO archive VALUES (2, 'Bad', 1, {period})"));
            fixture.expect_exit("run", 2, &["archive: key (id=2)", problem]);
            fixture.source.execute("DELETE FROM archive WHERE city = 'Bad'");
        }
        assert!(!fixture.warehouse.has_table("nightload_packages"));
    }
}

#[test]
fn an_invalid_key_is_reported_with_its_line() {
    let fixture = TestFixture::new(DatabaseKind::Postgres, DatabaseKind::Postgres);
    fixture.source.execute(&format!("{PEOPLE}; ALTER TABLE people ADD notes json"));
    let calendar = "calendar = { start = 2024-01-01, end = 2024-12-31 }";
    let archive = "history_from = { source = 'archive', valid_from = 'since', valid_to = 'until' }";
    let settings = [
        ("source = 'people'", "indexes = [['city', 'colour']]", "no column `colour`"),
        ("source = 'people'", "indexes = ['notes']", "cannot index"),
        ("source = 'people'", "add.x = 'nosuch(id)'", "refuses `add`"),
        ("source = 'people'", "add.x = 'random()'", "`random` cannot be kept up to date"),
        ("source = 'people'", "overwrite = 'city'", "no meaning without `history`"),
        ("source = 'people'\nhistory = true", "overwrite = 'id'", "part of the key"),
        ("source = 'people'\nhistory = ['city']", "overwrite = 'city'", "in both"),
        ("source = 'people'\nhistory = true", "history_from = true", "not a system-versioned table"),
        ("source = 'people'\nhistory = true", archive, "has no column `notes`"),
        (
            &format!(
                "source = 'people'\nhistory = true\njoin.p = {{ source = 'people', on = 'id', at = 'since', {archive} }}"
            ),
            archive,
            "both `at` and",
        ),
        ("source = 'people'", "lookup.d = { dimension = 'calendar', on = 'city' }", "one date or time"),
        (calendar, "where = 'year > 0'", "cannot have `where`"),
        ("kind = 'dimension'", "calendar = { start = 2024-01-02, end = 2024-01-01 }", "on or after `start`"),
    ];
    let tables = settings.iter().enumerate().map(|(index, (base, setting, _))| {
        format!("[[table]]\ntarget = 't{index}'\n{base}\n{setting} # case {index}\n")
    });
    fixture.write_package(&format!("[[table]]\n{calendar}\n{}", tables.collect::<String>()));
    let text = std::fs::read_to_string(fixture.get_package_path()).unwrap();
    let report = fixture.run_command("check").expect_exit(4, &[]).stdout;
    for (index, (_, setting, expected)) in settings.iter().enumerate() {
        let line_number = 1 + text.lines().position(|line| line.ends_with(&format!("# case {index}"))).unwrap();
        let location = format!("nightload.toml:{line_number}:");
        assert!(report.lines().any(|line| line.contains(&location) && line.contains(expected)), "{setting}: {report}");
    }
}
