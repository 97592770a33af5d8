//! `kill -9` and server crashes at random moments, while the source is written and the warehouse is read.
//!
//! The soak is `NIGHTLOAD_TEST_KILLS=1000 cargo test --test suite kill::servers -- --nocapture`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use test_support::postgres::Server;

use crate::database::{Database, DatabaseKind, FAST_SETTINGS};
use crate::fixture::{TestFixture, wait_until};
use crate::ledger::{Ledger, check_balance};

conformance!(a_killed_loader_loses_and_doubles_nothing);

/// A longer soak starts over this often, so that first loads get their share.
const KILLS_PER_FIXTURE: u32 = 25;

/// How often each thing was killed.
type KillCounts = BTreeMap<&'static str, u32>;

pub fn read_env_number(name: &str, default: u32) -> u32 {
    std::env::var(name).map_or(default, |number| number.parse().unwrap())
}

fn a_killed_loader_loses_and_doubles_nothing(fixture: TestFixture) {
    inject_crashes(&fixture, &[], 10, read_env_number("NIGHTLOAD_TEST_SEED", 1).into(), &mut KillCounts::new());
}

#[test]
fn servers_crash_too() {
    let [source, warehouse] = [(); 2].map(|()| Arc::new(Server::start(FAST_SETTINGS)));
    let (kills, seed) = (read_env_number("NIGHTLOAD_TEST_KILLS", 16), read_env_number("NIGHTLOAD_TEST_SEED", 1));
    let mut kill_counts = KillCounts::new();
    for round in 0..kills.div_ceil(KILLS_PER_FIXTURE) {
        let fixture = TestFixture::from_databases(Database::create_on(&source).into(), Database::create_on(&warehouse));
        let servers = [("source", &*source), ("warehouse", &*warehouse)];
        inject_crashes(&fixture, &servers, kills.min(KILLS_PER_FIXTURE), (seed + round).into(), &mut kill_counts);
        println!("verified after {} kills: {kill_counts:?}", kill_counts.values().sum::<u32>());
    }
}

fn inject_crashes(
    fixture: &TestFixture,
    servers: &[(&'static str, &Server)],
    kills: u32,
    seed: u64,
    kill_counts: &mut KillCounts,
) {
    let (ledger, mut random) = (Ledger::new(fixture, 300, seed), fastrand::Rng::with_seed(seed));
    // Follows the length of a run, so that kills fall on all of it however fast the machine is.
    let (mut run_duration, mut max_duration) = (Duration::from_millis(60), Duration::from_secs(2));
    if fixture.warehouse.kind == DatabaseKind::ClickHouse {
        // Its runs are longer, and a loader that only waits for a dead one's lease is not worth killing.
        (run_duration, max_duration) = (run_duration * 10, max_duration * 5);
        fixture.edit_package(&fixture.warehouse.url, &format!("{}?lease=200ms", fixture.warehouse.url));
    }
    ledger.run_under_load(|| {
        let mut remaining_kills = kills;
        let mut is_loaded = false;
        while remaining_kills > 0 {
            if !is_loaded && remaining_kills <= kills / 2 {
                fixture.run_load();
            }
            is_loaded = is_loaded || fixture.warehouse.can_read_table("books");
            let command = if is_loaded { ["run", "run", "run --follow", "reload"][random.usize(..4)] } else { "run" };
            let (mut loader, started) = (fixture.spawn(command), Instant::now());
            let kill_delay = run_duration.mul_f64(0.1 + random.f64());
            while started.elapsed() < kill_delay && !loader.has_ended() {
                std::thread::sleep(Duration::from_millis(1));
            }
            if loader.has_ended() {
                run_duration = started.elapsed();
                loader.wait().expect_exit(0, &[]);
                continue;
            }
            run_duration = run_duration.mul_f64(1.4).min(max_duration);
            let crashed = servers.get(random.usize(..4));
            if let Some((_, server)) = crashed {
                server.stop("immediate");
                server.boot();
                std::thread::sleep(kill_delay);
            }
            let outcome = loader.kill();
            // A server that is down from the start is not waited for.
            let could_not_start = crashed.is_some() && outcome.code == Some(1) && outcome.stderr.contains("connect");
            assert!(matches!(outcome.code, None | Some(0)) || could_not_start, "seed {seed}, {command}: {outcome:?}");
            let killed_command = if is_loaded { command } else { "first load" };
            *kill_counts.entry(crashed.map_or(killed_command, |(name, _)| name)).or_default() += 1;
            remaining_kills -= 1;
            // Uses up sessions that the crash has ended.
            wait_until("both databases answer", || {
                fixture.source.can_read_table("books") && fixture.warehouse.try_query_rows("SELECT 1").is_ok()
            });
        }
        fixture.run_load();
        check_balance(&fixture.warehouse).unwrap();
        fixture.run_json("verify");
    });
    fixture.run_load();
    ledger.assert_consistent(fixture);
}

#[test]
fn every_test_that_the_guarantees_cite_is_there() {
    let page = crate::manual::read_repository_file("docs/guarantees.md");
    let cited: Vec<_> = lazy_regex::regex!(r"`(\w+)::(\w+)`").captures_iter(&page).collect();
    assert!(cited.len() > 10);
    for test in cited {
        let file = crate::manual::read_repository_file(&format!("tests/suite/{}.rs", &test[1]));
        assert!(file.contains(&format!("fn {}(", &test[2])), "{}", &test[0]);
    }
}
