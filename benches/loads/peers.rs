//! Times loaders in alternating rounds. Each turn starts from a fresh copy of the shop and an empty warehouse.

use std::fmt::Write;

use crate::contender::{Contender, Loader};
use crate::environment::Environment;
use crate::report::Report;

const FIRST_LOAD: &str = "First load";
const DAY: &str = "One day";
const CORRECTION: &str = "Mass correction";

/// At most 15% longer than the bare statements.
const NEAR_FLOOR: f64 = 1.0 / 1.15;

/// The work, who does it, who it is compared with, and the least acceptable ratio of their speeds.
const TARGETS: [(&str, Loader, Loader, f64); 9] = [
    (DAY, Loader::Star, Loader::Native, 1.0),
    (FIRST_LOAD, Loader::Star, Loader::Plain, 0.5),
    (FIRST_LOAD, Loader::Star, Loader::StarPipe, NEAR_FLOOR),
    (DAY, Loader::Plain, Loader::Native, 2.5),
    (DAY, Loader::Plain, Loader::Pipe, NEAR_FLOOR),
    (CORRECTION, Loader::Plain, Loader::Native, 1.5),
    (CORRECTION, Loader::Plain, Loader::Pipe, NEAR_FLOOR),
    (FIRST_LOAD, Loader::Plain, Loader::Native, 1.5),
    (FIRST_LOAD, Loader::Plain, Loader::Pipe, 1.0),
];

/// Plain copies and a star schema beside PostgreSQL's own means, followed by the targets for those times.
pub fn measure_native(environment: &Environment) -> String {
    let report =
        measure_loaders(environment, &[Loader::Plain, Loader::Native, Loader::Pipe, Loader::Star, Loader::StarPipe]);
    let mut table = format!("{report}\n| Work | Loader | Seconds | Beside | Seconds | Speed | Target |\n");
    table += "|---|---|---:|---|---:|---:|---:|\n";
    for (work, loader, baseline, target) in TARGETS {
        let (name, baseline_name) = (loader.get_name(), baseline.get_name());
        let medians = report.find_median(work, name).zip(report.find_median(work, baseline_name));
        let Some((seconds, baseline_seconds)) = medians else { continue };
        let speed = baseline_seconds / seconds;
        writeln!(
            table,
            "| {work} | {name} | {seconds:.2} | {baseline_name} | {baseline_seconds:.2} | {speed:.2}× | {target:.2}× |"
        )
        .unwrap();
    }
    table
}

pub fn measure_peers(environment: &Environment) -> Report {
    measure_loaders(environment, &[Loader::Plain, Loader::Staged, Loader::Ingestr])
}

fn measure_loaders(environment: &Environment, loaders: &[Loader]) -> Report {
    let mut report = Report::default();
    let template = environment.create_shop_database(environment.options.scale.into());
    let mut loaders = loaders.to_vec();
    loaders.retain(|loader| environment.is_selected(loader.get_name()));
    warm_up_servers(environment, &template);
    for _ in 0..environment.options.rounds {
        for loader in &loaders {
            let shop = environment.recreate_source_from(&template);
            measure_turn(environment, *loader, &shop, &mut report);
        }
        // A turn can be slowed by what the one before it has left to the disk, so each gets another predecessor.
        loaders.reverse();
    }
    report
}

/// The first large load on new servers also pays for their buffers and log files, which later ones reuse.
fn warm_up_servers(environment: &Environment, template: &str) {
    let shop = environment.recreate_source_from(template);
    let contender = Contender::new(environment, Loader::Star, &shop);
    contender.first_load();
    contender.tear_down();
}

fn measure_turn(environment: &Environment, loader: Loader, shop: &str, report: &mut Report) {
    let contender = Contender::new(environment, loader, shop);
    let first_load = contender.first_load();
    // The staged reload starts from the pipe's tables.
    if loader != Loader::Staged {
        report.add(FIRST_LOAD, loader.get_name(), first_load);
    }
    let backlogs: &[_] = match loader {
        Loader::StarPipe => &[],
        // A full reload takes as long whatever has changed.
        Loader::Star | Loader::Staged => &[("day", DAY)],
        Loader::Plain | Loader::Native | Loader::Pipe | Loader::Ingestr => &[("day", DAY), ("correction", CORRECTION)],
    };
    for (script, work) in backlogs {
        environment.run_workload_script(shop, script, environment.options.scale.into(), 1);
        report.add(work, loader.get_name(), contender.catch_up());
    }
    contender.assert_loaded();
    contender.tear_down();
}
