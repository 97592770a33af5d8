//! Sums and averages that are kept without reading their group.

/// How to compute `sum` and `avg` from totals that move by deltas.
#[derive(Debug, Clone)]
pub struct ExactSum {
    /// SQL over `{value}`. The totals `{0}`, `{1}` and so on are the sums of these terms, with 0 for NULL.
    pub terms: Vec<String>,
    /// SQL over the totals and `{count}`, which is the number of values that are not NULL, and is positive.
    pub sum: String,
    /// Like `sum`.
    pub average: String,
}

impl ExactSum {
    /// For a sum that is the total of its only `term`.
    pub fn from_term(term: &str, average: &str) -> Self {
        Self { terms: vec![term.to_owned()], sum: "{0}".to_owned(), average: average.to_owned() }
    }
}
