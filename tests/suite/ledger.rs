//! A workload whose transactions keep several totals equal, so a lost, duplicated or partly visible one is detected.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use nightload_core::Result;

use crate::database::{Database, DatabaseKind};
use crate::fixture::{TestFixture, build_inserts};

const CUSTOMERS: u32 = 20;

pub struct Ledger<'a> {
    pub fixture: &'a TestFixture,
    next_order: AtomicU32,
    seed: u64,
}

impl<'a> Ledger<'a> {
    /// Fills the source and writes the package file. `books` has one row, which each transaction changes once.
    pub fn new(fixture: &'a TestFixture, orders: u32, seed: u64) -> Self {
        fixture.source.execute(&format!(
            "CREATE TABLE books (id int PRIMARY KEY, entry int, total int); INSERT INTO books VALUES (1, 0, {});
             CREATE TABLE customers (id int PRIMARY KEY, entry int); {}
             CREATE TABLE orders (id int PRIMARY KEY, customer int, entry int, total int); {}
             CREATE TABLE lines (order_id int, line int, amount int, PRIMARY KEY (order_id, line)); {}",
            orders * 3,
            build_inserts("customers", 0..CUSTOMERS, |id| format!("{id}, 0")),
            build_inserts("orders", 0..orders, |id| format!("{id}, {}, 0, 3", id % CUSTOMERS)),
            build_inserts("lines", 0..orders * 2, |index| format!("{}, {}, {}", index / 2, index % 2, index % 2 + 1)),
        ));
        let ledger = Self { fixture, next_order: orders.into(), seed };
        ledger.write_package(fixture);
        ledger
    }

    /// Writes the package file of `fixture`, which has the same source.
    pub fn write_package(&self, fixture: &TestFixture) {
        fixture.write_package(
            "memory = '256KiB'\n[[table]]\nsource = 'books'\nkind = 'dimension'\nhistory = true\n\
             [[table]]\nsource = 'customers'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\n\
             [[table]]\nsource = 'orders'\nkind = 'fact'\n\
             lookup.customer_sk = { dimension = 'customers', on = ['customer'], current = true }\n\
             [[table]]\nsource = 'lines'\n",
        );
    }

    /// One transaction: a new order, a cancelled one and a changed customer. Some orders name an unknown customer.
    pub fn post_transaction(&self) -> Result<()> {
        let id = self.next_order.fetch_add(1, SeqCst);
        let mut random = fastrand::Rng::with_seed(self.seed << 32 | u64::from(id));
        let [buyer, changed, amount, cancelled] = [CUSTOMERS + 3, CUSTOMERS, 9, id].map(|limit| random.u32(..limit));
        self.fixture.source.try_execute(&format!(
            "{{begin}};
             INSERT INTO orders SELECT {id}, {buyer}, entry + 1, {amount} + 1 FROM books;
             UPDATE books SET entry = entry + 1,
                 total = total + {amount} + 1 - COALESCE((SELECT total FROM orders WHERE id = {cancelled}), 0);
             DELETE FROM lines WHERE order_id = {cancelled};
             UPDATE customers SET entry = {id} WHERE id = {changed};
             DELETE FROM orders WHERE id = {cancelled};
             INSERT INTO lines VALUES ({id}, 0, 1), ({id}, 1, {amount});
             COMMIT"
        ))
    }

    /// Runs `work` while one thread posts and another reads the warehouse. Both tolerate a server that is down.
    pub fn run_under_load<T>(&self, work: impl FnOnce() -> T) -> T {
        struct StopGuard<'a>(&'a AtomicBool);
        impl Drop for StopGuard<'_> {
            fn drop(&mut self) {
                self.0.store(true, SeqCst);
            }
        }
        let is_finished = AtomicBool::new(false);
        // The writer must not outrun the loader, and each statement is slow in ClickHouse.
        let pause =
            Duration::from_millis(if self.fixture.warehouse.kind == DatabaseKind::ClickHouse { 200 } else { 15 });
        let repeat = |step: &dyn Fn() -> bool| {
            let rounds = std::iter::repeat_with(|| std::thread::sleep(pause));
            rounds.take_while(|()| !is_finished.load(SeqCst)).filter(|()| step()).count()
        };
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| repeat(&|| self.post_transaction().is_ok()));
            let reader = scope.spawn(|| repeat(&|| check_balance(&self.fixture.warehouse).is_ok()));
            let done = {
                let _stop_guard = StopGuard(&is_finished);
                work()
            };
            assert!(writer.join().unwrap() > 0 && reader.join().unwrap() > 0, "nothing was written, or nothing read");
            done
        })
    }

    /// `fixture` equals the source, and has each transaction since its first load exactly once.
    #[track_caller]
    pub fn assert_consistent(&self, fixture: &TestFixture) {
        fixture.assert_verified();
        check_balance(&fixture.warehouse).unwrap();
        let number = |database: &Database, sql: &str| database.query_value(sql).parse::<u32>().unwrap();
        let first = number(&fixture.warehouse, "SELECT MIN(entry) FROM books");
        let last = number(&fixture.source, "SELECT entry FROM books");
        let entries: Vec<_> = (first..=last).map(|entry| entry.to_string()).collect();
        assert_eq!(fixture.warehouse.query_rows("SELECT entry FROM books ORDER BY valid_from"), entries);
        assert_eq!(
            fixture.warehouse.query_rows(&format!("SELECT entry FROM orders WHERE entry > {first} ORDER BY 1")),
            entries[1..]
        );
        let versions = number(&fixture.warehouse, "SELECT COUNT(*) FROM customers WHERE is_inferred = {false}");
        assert_eq!(versions, CUSTOMERS + last - first);
    }
}

/// Panics if one query of the warehouse shows part of a source transaction; fails if it cannot be read.
pub fn check_balance(warehouse: &Database) -> Result<()> {
    let totals = warehouse.try_query_rows(
        "SELECT (SELECT SUM(total) FROM books WHERE is_current = {true}),
                (SELECT SUM(total) FROM orders WHERE is_deleted = {false}), (SELECT SUM(amount) FROM lines),
                (SELECT MAX(entry) FROM books) - (SELECT MAX(entry) FROM orders WHERE is_deleted = {false}),
                (SELECT COUNT(*) FROM orders WHERE is_deleted = {false} AND COALESCE(customer_sk, -1) NOT IN (
                     SELECT sk FROM customers WHERE is_current = {true}))",
    )?;
    let total: u32 = totals[0].split('|').next().unwrap().parse().expect("a reader saw an empty table");
    assert_eq!(totals, [format!("{total}|{total}|{total}|0|0")], "a reader saw part of a transaction");
    Ok(())
}
