//! A key that changes in every commit costs work linear in its changes.

use nightload_connectors::sqlite::client::Sqlite;
use nightload_core::model::DateTimeValue;
use nightload_core::sql::{JoinHint, Renderer};
use nightload_engine::commands::pending::Backlog;
use nightload_engine::config::Package;
use nightload_engine::sqlgen::StatementBuilder;
use rusqlite::StatementStatus;

use crate::database::{Backend, DatabaseKind};
use crate::fixture::{TestFixture, wait_until};
use crate::query_tables::format_query_table;

/// Linear work grows four times from the first to the second, and quadratic work sixteen times.
const COMMIT_COUNTS: [u32; 2] = [60, 240];
const MAX_GROWTH: u64 = 6;

const SCHEMA: &str = "
    CREATE TABLE accounts (id int PRIMARY KEY, balance int);
    CREATE TABLE cards (id int PRIMARY KEY, account int, uses int);
    CREATE TABLE payments (id int PRIMARY KEY, account int, paid_at timestamptz);
    INSERT INTO accounts SELECT n, 0 FROM generate_series(1, 1000) n;
    INSERT INTO cards SELECT n, n, 0 FROM generate_series(1, 1000) n;
    INSERT INTO payments SELECT -n, n, '2020-01-01' FROM generate_series(2, 1000) n";

const PAYMENT_TABLES: &str = "
[[table]]
source = 'accounts'
kind = 'dimension'
surrogate_key = 'sk'
history = true
[[table]]
source = 'payments'
history = true
join.a = { source = 'accounts', on = 'account', at = 'paid_at' }
select = { id = 't.id', account = 't.account', paid_at = 't.paid_at', balance = 'a.balance' }
lookup.account_sk = { dimension = 'accounts', on = 'account', at = 'paid_at' }
";

/// Each commit updates account 1 and its card, and inserts a payment that is dated just before the commit.
fn commit_payments(fixture: &TestFixture, commit_count: u32) {
    fixture.source.execute(&format!(
        "DO 'BEGIN FOR n IN 1..{commit_count} LOOP
             UPDATE accounts SET balance = n WHERE id = 1;
             UPDATE cards SET uses = n WHERE id = 1;
             INSERT INTO payments VALUES (n, 1, clock_timestamp() - interval ''1 microsecond'');
             COMMIT;
         END LOOP; END'"
    ));
}

fn create_loaded_fixture(warehouse: DatabaseKind, tables: &str) -> TestFixture {
    let fixture = TestFixture::new(DatabaseKind::Postgres, warehouse);
    fixture.source.execute(SCHEMA);
    fixture.write_package(tables);
    fixture.run_load();
    fixture
}

#[track_caller]
fn assert_payments_have_previous_balance(fixture: &TestFixture, commit_count: u32) {
    let matching_count = fixture.warehouse.query_value(
        "SELECT count(*) FROM payments p JOIN accounts a ON a.sk = p.account_sk
         WHERE p.id > 0 AND p.balance = p.id - 1 AND a.balance = p.id - 1",
    );
    assert_eq!(matching_count, commit_count.to_string());
}

/// Evaluates `sql` over the statistics of a PostgreSQL warehouse, to which a session adds its counts when it ends.
pub fn query_statistic(fixture: &TestFixture, sql: &str) -> u64 {
    let other_sessions =
        "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()";
    wait_until("the loader's sessions have reported", || fixture.warehouse.query_rows(other_sessions).is_empty());
    fixture.warehouse.query_value(sql).parse().unwrap()
}

/// The rows and index entries that have been read from permanent tables.
pub fn count_tuple_reads(fixture: &TestFixture) -> u64 {
    query_statistic(
        fixture,
        "SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables) + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)",
    )
}

#[test]
fn postgres_reads_rows_in_proportion_to_the_commits() {
    let card_table = |target: &str, settings: &str| {
        format!(
            "[[table]]\nsource = 'cards'\ntarget = '{target}'\njoin.a = {{ source = 'accounts', on = 'account' }}\n\
             select = {{ id = 't.id', uses = 't.uses', balance = 'a.balance' }}\n{settings}\n"
        )
    };
    let tables = [
        PAYMENT_TABLES.to_owned(),
        card_table("card_history", "history = true\ndeletes = 'soft'"),
        card_table("deleted_cards", "deletes = 'soft'"),
    ];
    let [small, large] = COMMIT_COUNTS.map(|commit_count| {
        let fixture = create_loaded_fixture(DatabaseKind::Postgres, &tables.concat());
        commit_payments(&fixture, commit_count);
        fixture.source.execute("DELETE FROM cards WHERE id = 1");
        let initial_count = count_tuple_reads(&fixture);
        fixture.run_load();
        let read_count = count_tuple_reads(&fixture) - initial_count;

        assert_payments_have_previous_balance(&fixture, commit_count);
        let versions = "SELECT count(*) FROM card_history WHERE id = 1 AND uses = balance AND NOT is_deleted";
        assert_eq!(fixture.warehouse.query_value(versions), (commit_count + 1).to_string());
        let last_values = fixture.warehouse.query_rows("SELECT uses, balance FROM deleted_cards WHERE is_deleted");
        assert_eq!(last_values, [format!("{commit_count}|{commit_count}")]);
        read_count
    });
    assert!(large < small * MAX_GROWTH, "{small} reads grew to {large}");
}

/// The steps of SQLite's virtual machine for joining and looking up every payment.
fn count_evaluation_steps(fixture: &TestFixture) -> u64 {
    let package = Package::read(&fixture.get_package_path(), nightload_connectors::REGISTRY).unwrap();
    let backlog = Backlog::open(&package, false).unwrap();
    let model = &backlog.plan.model;
    let dialect = backlog.session.warehouse_session.store.dialect;
    let index = model.targets.iter().position(|target| target.name.name == "payments").unwrap();
    let builder = StatementBuilder::new(dialect, model, index, 1);
    let joined = builder.build_full_query(builder.target.get_query().unwrap()).unwrap();
    let staged = builder.select_as_staged(&joined, DateTimeValue::now(), JoinHint::Seek);
    let resolved = Renderer(dialect).render_relation(&builder.resolve_lookups(&staged).unwrap().relation).unwrap();

    let Backend::Sqlite(directory) = &fixture.warehouse.backend else { unreachable!() };
    let sqlite = Sqlite::open(&directory.path().join("data.db"), false).unwrap();
    let sql = format!("SELECT sum(balance), sum(account_sk) FROM {resolved} WHERE id > 0");
    let mut statement = sqlite.db.prepare(&sql).unwrap();
    statement.query_row((), |_| Ok(())).unwrap();
    statement.get_status(StatementStatus::VmStep).try_into().unwrap()
}

#[test]
fn sqlite_finds_a_version_without_reading_the_others() {
    let [small, large] = COMMIT_COUNTS.map(|commit_count| {
        let fixture = create_loaded_fixture(DatabaseKind::Sqlite, PAYMENT_TABLES);
        commit_payments(&fixture, commit_count);
        fixture.run_load();
        assert_payments_have_previous_balance(&fixture, commit_count);
        count_evaluation_steps(&fixture)
    });
    assert!(large < small * MAX_GROWTH, "{small} steps grew to {large}");
}

#[test]
fn hard_deletes_evaluate_only_the_end_of_a_batch() {
    let fixture = create_loaded_fixture(
        DatabaseKind::Postgres,
        "[[table]]\nsource = 'cards'\ndeletes = 'hard'\njoin.a = { source = 'accounts', on = 'account' }\n\
         where = 'a.balance >= 0'\nselect = { id = 't.id', uses = 't.uses', balance = 'a.balance' }",
    );
    commit_payments(&fixture, 50);
    fixture.source.execute("INSERT INTO cards VALUES (0, 1, 0)");
    fixture.source.execute("DELETE FROM cards WHERE id = 0; UPDATE accounts SET balance = -1 WHERE id = 2");
    let count_replica_inserts = || {
        let inserts = "SELECT sum(n_tup_ins) FROM pg_stat_user_tables WHERE relname LIKE 'nightload_mirror%'";
        query_statistic(&fixture, inserts)
    };
    let initial_count = count_replica_inserts();
    assert_eq!(fixture.run_load(), ["cards 0 1 1"]);
    assert_eq!(count_replica_inserts() - initial_count, 4, "one version for each changed key");
    assert_eq!(fixture.warehouse.query_rows("SELECT * FROM cards WHERE id <= 2"), ["1|50|50"]);
}

#[test]
fn a_query_that_joins_two_hot_keys_reads_rows_in_proportion_to_the_commits() {
    let query = "SELECT c.id, c.uses, a.balance FROM cards c JOIN accounts a ON a.id = c.account";
    let [small, large] = [600, 2400].map(|commit_count| {
        let table = format_query_table("card_history", query, "history = true");
        let fixture = create_loaded_fixture(DatabaseKind::Postgres, &table);
        commit_payments(&fixture, commit_count);
        let initial_count = count_tuple_reads(&fixture);
        fixture.run_load();
        let versions =
            fixture.warehouse.query_value("SELECT count(*) FROM card_history WHERE id = 1 AND uses = balance");
        assert_eq!(versions, (commit_count + 1).to_string());
        count_tuple_reads(&fixture) - initial_count
    });
    assert!(large < small * MAX_GROWTH, "{small} reads grew to {large}");
}
