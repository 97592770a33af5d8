//! What `verify` reports about one table. Its JSON is part of the command's output.

use serde::Serialize;

const MAX_SAMPLES_PER_PROBLEM: usize = 5;

#[derive(Debug, Clone, Default, Serialize)]
pub struct Comparison {
    pub target: String,
    pub rows: u64,
    pub missing: u64,
    pub extra: u64,
    pub different: u64,
    /// Violations of the table's own invariants: version chains, flags, and lookups of rows that are not live.
    pub invalid: u64,
    /// Keys that were left out because the source has changed them since the last load.
    pub pending: u64,
    /// Its rows in `nightload_rejects`. The keys that are in quarantine are not compared.
    pub rejected: u64,
    pub samples: Vec<Sample>,
    /// The name by which `reload` knows the table.
    #[serde(skip)]
    pub name: String,
    /// It has no log, so not every change since the last run can be told from a fault.
    #[serde(skip)]
    pub is_polled: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Sample {
    pub problem: &'static str,
    pub key: String,
}

#[derive(Debug, Clone, Copy)]
pub enum Problem {
    Missing,
    Extra,
    Different,
    /// With the name of the violated invariant.
    Invalid(&'static str),
}

impl Comparison {
    pub fn is_equal(&self) -> bool {
        self.missing + self.extra + self.different + self.invalid == 0
    }

    /// Whether one of its sampled keys had the same problem in one of `earlier`.
    pub fn repeats_problem(&self, earlier: &[Self]) -> bool {
        let mut earlier_samples =
            earlier.iter().filter(|table| table.name == self.name).flat_map(|table| &table.samples);
        earlier_samples.any(|sample| self.samples.contains(sample))
    }

    pub(super) fn add_problem(&mut self, problem: Problem, row_count: u64, describe_key: impl FnOnce() -> String) {
        let (total, name) = match problem {
            Problem::Missing => (&mut self.missing, "missing"),
            Problem::Extra => (&mut self.extra, "extra"),
            Problem::Different => (&mut self.different, "different"),
            Problem::Invalid(name) => (&mut self.invalid, name),
        };
        *total += row_count;
        if self.samples.iter().filter(|sample| sample.problem == name).count() < MAX_SAMPLES_PER_PROBLEM {
            self.samples.push(Sample { problem: name, key: describe_key() });
        }
    }
}
