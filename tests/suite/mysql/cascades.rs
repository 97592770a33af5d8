//! Foreign keys whose actions the binary log lacks, except from MySQL 9.6 on.

use super::assert_same_rows;
use crate::database::{Database, DatabaseKind};
use crate::fixture::{TestFixture, build_inserts, wait_until};

each_flavor!(
    random_writes_give_the_tables_of_the_source,
    a_cascade_has_the_history_of_a_logged_change,
    every_commit_has_the_cascades_of_its_changes,
    a_first_load_keeps_the_cascades_at_its_start,
    a_row_can_be_reached_by_several_foreign_keys,
    foreign_keys_can_share_columns,
    a_foreign_key_can_be_added_later,
    ddl_on_an_ancestor_reconciles_its_descendants,
);

/// `customers` is not loaded, `notes` has no key, and `staff` refers to itself.
const SCHEMA: &str = "
    CREATE TABLE regions (code varchar(5) PRIMARY KEY);
    CREATE TABLE customers (id int PRIMARY KEY, region varchar(5),
        FOREIGN KEY (region) REFERENCES regions (code) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE staff (id int PRIMARY KEY, boss int, region varchar(5),
        FOREIGN KEY (boss) REFERENCES staff (id) ON DELETE CASCADE,
        FOREIGN KEY (region) REFERENCES regions (code) ON DELETE SET NULL ON UPDATE CASCADE);
    CREATE TABLE orders (customer int, number int, seller int, amount int, PRIMARY KEY (customer, number),
        FOREIGN KEY (customer) REFERENCES customers (id) ON DELETE CASCADE ON UPDATE CASCADE,
        FOREIGN KEY (seller) REFERENCES staff (id) ON DELETE SET NULL ON UPDATE SET NULL);
    CREATE TABLE parts (id int PRIMARY KEY, customer int, number int, amount int,
        FOREIGN KEY (customer, number) REFERENCES orders (customer, number) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE notes (author int, amount decimal(5, 2),
        FOREIGN KEY (author) REFERENCES staff (id) ON DELETE CASCADE ON UPDATE SET NULL)";

const SELECTIONS: [&str; 5] = [
    "code FROM regions",
    "id, boss, region FROM staff",
    "customer, number, seller, amount FROM orders",
    "id, customer, number, amount FROM parts",
    "author, amount FROM notes",
];

const ORPHANS: &str = "SELECT id FROM parts p WHERE NOT EXISTS (SELECT 1 FROM orders o
    JOIN customers c ON c.id = o.customer WHERE o.customer = p.customer AND o.number = p.number)";

/// `IGNORE` skips the rows that a constraint refuses. Each `#` becomes a number, and each `@` a region.
const WRITES: [&str; 17] = [
    "INSERT IGNORE INTO regions VALUES (@), (@)",
    "INSERT IGNORE INTO customers VALUES (#, @), (#, @), (#, @), (#, @)",
    "INSERT IGNORE INTO staff VALUES (#, NULL, @), (#, #, @), (#, #, NULL), (#, #, @)",
    "INSERT IGNORE INTO orders VALUES (#, 1, #, #), (#, 2, NULL, #), (#, 1, NULL, #), (#, 2, #, #)",
    "INSERT IGNORE INTO parts VALUES (#, #, 1, #), (# + 10, #, 2, #), (# + 20, #, 1, #), (# + 30, #, 2, #)",
    "INSERT IGNORE INTO notes VALUES (#, 1.25), (#, 1.25), (#, 2.75)",
    "UPDATE IGNORE parts SET customer = # WHERE id = #",
    "UPDATE orders SET amount = # WHERE customer = #",
    "UPDATE IGNORE staff SET boss = # WHERE id = #",
    "UPDATE IGNORE regions SET code = @ WHERE code = @",
    "UPDATE IGNORE customers SET id = # WHERE id = #",
    "UPDATE IGNORE staff SET id = # WHERE id = #",
    "DELETE FROM regions WHERE code = @",
    "DELETE FROM customers WHERE id = #",
    "DELETE FROM staff WHERE id = #",
    "DELETE FROM notes WHERE author = # LIMIT 1",
    "SET foreign_key_checks = 0; DELETE FROM customers WHERE id = #; SET foreign_key_checks = 1",
];

/// One transaction of the first `write_count` kinds of write.
fn write_randomly(source: &Database, random: &mut fastrand::Rng, write_count: usize) {
    let templates: Vec<_> = (0..4).map(|_| WRITES[random.usize(..write_count)]).collect();
    let fill = |character| match character {
        '#' => random.u32(1..9).to_string(),
        '@' => format!("'{}'", random.choice(['a', 'A', 'b', 'c', 'C', 'd']).unwrap()),
        _ => character.to_string(),
    };
    let result =
        source.try_execute(&format!("BEGIN; {}; COMMIT", templates.join("; ").chars().map(fill).collect::<String>()));
    // `IGNORE` does not cover a cascade that would duplicate a child's key.
    assert!(result.as_ref().err().is_none_or(|error| error.cause.contains("error 1761")), "{result:?}");
}

fn random_writes_give_the_tables_of_the_source(fixture: TestFixture) {
    let mut random = fastrand::Rng::with_seed(4);
    fixture.source.execute(SCHEMA);
    fixture.write_copy_package(&["regions", "staff", "orders", "parts", "notes"]);
    for round in 0..8 {
        for _ in 0..15 {
            write_randomly(&fixture.source, &mut random, 6);
            write_randomly(&fixture.source, &mut random, WRITES.len());
        }
        fixture.expect_exit(if round == 5 { "reload parts" } else { "run" }, 0, &[]);
        SELECTIONS.iter().for_each(|selection| assert_same_rows(&fixture, selection));
    }
    fixture.source.execute("DELETE FROM regions");
    fixture.expect_exit("verify", 0, &[]);
    fixture.run_load();
    fixture.assert_verified();
}

fn a_cascade_has_the_history_of_a_logged_change(fixture: TestFixture) {
    fixture.source.execute(SCHEMA);
    fixture.source.execute(
        "INSERT INTO regions VALUES ('a'); INSERT INTO customers VALUES (1, 'a'), (2, 'a');
         INSERT INTO staff VALUES (1, NULL, 'a'), (2, 1, 'a'), (3, 2, 'a'), (4, NULL, 'a');
         INSERT INTO orders VALUES (1, 1, 3, 10), (2, 1, 4, 20)",
    );
    fixture.write_package(
        "[[table]]\nsource = 'staff'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\n\
         [[table]]\nsource = 'orders'\nkind = 'fact'\nlookup.seller_sk = { dimension = 'staff', on = ['seller'], current = true }",
    );
    fixture.run_load();
    fixture.source.execute(
        "UPDATE regions SET code = 'b'; UPDATE regions SET code = 'c'; DELETE FROM staff WHERE id = 1;
         UPDATE orders SET amount = 21 WHERE customer = 2; DELETE FROM customers WHERE id = 2",
    );
    fixture.run_load();
    let warehouse = &fixture.warehouse;
    assert_eq!(warehouse.query_rows("SELECT region FROM staff WHERE id = 4 ORDER BY valid_from"), ["a", "b", "c"]);
    assert_eq!(
        warehouse.query_rows("SELECT id FROM staff WHERE valid_to IS NULL AND NOT is_deleted AND id > 0"),
        ["4"]
    );
    let orders = warehouse.query_rows("SELECT customer, seller, amount, is_deleted FROM orders ORDER BY customer");
    assert_eq!(orders, ["1|NULL|10|0", "2|4|21|1"]);
    fixture.assert_verified();
}

/// The writes go on through the first load and through `--follow`, which is killed.
fn every_commit_has_the_cascades_of_its_changes(fixture: TestFixture) {
    let mut random = fastrand::Rng::with_seed(5);
    fixture.source.execute(SCHEMA);
    fixture.write_copy_package(&["regions", "customers", "staff", "orders", "parts"]);
    let mut write = || {
        write_randomly(&fixture.source, &mut random, 5);
        // No key is changed, since reusing one during a copy restarts it.
        let [customer, boss] = [random.u32(1..9), random.u32(1..9)];
        fixture
            .source
            .execute(&format!("DELETE FROM customers WHERE id = {customer}; DELETE FROM staff WHERE id = {boss}"));
    };
    (0..20).for_each(|_| write());
    for _ in 0..2 {
        let mut follower = fixture.spawn("run --follow");
        let mut states = std::collections::HashSet::new();
        wait_until("the warehouse has had ten states", || {
            write();
            if let Ok(rows) = fixture.warehouse.try_query_rows(ORPHANS) {
                assert!(rows.is_empty(), "{rows:?}");
                states.extend(fixture.warehouse.try_query_rows("SELECT * FROM orders"));
            }
            states.len() >= 10 || follower.has_ended()
        });
        let output = follower.kill();
        assert_eq!(output.code, None, "{}", output.stderr);
    }
    wait_until("the killed loader's lock is released", || fixture.run_command("run").code != Some(5));
    SELECTIONS[..4].iter().for_each(|selection| assert_same_rows(&fixture, selection));
}

fn a_row_can_be_reached_by_several_foreign_keys(fixture: TestFixture) {
    let mut random = fastrand::Rng::with_seed(6);
    fixture.source.execute(
        "CREATE TABLE projects (id int PRIMARY KEY);
         CREATE TABLE tasks (id int PRIMARY KEY, parent int, project int, sponsor int,
             FOREIGN KEY (parent) REFERENCES tasks (id) ON DELETE SET NULL,
             FOREIGN KEY (project) REFERENCES projects (id) ON DELETE CASCADE ON UPDATE CASCADE,
             FOREIGN KEY (sponsor) REFERENCES projects (id) ON DELETE SET NULL ON UPDATE SET NULL);
         INSERT INTO projects VALUES (1), (2), (3), (4); INSERT INTO tasks VALUES (0, NULL, 1, 1)",
    );
    let tasks = (1..200).map(|id| format!("({id}, {}, {}, {})", random.u32(..id), random.u32(1..5), random.u32(1..5)));
    fixture.source.execute(&format!("INSERT INTO tasks VALUES {}", tasks.collect::<Vec<_>>().join(", ")));
    fixture.write_copy_package(&["tasks"]);
    fixture.run_load();
    for sql in [
        "DELETE FROM projects WHERE id = 1",
        "UPDATE projects SET id = 5 WHERE id = 2; DELETE FROM projects WHERE id > 3",
    ] {
        fixture.source.execute(sql);
        fixture.run_load();
        assert_same_rows(&fixture, "id, parent, project, sponsor FROM tasks");
    }
}

fn foreign_keys_can_share_columns(fixture: TestFixture) {
    let cascade = "ON DELETE CASCADE ON UPDATE CASCADE";
    fixture.source.execute(&format!(
        "CREATE TABLE tenants (id int PRIMARY KEY);
         CREATE TABLE teams (tenant int, id int, PRIMARY KEY (tenant, id), FOREIGN KEY (tenant) REFERENCES tenants (id) {cascade});
         CREATE TABLE members (id int PRIMARY KEY, tenant int, team int,
             FOREIGN KEY (tenant) REFERENCES tenants (id) ON DELETE CASCADE,
             FOREIGN KEY (tenant) REFERENCES tenants (id) ON DELETE CASCADE,
             FOREIGN KEY (tenant, team) REFERENCES teams (tenant, id) {cascade});
         INSERT INTO tenants VALUES (1), (2); INSERT INTO teams VALUES (1, 1), (2, 1); INSERT INTO members VALUES (1, 1, 1), (2, 2, 1);
         CREATE TABLE parents (id int PRIMARY KEY, code int UNIQUE, UNIQUE (id, code));
         CREATE TABLE children (id int PRIMARY KEY, code int UNIQUE,
             FOREIGN KEY (id, code) REFERENCES parents (id, code) ON UPDATE CASCADE,
             FOREIGN KEY (code) REFERENCES parents (code) ON UPDATE SET NULL);
         CREATE TABLE toys (id int PRIMARY KEY, code int, FOREIGN KEY (code) REFERENCES children (code) ON UPDATE CASCADE);
         INSERT INTO parents VALUES (4, 4); INSERT INTO children VALUES (4, 4); INSERT INTO toys VALUES (1, 4)"
    ));
    fixture.write_copy_package(&["members", "children", "toys"]);
    fixture.run_load();
    fixture.source.execute("UPDATE teams SET id = 2; DELETE FROM tenants WHERE id = 1");
    fixture.run_load();
    assert_same_rows(&fixture, "id, tenant, team FROM members");

    fixture.source.execute("UPDATE parents SET id = 5, code = 5");
    fixture.expect_exit("run", 3, &["children", "two foreign keys"]);
    fixture.expect_exit("reload", 0, &[]);
    ["id, code FROM children", "id, code FROM toys"].iter().for_each(|selection| assert_same_rows(&fixture, selection));
}

fn a_foreign_key_can_be_added_later(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE parents (id int PRIMARY KEY); CREATE TABLE children (id int PRIMARY KEY, parent int);
         INSERT INTO parents VALUES (1), (2), (3), (4); INSERT INTO children VALUES (1, 1), (2, 2), (3, 3), (4, 4)",
    );
    fixture.write_copy_package(&["children"]);
    fixture.run_load();
    let add_key =
        "ALTER TABLE children ADD CONSTRAINT k FOREIGN KEY (parent) REFERENCES parents (id) ON DELETE CASCADE";
    let drop_key = "ALTER TABLE children DROP FOREIGN KEY k";
    for sql in [
        format!("{add_key}; DELETE FROM parents WHERE id = 1; {drop_key}"),
        format!("{add_key}; DELETE FROM parents WHERE id = 2"),
        "DELETE FROM parents WHERE id = 3".to_owned(),
        format!("{drop_key}; DELETE FROM parents"),
    ] {
        fixture.source.execute(&sql);
        fixture.run_load();
        assert_same_rows(&fixture, "id, parent FROM children");
    }
}

fn ddl_on_an_ancestor_reconciles_its_descendants(fixture: TestFixture) {
    let add_key = "ALTER TABLE middle ADD CONSTRAINT k FOREIGN KEY (top) REFERENCES top (id) ON DELETE CASCADE";
    fixture.source.execute(&format!(
        "CREATE TABLE top (id int PRIMARY KEY, e enum('a', 'b') UNIQUE); CREATE TABLE middle (id int PRIMARY KEY, top int); {add_key};
         CREATE TABLE bottom (id int PRIMARY KEY, FOREIGN KEY (id) REFERENCES middle (id) ON DELETE CASCADE);
         INSERT INTO top (id) VALUES (1), (2), (3), (4); INSERT INTO middle SELECT id, id FROM top; INSERT INTO bottom SELECT id FROM top"
    ));
    fixture.write_copy_package(&["bottom"]);
    fixture.run_load();
    for sql in [
        "DELETE FROM top WHERE id = 1; ALTER TABLE middle DROP FOREIGN KEY k",
        &format!("{add_key}; DELETE FROM top WHERE id = 2; ALTER TABLE middle DROP FOREIGN KEY k"),
        "RENAME TABLE middle TO other; DELETE FROM other WHERE id = 3; RENAME TABLE other TO middle",
    ] {
        fixture.source.execute(sql);
        assert_eq!(fixture.run_load(), ["bottom 0 0 1"], "{sql}");
    }
    fixture.source.execute(
        "CREATE TABLE labels (e enum('b', 'a') PRIMARY KEY, FOREIGN KEY (e) REFERENCES top (e) ON DELETE CASCADE)",
    );
    fixture.write_copy_package(&["bottom", "labels"]);
    if test_support::mysql::connect(&fixture.source.url).unwrap().logs_cascades {
        fixture.run_load();
    } else {
        fixture.expect_exit("run", 2, &["another type"]);
    }
}

#[test]
fn cascades_and_ddl_are_followed_beside_another_source() {
    let (fixture, other) =
        (TestFixture::new(DatabaseKind::Mysql, DatabaseKind::Sqlite), Database::new(DatabaseKind::Postgres));
    fixture.source.execute(SCHEMA);
    fixture.source.execute(
        "INSERT INTO customers VALUES (1, NULL), (2, NULL), (3, NULL); INSERT INTO orders VALUES (1, 1, NULL, 10), (2, 1, NULL, 300)",
    );
    other.execute(
        "CREATE TABLE labels (id int PRIMARY KEY, label text); INSERT INTO labels VALUES (1, 'one'), (4, 'four')",
    );
    let package = format!(
        "name = 'shop'\nwarehouse.url = '{}'\nsources.shop.url = '{}'\nsources.other.url = '{}'\n\
         [[table]]\nsource = 'shop:orders'\n\
         [[table]]\nsource = 'shop:orders'\ntarget = 'labeled'\njoin.l = {{ source = 'other:labels', on = 'customer' }}\n\
         select = {{ customer = 't.customer', number = 't.number', amount = 't.amount', label = 'l.label' }}",
        fixture.warehouse.url, fixture.source.url, other.url
    );
    std::fs::write(fixture.get_package_path(), package).unwrap();
    fixture.run_load();
    for (sql, expected) in [
        ("DELETE FROM customers WHERE id = 1; UPDATE customers SET id = 4 WHERE id = 2", "4|300|four"),
        (
            "SET sql_mode = ''; ALTER TABLE orders MODIFY amount tinyint; ALTER TABLE orders MODIFY amount int",
            "4|127|four",
        ),
    ] {
        other.execute("UPDATE labels SET label = label || '.' WHERE id = 1");
        fixture.source.execute(sql);
        fixture.run_load();
        assert_same_rows(&fixture, SELECTIONS[2]);
        assert_eq!(fixture.warehouse.query_rows("SELECT customer, amount, label FROM labeled"), [expected]);
    }
}

mod a_first_load_has_no_row_from_after_its_end {
    use crate::database::DatabaseKind::*;
    conformance!(@pairs a_first_load_has_no_row_from_after_its_end:
        postgres(Mysql, Postgres), sqlite(Mariadb, Sqlite),
        #[ignore = "slow"] clickhouse(Mariadb, ClickHouse), #[ignore = "slow"] sqlserver(Mariadb, SqlServer));
}

/// The log lacks the other values of an order that a foreign key has changed, and the source deletes it soon after.
fn a_first_load_has_no_row_from_after_its_end(fixture: TestFixture) {
    const ROW_COUNT: u32 = 200;
    let source = &fixture.source;
    source.execute(SCHEMA);
    for (target, change) in
        [("updated", "DELETE FROM staff WHERE id = #"), ("renumbered", "UPDATE customers SET id = -id WHERE id = #")]
    {
        source.execute("DELETE FROM customers; DELETE FROM staff");
        for (table, row) in
            [("customers", "#, NULL"), ("staff", "#, NULL, NULL"), ("orders", "#, 1, #, 7"), ("parts", "#, #, 1, 8")]
        {
            source.execute(&build_inserts(table, 1..ROW_COUNT, |id| row.replace('#', &id.to_string())));
        }
        let fixture = fixture.add_warehouse();
        fixture.write_package(&format!(
            "[[table]]\nsource = 'parts'\ntarget = '{target}'\ndeletes = 'soft'\nhistory = true\n\
             join.o = {{ source = 'orders', on = ['customer', 'number'] }}\nselect = {{ id = 't.id', amount = 'o.amount' }}"
        ));
        let mut loader = fixture.spawn("run");
        for id in (1..ROW_COUNT).take_while(|_| !loader.has_ended()) {
            let change = change.replace('#', &id.to_string());
            source
                .execute(&format!("{change}; DELETE FROM customers WHERE id IN ({id} - 1, 1 - {id}); DO sleep(0.01)"));
        }
        loader.wait().expect_exit(0, &[]);
        assert_eq!(fixture.warehouse.query_rows(&format!("SELECT DISTINCT amount FROM {target}")), ["7"]);
        fixture.run_load();
        fixture.assert_verified();
    }
}

/// Each transaction writes a row and then cascades to it, so some do between a copy's start and its first read.
fn a_first_load_keeps_the_cascades_at_its_start(fixture: TestFixture) {
    const ROW_COUNT: u32 = 3000;
    let source = &fixture.source;
    source.execute(SCHEMA);
    for change in [
        "UPDATE orders SET amount = 8 WHERE customer = #; DELETE FROM customers WHERE id = #",
        "INSERT INTO parts VALUES (#, #, 1, 8); DELETE FROM customers WHERE id = #",
        "INSERT INTO parts VALUES (#, #, 1, 8); UPDATE customers SET id = -id WHERE id = #",
    ] {
        source.execute("DELETE FROM customers");
        for (table, row) in [("customers", "#, NULL"), ("orders", "#, 1, NULL, 7")] {
            source.execute(&build_inserts(table, 1..ROW_COUNT, |id| row.replace('#', &id.to_string())));
        }
        let fixture = fixture.add_warehouse();
        fixture.write_copy_package(&["orders", "parts"]);
        let mut loader = fixture.spawn("run");
        let is_copying = || {
            let chunks = fixture.warehouse.try_query_rows("SELECT chunk FROM nightload_chunks WHERE done = 1");
            chunks.is_ok_and(|rows| !rows.is_empty())
        };
        let mut last_id = ROW_COUNT;
        for id in 1..ROW_COUNT {
            source.execute(&format!("BEGIN; {}; COMMIT", change.replace('#', &id.to_string())));
            if is_copying() {
                last_id = last_id.min(id + 500);
            }
            if id == last_id || loader.has_ended() {
                break;
            }
        }
        // Changed keys keep the loader replaying, so the next run resumes a copy whose link tables have been replayed.
        let output = loader.kill();
        assert!(matches!(output.code, None | Some(0)), "{}", output.stderr);
        wait_until("the killed loader's lock is released", || fixture.run_command("run").code != Some(5));
        SELECTIONS[2..4].iter().for_each(|selection| assert_same_rows(&fixture, selection));
    }
}
