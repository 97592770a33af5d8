//! The UTC offsets of a time zone, for warehouses that do not know time zones or may have other rules for them.

use super::Expr;

/// The periods of local time between the changes of a zone's clocks.
#[derive(Debug)]
pub struct ZoneOffsets {
    /// In ascending order: the literal at which a period ends, and the seconds to add to a local time before it.
    pub periods: Vec<(Expr, i64)>,
    /// The seconds to add to a local time after the last period.
    pub last_offset: i64,
}

impl ZoneOffsets {
    /// The seconds to add to `local_time`, with one branch for each period.
    pub fn build_case(&self, local_time: &Expr) -> Expr {
        let branches = self.periods.iter().map(|(end, offset)| (local_time.clone().lt(end.clone()), (*offset).into()));
        Expr::case(branches, self.last_offset)
    }
}
