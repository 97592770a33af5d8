//! Finds the items that a warehouse refuses, with a number of trials that is logarithmic for each of them.

use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::{Transaction, TransactionMode, Warehouse};
use nightload_core::sql::Statement;
use nightload_core::{Error, ErrorKind, Result};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Search {
    /// The search ends once it has found this many.
    pub max_failure_count: usize,
}

impl Search {
    pub const FIRST_FAILURE: Self = Self { max_failure_count: 1 };
    pub const ALL_FAILURES: Self = Self { max_failure_count: usize::MAX };
}

/// The row counts of a trial, or the `ErrorKind::InvalidData` error that ended it.
pub type Trial = Result<Vec<u64>>;

/// Runs `statements`, which write only to temporary tables, and rolls them back. `warehouse` has no open transaction.
pub fn run_trial(warehouse: &mut dyn Warehouse, statements: &[Statement]) -> Result<Trial> {
    check_cancellation()?;
    // A write transaction would wait for the loader's own in a warehouse that allows one writer.
    let mut transaction = Transaction::begin(warehouse, TransactionMode::Read)?;
    match transaction.execute_statements(statements) {
        Err(error) if error.kind != ErrorKind::InvalidData => Err(error),
        trial => transaction.roll_back().map(|()| trial),
    }
}

/// Returns the failing `items` in order, each with its error. `try_items` returns an error for any slice that has one.
pub fn find_failures<T: Copy>(
    items: &[T],
    search: Search,
    mut try_items: impl FnMut(&[T]) -> Result<Option<Error>>,
) -> Result<Vec<(T, Error)>> {
    let mut failures = Vec::new();
    let mut pending = vec![items];
    while let Some(slice) = pending.pop() {
        if slice.is_empty() {
            continue;
        }
        let Some(error) = try_items(slice)? else { continue };
        if let [item] = slice {
            failures.push((*item, error));
            if failures.len() >= search.max_failure_count {
                break;
            }
        } else {
            let (first_half, second_half) = slice.split_at(slice.len() / 2);
            pending.extend([second_half, first_half]);
        }
    }
    Ok(failures)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bad_items_among_a_million_take_a_logarithmic_number_of_trials() {
        let items: Vec<u32> = (0..1_000_000).collect();
        let mut trial_count = 0;
        let failures = find_failures(&items, Search::ALL_FAILURES, |slice| {
            trial_count += 1;
            let has_bad_item = [17, 999_999].iter().any(|bad_item| slice.binary_search(bad_item).is_ok());
            Ok(has_bad_item.then(|| Error::invalid_data("bad item")))
        });
        let failed_items: Vec<_> = failures.unwrap().into_iter().map(|(item, _)| item).collect();
        assert_eq!(failed_items, [17, 999_999]);
        assert!(trial_count <= 81, "{trial_count} trials");
    }
}
