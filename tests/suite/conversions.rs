//! Values keep their meaning in a warehouse that stores them as another type, and under any session's settings.

use std::sync::Arc;

use test_support::postgres::{Server, connect, find_program};

use crate::database::{Database, DatabaseKind, FAST_SETTINGS};
use crate::fixture::{CommandOutput, TestFixture};

const THINGS: &str = "
    CREATE TYPE priority AS ENUM ('low', 'medium', 'high');
    CREATE TABLE things (id int PRIMARY KEY, amount numeric(18,2), price numeric(10,2), priority priority, day date,
                         at timestamp, hour time, code char(3), token uuid, flag boolean, span interval);
    INSERT INTO things VALUES
        (1, 9, 5, 'low', '2020-01-01', '2020-01-01', '10:00', 'a', 'aaaaaaaa-0000-0000-0000-000000000001', true, '1 hour'),
        (2, 50, 0.1, 'medium', '2020-01-02', '2020-01-01 09:00', '09:00', 'ab', NULL, false, '2 days'),
        (3, 100.01, -2.5, 'high', '2020-01-03', '2020-01-03 00:00:00.5', '10:00:01', 'abc', NULL, NULL, NULL),
        (4, 9999999999999999.99, 1.15, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)";

/// Loads one table for each of `filters`, and compares its keys with those that the source's own `WHERE` selects.
fn assert_filters_match_source(fixture: &TestFixture, filters: &[&str], change: &str) {
    let format_table = |(index, filter)| {
        format!("[[table]]\nsource = 'things'\ntarget = 'f{index}'\nwhere = \"{filter}\"\nselect = {{ id = 't.id' }}\n")
    };
    fixture.write_package(&filters.iter().enumerate().map(format_table).collect::<String>());
    fixture.run_load();
    fixture.source.execute(change);
    fixture.run_load();
    for (index, filter) in filters.iter().enumerate() {
        let expected = fixture.source.query_rows(&format!("SELECT id FROM things AS t WHERE {filter} ORDER BY id"));
        assert_eq!(fixture.warehouse.query_rows(&format!("SELECT id FROM f{index} ORDER BY id")), expected, "{filter}");
    }
    fixture.assert_verified();
}

const COPY_THINGS: &str =
    "INSERT INTO things SELECT id + 10, amount, price, priority, day, at, hour, code, token, flag, span FROM things";

#[test]
fn filters_in_sqlite_select_the_rows_that_the_source_selects() {
    let fixture = TestFixture::new(DatabaseKind::Postgres, DatabaseKind::Sqlite);
    fixture.source.execute(THINGS);
    let filters = [
        "amount > 100",
        "amount = 9",
        "amount > 9999999999999999.98",
        "amount BETWEEN 9 AND 100",
        "amount IN (50, 9.0)",
        "amount > price * 10",
        "coalesce(amount, 0) <= 50",
        "CASE amount WHEN 50 THEN true ELSE false END",
        "price * 3 = 0.3",
        "price / 2 = 2.5",
        "round(price, 1) = 1.2",
        "abs(-price) % 2 = 0.5",
        "at > '2020-01-01'",
        "at <= '2020-01-01T09:00'",
        "at = day",
        "hour = '10:00'",
        "code = 'ab'",
        "token = 'AAAAAAAA-0000-0000-0000-000000000001'",
        "flag = 'true'",
    ];
    assert_filters_match_source(&fixture, &filters, COPY_THINGS);
}

#[test]
fn decimal_arithmetic_in_sqlite_is_exact() {
    let fixture = TestFixture::new(DatabaseKind::Postgres, DatabaseKind::Sqlite);
    fixture.source.execute(THINGS);
    fixture.write_package(
        "[[table]]\nsource = 'things'\n[table.select]\nid = 't.id'\nhalf = 't.price / 2'\ntriple = 't.price * 3'\n\
         less = 't.amount - 0.01'\nlabel = \"t.price || ''\"\nlargest = 'max(t.amount, 10)'\n",
    );
    fixture.run_load();
    let expected = [
        "2.5|15|8.99|5.00|10",
        "0.05|0.3|49.99|0.10|50",
        "-1.25|-7.5|100|-2.50|100.01",
        "0.575|3.45|9999999999999999.98|1.15|9999999999999999.99",
    ];
    assert_eq!(
        fixture.warehouse.query_rows("SELECT half, triple, less, label, largest FROM things ORDER BY id"),
        expected
    );
    fixture.assert_verified();
}

#[test]
fn keep_compares_long_decimals_in_sqlite_as_numbers() {
    let fixture = TestFixture::new(DatabaseKind::Postgres, DatabaseKind::Sqlite);
    fixture.source.execute(THINGS);
    fixture.write_package("[[table]]\nsource = 'things'\nkeep = 'amount > 100'\n");
    fixture.run_load();
    fixture.source.execute("DELETE FROM things");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT id FROM things ORDER BY id"), ["3", "4"]);
}

#[test]
fn an_enum_compares_in_its_own_order() {
    for warehouse in [DatabaseKind::Postgres, DatabaseKind::Sqlite, DatabaseKind::SqlServer, DatabaseKind::ClickHouse] {
        let fixture = TestFixture::new(DatabaseKind::Postgres, warehouse);
        fixture.source.execute(THINGS);
        let filters = [
            "priority >= 'medium'",
            "coalesce(priority, 'high') BETWEEN 'medium' AND 'high'",
            "priority <> 'low'",
            "code = 'ab'",
            "hour <= '10:00'",
        ];
        assert_filters_match_source(&fixture, &filters, COPY_THINGS);
        fixture.source.execute("ALTER TYPE priority ADD VALUE 'elevated' BEFORE 'high'");
        assert_filters_match_source(&fixture, &filters, "UPDATE things SET priority = 'elevated' WHERE id = 1");
    }
}

fn assert_filter_is_refused(fixture: &TestFixture, filter: &str, words: &[&str]) {
    fixture.write_package(&format!("[[table]]\nsource = 'things'\nwhere = \"{filter}\"\n"));
    let outcome = fixture.run_command("check");
    assert_eq!(outcome.code, Some(4), "{filter}: {outcome:?}");
    outcome.expect_exit(4, words);
}

#[test]
fn an_expression_that_would_work_on_text_is_refused() {
    let fixture = TestFixture::new(DatabaseKind::Postgres, DatabaseKind::Sqlite);
    fixture.source.execute(THINGS);
    for (filter, word) in [
        ("span > '30 minutes'", "`span`"),
        ("span = '1 hour'", "`span`"),
        ("day + 1 > 0", "`day`"),
        ("CAST(at AS date) = day", "`at`"),
        ("day > 20200101", "`day`"),
        ("priority > 'urgent'", "low, medium, high"),
        ("max(priority, 'low') = 'high'", "`priority`"),
        ("date(at, 'localtime') = '2020-01-01'", "volatile"),
        ("date(coalesce(at, 'now')) = '2020-01-01'", "volatile"),
    ] {
        assert_filter_is_refused(&fixture, filter, &[word]);
    }
}

#[test]
fn a_constant_that_reads_the_clock_is_refused() {
    let fixture = TestFixture::postgres();
    fixture.source.execute(THINGS);
    for filter in [
        "day >= 'today 00:00'",
        "at < timezone('UTC', 'now')",
        "day IN ('2020-01-01', ' Tomorrow ')",
        "day = ANY ('{yesterday}')",
        "at > TIMESTAMP 'today 12:00'",
        "CASE WHEN id = 1 THEN day ELSE $$today$$ END IS NULL",
        "day > CAST(CAST('today' AS text) AS date)",
    ] {
        assert_filter_is_refused(&fixture, filter, &["volatile"]);
    }
    fixture.write_package("[[table]]\nsource = 'things'\nkeep = \"day >= 'today 00:00'\"\n");
    fixture.expect_exit("check", 4, &["volatile"]);
    assert_filters_match_source(&fixture, &["code <> 'now' AND concat(day, ' or today') <> ''"], COPY_THINGS);
}

#[test]
fn a_narrower_source_type_does_not_truncate_closed_versions() {
    let fixture = TestFixture::postgres();
    let cases = [
        ("varchar(20)[]", "{abcdef}", "{abc}", "varchar(3)[]"),
        ("interval", "00:00:01.25", "00:00:02", "interval(0)"),
        ("interval(3)", "1 day 02:00:00", "3 days", "interval day"),
        ("numeric(5,2)[]", "{1.25}", "{2}", "integer[]"),
        ("bit(4)", "1011", "1000", "bit(2)"),
        ("timetz", "10:00:00.5+02", "11:00:00+02", "timetz(0)"),
    ];
    let mut package = String::new();
    for (index, (wide, old, ..)) in cases.iter().enumerate() {
        fixture.source.execute(&format!(
            "CREATE TABLE t{index} (id int PRIMARY KEY, v {wide}); INSERT INTO t{index} VALUES (1, '{old}')"
        ));
        package += &format!("[[table]]\nsource = 't{index}'\nhistory = true\n");
    }
    fixture.write_package(&package);
    fixture.run_load();
    for (index, (_, _, new, narrow)) in cases.iter().enumerate() {
        fixture.source.execute(&format!("UPDATE t{index} SET v = '{new}'"));
        fixture.run_load();
        fixture.source.execute(&format!("ALTER TABLE t{index} ALTER v TYPE {narrow} USING v::{narrow}"));
    }
    fixture.run_load();
    for (index, (_, old, ..)) in cases.iter().enumerate() {
        assert_eq!(
            fixture.warehouse.query_exact_values(&format!("SELECT v FROM t{index} ORDER BY valid_from LIMIT 1")),
            [*old]
        );
    }
    fixture.assert_verified();

    // No type holds both an interval and an array.
    fixture.source.execute("ALTER TABLE t1 ALTER v TYPE int[] USING '{1}'");
    fixture.expect_exit("run", 2, &["`v`", "cannot hold"]);
}

#[test]
fn an_adopted_column_that_would_truncate_is_refused() {
    let fixture = TestFixture::postgres();
    fixture.source.execute("CREATE TABLE t (id int PRIMARY KEY, v interval); INSERT INTO t VALUES (1, '1.25 seconds')");
    fixture.warehouse.execute("CREATE TABLE t (id int PRIMARY KEY, v interval(0))");
    fixture.write_copy_package(&["t"]);
    fixture.expect_exit("run", 2, &["`v`", "cannot hold"]);
    fixture.edit_package("source = 't'", "source = 't'\ntypes = { v = 'interval(0)' }");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_exact_values("SELECT v FROM t"), ["00:00:01"]);
    fixture.assert_verified();
}

const READINGS: &str = "
    CREATE TABLE things (id int, at datetime2, hour time, instant datetimeoffset, PRIMARY KEY (id, at));
    INSERT things VALUES (1, '2020-01-01 00:00:00.0000001', '10:00:00.1234567', '2020-01-01 02:00:00.9999999 +02:00'),
                         (1, '2020-01-01 00:00:00.0000002', NULL, NULL), (2, '2020-01-01', NULL, NULL)";

#[test]
fn the_seventh_digit_goes_into_a_column_beside_the_time() {
    let fixture = TestFixture::new(DatabaseKind::SqlServer, DatabaseKind::Postgres);
    fixture.source.execute(READINGS);
    fixture.write_package(
        "[[table]]\nsource = 'things'\nhistory = true\n\
         [[table]]\nsource = 'things'\ntarget = 'derived'\nhistory = true\nwhere = \"date_part('year', t.at) = 2020\"\n",
    );
    fixture.run_load();
    fixture.source.execute("UPDATE things SET hour = '10:00:00.1234568' WHERE hour IS NOT NULL");
    fixture.source.execute("DELETE things WHERE at = '2020-01-01 00:00:00.0000002'");
    fixture.run_load();
    for table in ["things", "derived"] {
        let types = format!(
            "SELECT DISTINCT pg_typeof(at), pg_typeof(hour), pg_typeof(instant), pg_typeof(at_100ns) FROM {table}"
        );
        let expected = "timestamp without time zone|time without time zone|timestamp with time zone|smallint";
        assert_eq!(fixture.warehouse.query_rows(&types), [expected]);
        let versions = format!(
            "SELECT id, at_100ns, hour, hour_100ns, instant, instant_100ns, valid_to IS NULL FROM {table} ORDER BY 1, 2, 4"
        );
        let expected = [
            "1|1|10:00:00.123456|7|2020-01-01 00:00:00.999999|9|0",
            "1|1|10:00:00.123456|8|2020-01-01 00:00:00.999999|9|1",
            "2|0|NULL|NULL|NULL|NULL|1",
        ];
        assert_eq!(fixture.warehouse.query_rows(&versions), expected, "{table}");
    }
    fixture.assert_verified();
    fixture.warehouse.execute("UPDATE things SET hour_100ns = 0");
    fixture.expect_exit("verify", 4, &["things"]);
}

#[test]
fn a_filter_compares_the_seventh_digit() {
    let fixture = TestFixture::new(DatabaseKind::SqlServer, DatabaseKind::Postgres);
    fixture.source.execute(
        "CREATE TABLE things (id int PRIMARY KEY, at datetime2);
         INSERT things VALUES (1, '2020-01-01'), (2, '2020-01-01 00:00:00.0000001'), (3, NULL)",
    );
    let filters = ["at > '2020-01-01'", "at <> '2020-01-01 00:00:00.0000001'", "at IN ('2020-01-01', '2021-01-01')"];
    assert_filters_match_source(&fixture, &filters, "INSERT things VALUES (4, '2020-01-01 00:00:00.0000009')");
}

#[test]
fn types_waives_the_seventh_digit_and_converts_a_text_column() {
    crate::release::for_each_release(|release| {
        let fixture = TestFixture::new(DatabaseKind::SqlServer, DatabaseKind::Postgres);
        fixture.source.execute(
            "CREATE TABLE things (id int PRIMARY KEY, at datetime2);
             INSERT things VALUES (1, '2020-01-01 00:00:00.1234567'), (2, '9999-12-31 23:59:59.9999999')",
        );
        let table = "[[table]]\nsource = 'things'\nhistory = true\n";
        fixture.write_package(table);
        release.load(&fixture);
        let types = "types = { at = 'timestamp' }\n";
        fixture.write_package(&format!("{table}{types}{table}target = 'derived'\nwhere = 't.id > 0'\n{types}"));
        fixture.run_load();
        for table in ["things", "derived"] {
            let times = fixture.warehouse.query_exact_values(&format!("SELECT at FROM {table} ORDER BY id"));
            assert_eq!(times, ["2020-01-01 00:00:00.123457", "9999-12-31 23:59:59.999999"]);
            assert!(fixture.warehouse.try_query_rows(&format!("SELECT at_100ns FROM {table}")).is_err());
        }
        fixture.assert_verified();

        fixture.edit_package(types, "");
        fixture.run_load();
        for table in ["things", "derived"] {
            let times = fixture.warehouse.query_rows(&format!("SELECT at, at_100ns FROM {table} WHERE id = 1"));
            assert_eq!(times, ["2020-01-01 00:00:00.123456|7"]);
        }
        fixture.assert_verified();
    });
}

#[test]
fn the_loader_environment_does_not_change_the_source_time_zone() {
    let server = Arc::new(Server::start(&format!("{FAST_SETTINGS}\ntimezone = 'Etc/GMT-6'")));
    let fixture = TestFixture::from_databases(Database::create_on(&server).into(), Database::new(DatabaseKind::Sqlite));
    fixture.source.execute(
        "CREATE TABLE customers (id int PRIMARY KEY, city text); INSERT INTO customers VALUES (1, 'oslo');
         CREATE TABLE sales (id int PRIMARY KEY, customer int, at timestamp)",
    );
    fixture.write_package(
        "[[table]]\nsource = 'customers'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\n\
         [[table]]\nsource = 'sales'\nlookup.sk = { dimension = 'customers', on = ['customer'], at = 'at' }\n",
    );
    fixture.run_load();
    // Read as UTC, this local time would be five hours after the move.
    fixture.source.execute("INSERT INTO sales VALUES (1, 1, now() AT TIME ZONE 'Etc/GMT-6' - interval '1 hour')");
    fixture.source.execute("UPDATE customers SET city = 'bern'");
    fixture.source.execute("INSERT INTO sales SELECT 2, 1, now() AT TIME ZONE 'Etc/GMT-6'");
    fixture.run_load();
    let assert_no_effect = |name: &str, value: &str| {
        CommandOutput::from_child(fixture.build_command("reload").env(name, value).spawn().unwrap())
            .expect_exit(0, &[]);
        let cities = fixture.warehouse.query_rows("SELECT city FROM sales JOIN customers USING (sk) ORDER BY sales.id");
        assert_eq!(cities, ["oslo", "bern"], "{name}={value}");
    };
    assert_no_effect("PGTZ", "Etc/GMT-12");
    assert_no_effect("PGOPTIONS", "-c timezone=Etc/GMT-12 -c array_nulls=off -c quote_all_identifiers=on");
    let database = fixture.source.query_value("SELECT current_database()");
    fixture.source.execute(&format!(
        "ALTER DATABASE {database} SET timezone = 'Etc/GMT-6';
         ALTER ROLE postgres IN DATABASE {database} SET timezone = 'Etc/GMT-12'"
    ));
    assert_no_effect("PGTZ", "UTC");
}

#[test]
fn money_has_the_scale_of_the_database_currency() {
    test_support::requirements::LOCALES.require();
    let server = Arc::new(Server::start(FAST_SETTINGS));
    server.stop("fast");
    server.append_settings("lc_monetary = 'ja_JP.UTF-8'");
    server.run_shell_script(&format!(
        "mkdir locales && localedef -i ja_JP -f UTF-8 locales/ja_JP.UTF-8 &&
         LOCPATH=$PWD/locales:/usr/lib/locale {} -D data -l log -w start > /dev/null",
        find_program("pg_ctl").display()
    ));
    crate::release::for_each_release(|release| {
        let upgraded =
            TestFixture::from_databases(Database::create_on(&server).into(), Database::new(DatabaseKind::Postgres));
        let execute = |sql: &str| upgraded.source.execute(&format!("SET lc_monetary = 'ja_JP.UTF-8'; {sql}"));
        execute(
            "CREATE TABLE prices (id int PRIMARY KEY, price money, tiers money[]);
             INSERT INTO prices VALUES (1, 7::money, NULL)",
        );
        upgraded.write_package("[[table]]\nsource = 'prices'\nexclude = ['tiers']\nhistory = true\n");
        release.load(&upgraded);
        execute("UPDATE prices SET price = 1500::money, tiers = ARRAY[1234567::money, 5::money]");
        release.load(&upgraded);
        let fresh = TestFixture::from_databases(upgraded.source.clone(), Database::new(DatabaseKind::Sqlite));
        fresh.write_copy_package(&["prices"]);
        fresh.run_load();
        execute("INSERT INTO prices VALUES (2, (-123456)::money, ARRAY[0::money])");
        upgraded.run_load();
        fresh.run_load();
        assert_eq!(
            upgraded.warehouse.query_exact_values("SELECT price FROM prices ORDER BY id, valid_from"),
            ["7", "1500", "-123456"]
        );
        assert_eq!(
            fresh.warehouse.query_rows("SELECT price, tiers FROM prices ORDER BY id"),
            ["1500|{1234567,5}", "-123456|{0}"]
        );
        upgraded.assert_verified();
        fresh.assert_verified();
    });
}

#[test]
fn a_sql_ascii_source_is_read_in_the_url_encoding() {
    let mut source = Database::new(DatabaseKind::Postgres);
    let name = format!("{}_ascii", source.query_value("SELECT current_database()"));
    source.execute(&format!("CREATE DATABASE {name} TEMPLATE template0 ENCODING 'SQL_ASCII' LOCALE 'C'"));
    source.url += "_ascii";
    let mut application = connect(&source.url).unwrap();
    let mut execute = |sql: &str| application.execute(sql).unwrap();
    execute("CREATE TABLE people (id int PRIMARY KEY, name text, note text); INSERT INTO people VALUES (1, 'a', 'b')");
    let fixture = TestFixture::from_databases(source.into(), Database::new(DatabaseKind::Postgres));
    fixture.write_package("[[table]]\nsource = 'people'\nexclude = ['note']\n");
    fixture.run_load();

    execute(r"INSERT INTO people VALUES (2, 'c', E'\xE9'); DELETE FROM people WHERE id = 2");
    fixture.run_load();
    execute(r"INSERT INTO people VALUES (3, E'Ren\xE9', NULL)");
    fixture.expect_exit("run", 2, &["people", "id=3", "`name`", "client_encoding"]);
    fixture.expect_exit("reload", 2, &["people", "id=3", "`name`", "client_encoding"]);
    execute("UPDATE people SET name = 'Rene' WHERE id = 3");
    fixture.run_json("reload");
    assert_eq!(fixture.warehouse.query_rows("SELECT name FROM people ORDER BY id"), ["a", "Rene"]);

    execute(r"UPDATE people SET name = E'Ren\xE9' WHERE id = 3");
    fixture.edit_package("_ascii'", "_ascii?client_encoding=WIN1252'");
    fixture.run_load();
    execute(r"INSERT INTO people VALUES (4, E'\x80', NULL)");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT name FROM people ORDER BY id"), ["a", "René", "€"]);
    fixture.assert_verified();
    fixture.run_json("teardown");
}
