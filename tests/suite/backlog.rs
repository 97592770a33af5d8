//! A PostgreSQL backlog of several slices, whose slot is replaced while the warehouse is still at work.

use crate::copies::query_items;
use crate::fixture::TestFixture;
use crate::gaps::{start_own_server, write_unrelated_wal};

#[test]
fn the_log_is_kept_until_the_commit_and_freed_after_it() {
    let (_server, fixture) = start_own_server("");
    crate::copies::load_items_table(&fixture, "");
    let slot = fixture.warehouse.query_value("SELECT capture FROM nightload_packages");
    let slots =
        || fixture.source.query_rows("SELECT slot_name FROM pg_replication_slots WHERE NOT temporary ORDER BY 1");
    let fail_at_the_last_commit = |qty: u32| {
        fixture.warehouse.execute(&format!("ALTER TABLE items ADD CONSTRAINT small CHECK (qty < {qty})"));
        for step in ["qty + 1", "qty + 1", &qty.to_string()] {
            write_unrelated_wal(&fixture.source, 1);
            fixture.source.execute(&format!("UPDATE items SET qty = {step} WHERE id = 1"));
            fixture.source.execute("CHECKPOINT");
        }
        fixture.expect_exit("run", 2, &["small"]);
        assert_eq!(slots(), [slot.clone(), format!("{slot}_kept")]);
        assert_eq!(fixture.run_json("status")["state"], "failed");
        fixture.warehouse.execute("ALTER TABLE items DROP CONSTRAINT small");
    };

    // The second time, as if the source had crashed between dropping the slot and making it again.
    for (qty, is_slot_gone) in [(100, false), (200, true)] {
        fail_at_the_last_commit(qty);
        if is_slot_gone {
            fixture.source.execute(&format!("SELECT pg_drop_replication_slot('{slot}')"));
        }
        fixture.run_load();
        assert_eq!((query_items(&fixture)[0].clone(), slots()), (format!("1|one|{qty}"), vec![slot.clone()]));
        let is_freed = "SELECT pg_current_wal_lsn() - restart_lsn < 1e6 FROM pg_replication_slots WHERE NOT temporary";
        assert_eq!(fixture.source.query_value(is_freed), "1");
    }
    fail_at_the_last_commit(300);
    fixture.run_json("teardown");
    assert_eq!(slots(), [""; 0]);
}

#[test]
fn a_large_transaction_is_applied_in_two_parts_and_committed_once() {
    let fixture = TestFixture::postgres();
    fixture.source.execute("CREATE TABLE items (id int PRIMARY KEY, n int); INSERT INTO items VALUES (0, 0)");
    fixture.write_package("[[table]]\nsource = 'items'");
    fixture.run_load();
    fixture.source.execute(
        "BEGIN; UPDATE items SET n = 1; INSERT INTO items SELECT n, n FROM generate_series(1, 50000) n;
         DELETE FROM items WHERE id = 1; UPDATE items SET n = 2 WHERE id = 0; COMMIT",
    );
    // In one part, row 0 would be updated once, and row 1 never inserted.
    assert_eq!(fixture.run_load(), ["items 50000 2 1"]);
    let summary = "SELECT count(*), sum(n), count(DISTINCT xmin::text) FROM items";
    assert_eq!(fixture.warehouse.query_value(summary), fixture.source.query_value(summary));
}
