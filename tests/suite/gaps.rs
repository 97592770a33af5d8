//! Every way in which a PostgreSQL or SQLite source can lose changes stops the run, and a reload repairs it.

use std::sync::Arc;

use nightload_connectors::REGISTRY;
use nightload_engine::commands::pending::Backlog;
use nightload_engine::config::Package;
use test_support::postgres::Server;

use crate::copies::{load_items_table, query_items};
use crate::database::{Backend, Database, DatabaseKind, FAST_SETTINGS};
use crate::fixture::{TestFixture, wait_until};

/// Loads `items` beside a table that keeps changing, and then has `cause_gap` run.
fn assert_gap(fixture: &TestFixture, cause: &str, cause_gap: impl FnOnce(&str)) {
    fixture.source.execute("CREATE TABLE other (id int PRIMARY KEY)");
    load_items_table(fixture, "deletes = 'soft'\n[[table]]\nsource = 'other'");
    cause_gap(&fixture.warehouse.query_value("SELECT capture FROM nightload_packages"));
    fixture.source.execute("INSERT INTO other VALUES (1); INSERT INTO items (id, name, qty) VALUES (9, 'nine', 90)");
    assert_stops_until_reload(fixture, cause);
}

#[track_caller]
pub fn assert_stops_until_reload(fixture: &TestFixture, cause: &str) {
    let state = || (query_items(fixture), fixture.warehouse.try_query_rows("SELECT * FROM other").ok());
    let before = state();
    for _ in 0..2 {
        fixture.expect_exit("run", 3, &["items", cause, "reload"]);
    }
    assert_eq!(state(), before);
    fixture.run_json("reload items");
    fixture.assert_verified();
    fixture.source.execute("UPDATE items SET qty = 77");
    fixture.run_load();
    fixture.assert_verified();
}

fn assert_gap_after_sql(kind: DatabaseKind, cause: &str, statements: &[&str]) {
    let fixture = TestFixture::new(kind, DatabaseKind::Sqlite);
    assert_gap(&fixture, cause, |capture| {
        statements.iter().for_each(|sql| fixture.source.execute(&sql.replace("{it}", capture)))
    });
}

const UNSEEN: &str = "UPDATE items SET qty = 0 WHERE id = 1; DELETE FROM items WHERE id = 2";
const DROP_SLOT: &str = "SELECT pg_drop_replication_slot('{it}')";

macro_rules! gaps {
    ($kind:ident: $($name:ident: $cause:literal, $statements:expr;)+) => {$(
        #[test]
        fn $name() {
            assert_gap_after_sql(DatabaseKind::$kind, $cause, &$statements);
        }
    )+};
}

gaps! { Postgres:
    a_dropped_slot: "is gone", [UNSEEN, DROP_SLOT];
    a_slot_made_again: "made again", [UNSEEN, DROP_SLOT, "SELECT pg_create_logical_replication_slot('{it}', 'pgoutput')"];
    a_slot_that_someone_advanced: "advanced", [UNSEEN, "SELECT pg_replication_slot_advance('{it}', pg_current_wal_lsn())"];
    a_dropped_publication: "no longer captured", ["DROP PUBLICATION {it}", UNSEEN];
    a_publication_made_again: "made again", ["DROP PUBLICATION {it}", UNSEEN, "CREATE PUBLICATION {it} FOR TABLE items, other"];
    a_table_out_of_the_publication_for_a_while: "out of the publication",
        ["ALTER PUBLICATION {it} DROP TABLE items", UNSEEN, "ALTER PUBLICATION {it} ADD TABLE items"];
    a_publication_without_deletes_for_a_while: "altered", [
        "ALTER PUBLICATION {it} SET (publish = 'insert')",
        UNSEEN,
        "ALTER PUBLICATION {it} SET (publish = 'insert, update, delete, truncate')",
    ];
    a_table_swapped_for_another: "dropped and made again", [
        "CREATE TABLE new (LIKE items INCLUDING ALL); INSERT INTO new VALUES (1, 'new', 0)",
        "ALTER TABLE items RENAME TO old; ALTER TABLE new RENAME TO items",
    ];
    a_replica_identity_without_the_key_for_a_while: "replica identity", [
        "ALTER TABLE items ALTER name SET NOT NULL; CREATE UNIQUE INDEX names ON items (name)",
        "ALTER TABLE items REPLICA IDENTITY USING INDEX names",
        "UPDATE items SET id = 5 WHERE id = 1",
        "ALTER TABLE items REPLICA IDENTITY DEFAULT",
    ];
}

gaps! { Sqlite:
    a_dropped_table_in_sqlite: "made again",
        ["DROP TABLE items; CREATE TABLE items (id int PRIMARY KEY, name varchar(40), qty int)"];
    changes_removed_from_the_change_table: "removed",
        [UNSEEN, "DELETE FROM {it}_changes WHERE id = (SELECT max(id) - 1 FROM {it}_changes)"];
    an_emptied_change_table: "lacks the last loaded change", [UNSEEN, "DELETE FROM {it}_changes"];
}

/// What SQLite's manual advises for a migration, and what speeds up a bulk load.
#[test]
fn triggers_that_were_dropped_and_put_back() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    assert_gap(&fixture, "no longer captured", |_| {
        let of_each = |sql: &str| {
            fixture.source.query_value(&format!("SELECT {sql} || ';' FROM sqlite_schema WHERE type = 'trigger'"))
        };
        fixture.source.execute(&format!("{} {UNSEEN}; {} VACUUM", of_each("'DROP TRIGGER ' || name"), of_each("sql")));
    });
}

fn get_database_path(database: &Database) -> std::path::PathBuf {
    let Backend::Sqlite(directory) = &database.backend else { panic!("not a file") };
    directory.path().join("data.db")
}

/// Returns what restores the database to its present state.
fn back_up(database: &Database) -> impl FnOnce() {
    database.execute("PRAGMA wal_checkpoint(TRUNCATE)");
    let (path, bytes) = (get_database_path(database), std::fs::read(get_database_path(database)).unwrap());
    move || {
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)");
        std::fs::write(path, bytes).unwrap();
    }
}

#[test]
fn a_restored_sqlite_source() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    assert_gap(&fixture, "restored", |_| {
        let restore = back_up(&fixture.source);
        fixture.source.execute(UNSEEN);
        fixture.run_load();
        restore();
    });
}

#[test]
fn a_restored_warehouse() {
    for source in [DatabaseKind::Postgres, DatabaseKind::Sqlite] {
        let fixture = TestFixture::new(source, DatabaseKind::Sqlite);
        assert_gap(&fixture, "restored", |_| {
            let restore = back_up(&fixture.warehouse);
            fixture.source.execute(UNSEEN);
            fixture.run_load();
            fixture.run_json("cleanup");
            restore();
        });
    }
}

pub fn start_own_server(settings: &str) -> (Arc<Server>, TestFixture) {
    let server = Arc::new(Server::start(&format!("{FAST_SETTINGS}\n{settings}")));
    let fixture = TestFixture::from_databases(Database::create_on(&server).into(), Database::new(DatabaseKind::Sqlite));
    (server, fixture)
}

pub fn write_unrelated_wal(source: &Database, segments: u32) {
    (0..segments).for_each(|_| source.execute("SELECT pg_logical_emit_message(true, 'other', ''), pg_switch_wal()"));
}

/// A disk snapshot keeps the server's identity, its timeline and the slot.
#[test]
fn a_source_restored_from_a_disk_snapshot() {
    let (server, fixture) = start_own_server("");
    let while_down = |script: &str| {
        server.stop("fast");
        server.run_shell_script(script);
        server.boot();
        wait_until("it answers", || fixture.source.can_read_table("items"));
    };
    assert_gap(&fixture, "restored", |_| {
        while_down("cp -a data saved");
        fixture.source.execute(UNSEEN);
        write_unrelated_wal(&fixture.source, 1);
        fixture.run_load();
        while_down("rm -r data && mv saved data");
        fixture.expect_exit("run", 3, &["log ends at", "restored"]);
        write_unrelated_wal(&fixture.source, 3);
    });
}

#[test]
fn a_slot_that_outgrew_its_limit_after_a_warning() {
    let (_server, fixture) = start_own_server("max_slot_wal_keep_size = '64MB'");
    assert_gap(&fixture, "lost its log", |_| {
        fixture.expect_exit("check", 0, &[]);
        fixture.source.execute(UNSEEN);
        write_unrelated_wal(&fixture.source, 4);
        for command in ["check", "status"] {
            let output_text = fixture.run_command(command);
            assert!(output_text.stdout.contains("remove log that is not loaded"), "{output_text:?}");
        }
        write_unrelated_wal(&fixture.source, 3);
        fixture.source.execute("CHECKPOINT");
        fixture.expect_exit("check", 4, &["lost its log"]);
    });
}

#[test]
fn runs_keep_the_slot_of_a_quiet_table_alive() {
    let (_server, fixture) = start_own_server("max_slot_wal_keep_size = '64MB'");
    load_items_table(&fixture, "");
    for _ in 0..6 {
        write_unrelated_wal(&fixture.source, 2);
        fixture.source.execute("CHECKPOINT");
        assert_eq!(fixture.run_load(), ["items 0 0 0"]);
    }
    fixture.source.execute(UNSEEN);
    assert_eq!(fixture.run_load(), ["items 0 1 1"]);
}

#[test]
fn a_follower_repairs_a_gap_unattended_and_cleanup_leaves_it_alone() {
    let fixture = TestFixture::postgres();
    load_items_table(&fixture, "");
    fixture.edit_package("name = 'shop'", "name = 'shop'\non_gap = 'reload'");
    let (capture, _follower) =
        (fixture.warehouse.query_value("SELECT capture FROM nightload_packages"), fixture.spawn("run --follow"));
    fixture.source.execute(&format!(
        "ALTER PUBLICATION {capture} DROP TABLE items; {UNSEEN}; ALTER PUBLICATION {capture} ADD TABLE items"
    ));
    wait_until("it is mended", || query_items(&fixture) == ["1|one|0", "3|three|NULL"]);
    fixture.source.execute("DELETE FROM items WHERE id = 3");
    wait_until("it follows again", || query_items(&fixture) == ["1|one|0"]);
    fixture.run_json("cleanup");
}

#[test]
fn cleanup_frees_only_what_is_loaded_and_upkeep_is_no_gap() {
    for (kind, maintenance) in [
        (DatabaseKind::Sqlite, ["VACUUM", "ANALYZE"]),
        (DatabaseKind::Postgres, ["VACUUM FULL", "VACUUM FREEZE ANALYZE"]),
    ] {
        let fixture = TestFixture::new(kind, DatabaseKind::Sqlite);
        load_items_table(&fixture, "");
        fixture.source.execute("UPDATE items SET qty = 1");
        // While another command reads a SQLite source, the run leaves its changes to `cleanup`.
        let package = Package::read(&fixture.get_package_path(), REGISTRY).unwrap();
        let reader = Backlog::open(&package, false).unwrap();
        fixture.run_load();
        drop(reader);
        fixture.source.execute(UNSEEN);
        fixture.expect_exit("cleanup", 0, &[if kind == DatabaseKind::Sqlite { "freed 3 " } else { "keeps no log" }]);
        maintenance.iter().for_each(|sql| fixture.source.execute(sql));
        let run = fixture.run_json("run");
        assert_eq!(run["tables"][0]["changes_read"], 2, "{run}");
        fixture.assert_verified();
    }
}
