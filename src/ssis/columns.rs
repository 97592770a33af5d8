//! Derives a table's column settings from the values that SSIS writes to it.

use indexmap::IndexMap;

use super::flow::{Action, Operations, Origin, Values, Write, deduplicate, eq_ignore_case};

#[derive(Default, Clone)]
pub struct Columns {
    pub key: Vec<String>,
    pub surrogate_key: Option<String>,
    /// SSIS loads it with the Slowly Changing Dimension component.
    pub is_dimension: bool,
    pub history: Vec<String>,
    pub overwrite: Vec<String>,
    pub exclude: Vec<String>,
    pub rename: IndexMap<String, String>,
    /// Used when `exclude` and `rename` cannot say it.
    pub select: IndexMap<String, String>,
    /// Metadata columns by our name for them; `None` leaves one out.
    pub metadata_columns: IndexMap<&'static str, Option<String>>,
    /// SSIS applies a delete as an update.
    pub has_soft_deletes: bool,
    /// It does so in a way that we have no setting for.
    pub has_unsupported_delete_marker: bool,
}

fn find_value<'a>(values: &'a [(String, Origin)], column: &str) -> Option<&'a Origin> {
    values.iter().find(|value| eq_ignore_case(&value.0, column)).map(|value| &value.1)
}

/// CDC's own columns, such as `__$start_lsn`, are not the source's.
fn is_source_column(column: &str) -> bool {
    !column.starts_with("__$")
}

impl Columns {
    pub fn from_writes(writes: &[Write], review: &mut Vec<String>) -> Self {
        let values = |predicate: &dyn Fn(&Write) -> bool| -> Values {
            writes.iter().filter(|write| predicate(write)).flat_map(|write| write.values.clone()).collect()
        };
        let marking = |write: &Write| write.action == Action::Update && write.get_operations() == Operations::DELETES;
        let (inserted, marked) = (values(&|write| write.action == Action::Insert), values(&marking));
        let updated = values(&|write| write.action == Action::Update && !marking(write));
        let key: Values = writes.iter().flat_map(|write| write.key.clone()).collect();

        let mut columns = Self { has_soft_deletes: !marked.is_empty(), ..Self::default() };
        columns.read_metadata_columns(&updated, &marked, review);
        columns.key = deduplicate(key.iter().filter_map(|value| match &value.1 {
            Origin::Column(name) => Some(name.clone()),
            _ => None,
        }));
        let whole_rows = writes.iter().any(|write| write.action == Action::Insert && write.values.is_empty());
        if whole_rows {
            return columns;
        }
        let written = [inserted.as_slice(), &updated, &key].concat();
        let kept = columns.list_translatable_values(&written, review);
        let stale = kept.iter().filter(|(name, origin)| {
            matches!(origin, Origin::Column(_)) && find_value(&updated, name).or(find_value(&key, name)).is_none()
        });
        let stale: Vec<_> = stale.map(|value| value.0.as_str()).collect();
        if !updated.is_empty() && !stale.is_empty() {
            review.push(format!("SSIS does not update {}; nightload will", stale.join(", ")));
        }
        columns.set_mapping(&kept, writes.iter().map(|write| &write.stream.columns).find(|known| !known.is_empty()));
        columns
    }

    fn read_metadata_columns(&mut self, updated: &Values, marked: &Values, review: &mut Vec<String>) {
        let find = |values: &Values, predicate: &dyn Fn(&str, &Origin) -> bool| {
            values.iter().find(|(name, origin)| predicate(name, origin)).map(|value| value.0.clone())
        };
        let changed_at = find(updated, &|_, origin| *origin == Origin::Now);
        let is_true = |constant: &str| ["1", "'1'", "'true'"].iter().any(|spelling| eq_ignore_case(spelling, constant));
        let flag = find(marked, &|_, origin| matches!(origin, Origin::Constant(constant) if is_true(constant)));
        let deleted_at = find(marked, &|name, origin| *origin == Origin::Now && find_value(updated, name).is_none());
        for time in changed_at.iter().chain(&deleted_at) {
            review.push(format!("{time} will hold the source's commit time in UTC, not the time of the load"));
        }
        if flag.is_some() || deleted_at.is_some() {
            self.metadata_columns.extend([("is_deleted", flag), ("deleted_at", deleted_at)]);
        } else if self.has_soft_deletes {
            let names: Vec<_> = marked.iter().map(|value| value.0.as_str()).collect();
            review.push(format!("SSIS marks deleted rows in {}; nightload adds is_deleted instead", names.join(", ")));
            self.has_unsupported_delete_marker = true;
        }
        self.metadata_columns.extend(changed_at.map(|name| ("changed_at", Some(name))));
        if self.has_unsupported_delete_marker {
            return;
        }
        let others = marked
            .iter()
            .filter(|(name, origin)| !self.is_metadata_column(name) && !matches!(origin, Origin::Column(_)));
        review.extend(others.map(|(name, _)| format!("{name} is no longer set when a row is deleted")));
    }

    fn is_metadata_column(&self, column: &str) -> bool {
        self.metadata_columns.values().flatten().any(|name| eq_ignore_case(name, column))
    }

    /// The warehouse columns that always get one source column or one constant.
    fn list_translatable_values(&self, written: &[(String, Origin)], review: &mut Vec<String>) -> Values {
        let (mut kept, mut unmapped) = (Values::new(), Vec::new());
        for (index, (name, origin)) in written.iter().enumerate() {
            if find_value(&written[..index], name).is_some() || self.is_metadata_column(name) {
                continue;
            }
            let agrees = |other: &Origin| match (origin, other) {
                (Origin::Column(one), Origin::Column(other)) => eq_ignore_case(one, other) && is_source_column(one),
                (Origin::Constant(one), Origin::Constant(other)) => one == other,
                _ => false,
            };
            match written.iter().filter(|other| eq_ignore_case(&other.0, name)).all(|other| agrees(&other.1)) {
                true if *origin == Origin::Constant("NULL".to_owned()) => {}
                true => kept.push((name.clone(), origin.clone())),
                false => unmapped.push(name.as_str()),
            }
        }
        if !unmapped.is_empty() {
            review.push(format!("nothing fills {} any more; see `select` and `lookup`", unmapped.join(", ")));
        }
        kept
    }

    /// `known` are all columns of the source, if the package records them.
    fn set_mapping(&mut self, kept: &Values, known: Option<&Vec<String>>) {
        let copied: Vec<_> = kept
            .iter()
            .filter_map(|(target, origin)| match origin {
                Origin::Column(source) => Some((source, target)),
                _ => None,
            })
            .collect();
        let one_to_one = deduplicate(copied.iter().map(|(source, _)| source.to_lowercase())).len() == kept.len();
        if let Some(known) = known.filter(|_| one_to_one) {
            let unused = |name: &&String| {
                is_source_column(name) && !copied.iter().any(|(source, _)| eq_ignore_case(source, name))
            };
            self.exclude = known.iter().filter(unused).cloned().collect();
            let renamed = copied.into_iter().filter(|(source, target)| !eq_ignore_case(source, target));
            self.rename = renamed.map(|(source, target)| (source.clone(), target.clone())).collect();
            return;
        }
        let expression = |(target, origin): &(String, Origin)| match origin {
            Origin::Column(source) => Some((target.clone(), format!("t.[{}]", source.replace(']', "]]")))),
            Origin::Constant(constant) => Some((target.clone(), constant.clone())),
            Origin::Now | Origin::Unknown => None,
        };
        self.select = kept.iter().filter_map(expression).collect();
    }
}
