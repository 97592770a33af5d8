//! Connections to PostgreSQL cut at each step of a first load, a run and a reload.
//!
//! A step is one message to either server. It arrives and its reply does not, so one of them is a COMMIT whose outcome
//! the loader never hears. After two cuts in three the loader carries on by itself; after the third it is killed.
//! By default only every few steps are cut; `NIGHTLOAD_TEST_STRIDE=1` cuts each.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use test_support::Shared;
use test_support::postgres::Server;
use test_support::proxy::{Faults, start_proxy};

use crate::database::{Database, FAST_SETTINGS};
use crate::fixture::{TestFixture, wait_until};
use crate::kill::read_env_number;
use crate::ledger::Ledger;

/// Nothing else writes its log or holds up its slots, so the steps are the same each time.
static SERVER: Shared<Arc<Server>> = Shared::new(|| Arc::new(Server::start(FAST_SETTINGS)));

fn create_fixture() -> TestFixture {
    TestFixture::from_databases(Database::create_on(&SERVER).into(), Database::create_on(&SERVER))
}

/// `attempt` gets a function that runs `command` in a fixture with one cut.
fn disconnect_at_each_step(command: &str, stride: u32, mut attempt: impl FnMut(&mut dyn FnMut(&TestFixture))) {
    let (faults, direct) = (Arc::new(Faults::default()), SERVER.url(""));
    let proxied = start_proxy(&direct, &faults, Duration::ZERO);
    let (mut disconnect_count, mut recovery_count, mut is_past_last_step) = (0, 0, false);
    for step in (1..).step_by(read_env_number("NIGHTLOAD_TEST_STRIDE", stride) as usize) {
        attempt(&mut |fixture| {
            let is_fatal = disconnect_count % 3 == 2;
            fixture.edit_package(&direct, &proxied);
            faults.disconnect_at_step(step, true, is_fatal);
            let mut loader = fixture.spawn(command);
            wait_until("it ends", || loader.has_ended() || is_fatal && faults.has_disconnected.load(SeqCst));
            let outcome = loader.kill();
            is_past_last_step = !faults.has_disconnected.load(SeqCst);
            fixture.edit_package(&proxied, &direct);
            // Until both databases have answered once, a lost connection is reported instead.
            let is_early = outcome.code == Some(1) && !outcome.stderr.contains("trying again");
            assert!(matches!(outcome.code, None | Some(0)) || is_early, "step {step}: {outcome:?}");
            (disconnect_count, recovery_count) =
                (disconnect_count + 1, recovery_count + i32::from(outcome.code == Some(0)));
            if outcome.code != Some(0) {
                fixture.run_json(command);
            }
        });
        if is_past_last_step {
            break;
        }
    }
    println!("{command}: {disconnect_count} cuts, of which the loader outlived {recovery_count}");
    assert!(disconnect_count > 8 && recovery_count > disconnect_count / 3, "{recovery_count} of {disconnect_count}");
}

#[test]
fn in_a_first_load() {
    let first = create_fixture();
    let ledger = Ledger::new(&first, 10, 1);
    disconnect_at_each_step("run", 7, |run_with_disconnect| {
        let fixture = TestFixture::from_databases(first.source.clone(), Database::create_on(&SERVER));
        ledger.write_package(&fixture);
        run_with_disconnect(&fixture);
        ledger.post_transaction().unwrap();
        fixture.run_load();
        ledger.assert_consistent(&fixture);
        assert_eq!(
            fixture.warehouse.query_value("SELECT COUNT(*) FROM pg_tables WHERE tablename LIKE 'nightload_work%'"),
            "0"
        );
        fixture.run_json("teardown");
    });
}

fn disconnect_after_first_load(command: &str, stride: u32) {
    let fixture = create_fixture();
    let ledger = Ledger::new(&fixture, 10, 1);
    fixture.run_load();
    disconnect_at_each_step(command, stride, |run_with_disconnect| {
        (0..2).for_each(|_| ledger.post_transaction().unwrap());
        run_with_disconnect(&fixture);
        ledger.assert_consistent(&fixture);
    });
}

#[test]
fn in_a_run() {
    disconnect_after_first_load("run", 2);
}

#[test]
#[ignore = "slow"]
fn in_a_reload() {
    disconnect_after_first_load("reload", 7);
}
