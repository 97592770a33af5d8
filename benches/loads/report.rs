//! Timings, and their medians as a Markdown table.

use std::fmt;
use std::process::{Command, Stdio};
use std::time::Instant;

use indexmap::IndexMap;

pub struct Timing {
    pub seconds: f64,
    /// The peak of the largest client process, if there is one.
    pub bytes: Option<u64>,
}

/// Runs a command from start to exit, under GNU time for its memory.
pub fn time_command(command: &mut Command) -> Timing {
    let mut measured = Command::new("time");
    measured.args(["-f", "\n%M"]).arg(command.get_program()).args(command.get_args()).stdout(Stdio::null());
    let start = Instant::now();
    let output = measured.output().expect("GNU time is needed");
    let (seconds, log) = (start.elapsed().as_secs_f64(), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{command:?}: {log}");
    Timing { seconds, bytes: log.lines().last().map(|kib| kib.parse::<u64>().unwrap() << 10) }
}

/// Each kind of work has a row for each who did it, and the first of them is the measure of the others.
#[derive(Default)]
pub struct Report(IndexMap<String, IndexMap<String, Vec<Timing>>>);

impl Report {
    pub fn add(&mut self, work: &str, contender: &str, timing: Timing) {
        eprintln!("{work}, {contender}: {:.3} s", timing.seconds);
        self.0.entry(work.into()).or_default().entry(contender.into()).or_default().push(timing);
    }

    pub fn find_median(&self, work: &str, contender: &str) -> Option<f64> {
        self.0.get(work)?.get(contender).map(|timings| compute_median(timings))
    }
}

fn compute_median(timings: &[Timing]) -> f64 {
    let mut seconds: Vec<_> = timings.iter().map(|timing| timing.seconds).collect();
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| Work | | Seconds | Against the first | Peak MiB |\n|---|---|---:|---:|---:|")?;
        for (work, rows) in &self.0 {
            let mut measure = None;
            for (contender, timings) in rows {
                let (median, work) = (compute_median(timings), if measure.is_none() { work } else { "" });
                let peak = timings.iter().filter_map(|timing| timing.bytes).max();
                let peak = peak.map_or(String::new(), |bytes| (bytes >> 20).to_string());
                writeln!(
                    f,
                    "| {work} | {contender} | {median:.3} | {:.2} | {peak} |",
                    median / *measure.get_or_insert(median)
                )?;
            }
        }
        Ok(())
    }
}
