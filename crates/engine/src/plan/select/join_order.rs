//! The order in which the scans of a join are visited, and the indexes that this needs.
//!
//! Invariant: a path from a scan to the anchor follows only equalities that hold wherever a row of that scan can affect
//! the result, so it finds every affected row of the anchor.

use std::cmp::Reverse;

use super::block::{Condition, Equality, JoinPlan, ScanColumn};

/// One scan, and the equalities that join it to those before it. Without any, it is a cross join.
pub struct JoinStep<'a> {
    pub scan: usize,
    pub equalities: Vec<&'a Equality>,
}

impl Equality {
    /// The column of `scan`, and the other one.
    pub fn orient(&self, scan: usize) -> Option<(&ScanColumn, &ScanColumn)> {
        let [left, right] = &self.sides;
        [(left, right), (right, left)].into_iter().find(|(own, _)| own.scan == scan)
    }
}

impl JoinStep<'_> {
    fn list_sides(&self) -> impl Iterator<Item = (&ScanColumn, &ScanColumn)> {
        self.equalities.iter().filter_map(|equality| equality.orient(self.scan))
    }
}

fn list_equalities(conditions: &[Condition]) -> impl Iterator<Item = &Equality> {
    conditions
        .iter()
        .filter_map(|condition| if let Condition::Equal(equality) = condition { Some(equality) } else { None })
}

impl JoinPlan {
    pub fn is_inner(&self, scan: usize) -> bool {
        self.scans[scan].on.is_none()
    }

    pub fn has_left_scan(&self) -> bool {
        self.scans.iter().any(|scan| scan.on.is_some())
    }

    fn list_inner_scans(&self) -> impl Iterator<Item = usize> {
        (0..self.scans.len()).filter(|scan| self.is_inner(*scan))
    }

    fn is_single_row(&self, scan: usize) -> bool {
        self.scans[scan].key.as_ref().is_some_and(Vec::is_empty)
    }

    /// Whether `equality`, one of the filters, is between two inner scans. A step then applies it.
    pub fn is_inner_equality(&self, equality: &Equality) -> bool {
        equality.sides.iter().all(|side| self.is_inner(side.scan))
    }

    fn covers_key<'c>(&self, scan: usize, columns: impl Iterator<Item = &'c ScanColumn>) -> bool {
        let names: Vec<_> = columns.filter(|column| column.scan == scan).map(|column| &column.name).collect();
        self.scans[scan].key.as_ref().is_some_and(|key| key.iter().all(|name| names.contains(&name)))
    }

    /// 3 for a step to one row, 2 for one from a parent to its children, 1 for another equality, 0 for a cross join.
    fn rate_step(&self, step: &JoinStep<'_>) -> usize {
        let list_others = || step.list_sides().map(|(_, other)| other);
        if step.equalities.is_empty() {
            0
        } else if self.covers_key(step.scan, step.list_sides().map(|(own, _)| own)) {
            3
        } else {
            1 + usize::from(list_others().any(|other| self.covers_key(other.scan, list_others())))
        }
    }

    /// The steps from the inner scan `start` to all other inner scans. Among cross joins, `preferred` is the first.
    fn order_steps(&self, start: usize, preferred: usize) -> Vec<JoinStep<'_>> {
        let mut visited = vec![start];
        let mut steps = Vec::new();
        loop {
            let build_step = |scan: usize| {
                let is_usable = |equality: &&Equality| {
                    equality.orient(scan).is_some_and(|(_, other)| visited.contains(&other.scan))
                };
                JoinStep { scan, equalities: list_equalities(&self.filters).filter(is_usable).collect() }
            };
            let candidates = self.list_inner_scans().filter(|scan| !visited.contains(scan)).map(build_step);
            let best = candidates.min_by_key(|step| (Reverse(self.rate_step(step)), step.scan != preferred));
            let Some(step) = best else { return steps };
            visited.push(step.scan);
            steps.push(step);
        }
    }

    /// The steps from the inner scan `start` to all other inner scans.
    pub fn order_inner_scans(&self, start: usize) -> Vec<JoinStep<'_>> {
        self.order_steps(start, self.find_anchor())
    }

    /// The inner scan whose rows each have the fewest rows of the result.
    pub fn find_anchor(&self) -> usize {
        let rate_anchor = |scan: &usize| {
            let rating: usize = self.order_steps(*scan, *scan).iter().map(|step| self.rate_step(step)).sum();
            (self.is_single_row(*scan), Reverse(rating))
        };
        self.list_inner_scans().min_by_key(rate_anchor).unwrap_or_default()
    }

    /// The step from the right side of a left join to the scan on its left with which it has the most equalities.
    fn find_parent_step(&self, scan: usize) -> Option<JoinStep<'_>> {
        let conditions = self.scans[scan].on.as_deref()?;
        let build_step = |parent: usize| {
            // A row that a left join has padded with NULL cannot be found in its table.
            let is_usable = |equality: &&Equality| {
                equality.orient(scan).is_some_and(|(_, other)| other.scan == parent)
                    && (self.is_inner(parent) || !equality.is_null_safe)
            };
            JoinStep { scan: parent, equalities: list_equalities(conditions).filter(is_usable).collect() }
        };
        let parents = (0..self.scans.len()).filter(|parent| *parent < scan || self.is_inner(*parent));
        let steps = parents.map(build_step).filter(|step| !step.equalities.is_empty());
        steps.min_by_key(|step| Reverse((self.rate_step(step), step.equalities.len())))
    }

    /// The steps from a changed row of `scan` to the rows of the anchor that it can affect.
    pub fn find_path_to_anchor(&self, mut scan: usize) -> Vec<JoinStep<'_>> {
        let mut path = Vec::new();
        while let Some(step) = self.find_parent_step(scan) {
            scan = step.scan;
            path.push(step);
        }
        let mut needed_scans = vec![self.find_anchor()];
        let mut inner_steps = Vec::new();
        for step in self.order_inner_scans(scan).into_iter().rev() {
            if needed_scans.contains(&step.scan) {
                needed_scans.extend(step.list_sides().map(|(_, other)| other.scan));
                inner_steps.push(step);
            }
        }
        path.extend(inner_steps.into_iter().rev());
        path
    }

    /// The scans that no equality joins to the anchor, other than inner scans of at most one row.
    pub(super) fn list_disconnected_scans(&self) -> Vec<usize> {
        let steps = self.order_inner_scans(self.find_anchor());
        let after_cross_join = steps.iter().skip_while(|step| !step.equalities.is_empty()).map(|step| step.scan);
        let left_scans = (0..self.scans.len()).filter(|scan| !self.is_inner(*scan));
        let orphans = left_scans.filter(|scan| self.find_parent_step(*scan).is_none());
        after_cross_join.filter(|scan| !self.is_single_row(*scan)).chain(orphans).collect()
    }

    /// Each input that a step seeks in, with the columns that it seeks by and whether each comparison is null-safe.
    pub fn list_seeks(&self) -> Vec<(usize, Vec<(&str, bool)>)> {
        let mut steps = Vec::new();
        for (scan, plan) in self.scans.iter().enumerate() {
            match &plan.on {
                None => steps.extend(self.order_inner_scans(scan)),
                Some(conditions) => {
                    steps.push(JoinStep { scan, equalities: list_equalities(conditions).collect() });
                    steps.extend(self.find_parent_step(scan));
                }
            }
        }
        let mut seeks = Vec::new();
        for step in steps.into_iter().filter(|step| !self.is_single_row(step.scan)) {
            let mut columns = Vec::new();
            for equality in step.equalities {
                let column = equality.orient(step.scan).map(|(own, _)| (own.name.as_str(), equality.is_null_safe));
                columns.extend(column.filter(|column| !columns.contains(column)));
            }
            if !columns.is_empty() {
                seeks.push((self.scans[step.scan].input, columns));
            }
        }
        seeks
    }
}
