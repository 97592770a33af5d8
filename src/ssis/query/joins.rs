//! Translates the components that combine rows: Lookup, Merge Join and Union All.
//!
//! A join with the table that is being loaded only tells new rows from old ones. It becomes the table's key.

use super::data_type::TypeFamily;
use super::graph::{Node, OutputId, Port, PortColumn};
use super::relation::{Relation, Value, Values, build_column_names, parenthesize_query, quote_identifier};
use super::scalar::{Scalar, TEXT_COMPARISON};
use super::translator::{LookupUse, Translator, format_alias, read_query_column};

#[derive(Clone, Copy, PartialEq)]
enum LookupRows {
    Matched,
    Unmatched,
    All,
}

/// The rows that leave a Lookup by the output at `output_index`; `None` for those that have failed.
fn classify_lookup_output(node: &Node, output_index: usize) -> Option<LookupRows> {
    let has_no_match_output = node.properties.get_text("NoMatchBehavior") == "1";
    let redirects_as_errors = !has_no_match_output && node.outputs[0].error_disposition == "RedirectRow";
    match output_index {
        0 if has_no_match_output || redirects_as_errors => Some(LookupRows::Matched),
        // Where SSIS fails for want of a match, the row is kept, with NULL.
        0 => Some(LookupRows::All),
        _ if node.outputs[output_index].is_error_output => redirects_as_errors.then_some(LookupRows::Unmatched),
        _ => has_no_match_output.then_some(LookupRows::Unmatched),
    }
}

fn get_join_column(column: &PortColumn) -> &str {
    column.properties.get_text("JoinToReferenceColumn")
}

/// The columns of a Merge Join's input that are compared, in their order; none if one is not recorded.
fn list_join_keys<'a>(node: &Node, input: &'a Port) -> Vec<&'a PortColumn> {
    let key_count = node.properties.get_text("NumKeyColumns").parse().unwrap_or(0);
    let find_key = |position| input.columns.iter().find(|column| column.sort_position == position);
    (1..=key_count).map(find_key).collect::<Option<_>>().unwrap_or_default()
}

impl Translator<'_> {
    pub fn evaluate_lookup(&mut self, id: OutputId) -> Relation {
        let node = &self.flow.nodes[id.node];
        let mut relation = self.evaluate_input(node, node.inputs.first());
        let Some(rows) = classify_lookup_output(node, id.output) else {
            self.findings.reads_error_output = true;
            return relation;
        };
        let (query, alias) = (self.translate_access(node), format_alias(id.node));
        let is_existence_check = self.reads_only_target(&query);
        let key_columns: Vec<_> =
            node.list_input_columns().iter().filter(|column| !get_join_column(column).is_empty()).collect();
        let key: Vec<_> = key_columns.iter().map(|column| get_join_column(column).to_owned()).collect();
        if is_existence_check {
            self.findings.key = key;
            self.findings.inserts_only_new_rows |= rows == LookupRows::Unmatched;
            if rows == LookupRows::Matched {
                self.add_blocker(node, "selects the rows that the table has already");
            }
        } else {
            self.add_dependencies(node, &query);
            let condition = self.render_lookup_condition(node, &key_columns, &relation, &alias);
            let table = format!("{} AS {alias}", query.table_factor);
            match rows {
                LookupRows::Matched => relation.from.push(format!("JOIN {table} ON {condition}")),
                LookupRows::All => relation.from.push(format!("LEFT JOIN {table} ON {condition}")),
                LookupRows::Unmatched => {
                    relation.filters.push(format!("NOT EXISTS (SELECT 1 FROM {table} WHERE {condition})"));
                }
            }
            let table = query.tables.first().filter(|_| query.is_whole_table).cloned();
            self.findings.lookups.push(LookupUse { component_name: node.name.clone(), table, key });
        }
        if rows == LookupRows::Unmatched {
            return relation;
        }
        for column in node.list_input_columns().iter().chain(&node.outputs[0].columns) {
            let value = match column.properties.get_text("CopyFromReferenceColumn") {
                "" => continue,
                name if is_existence_check => Value::Stored(name.to_owned()),
                name => read_query_column(&query, &alias, name, column.data_type.family),
            };
            relation.values.insert(column.lineage_id.clone(), value);
        }
        relation
    }

    fn render_lookup_condition(&mut self, node: &Node, keys: &[&PortColumn], input: &Relation, alias: &str) -> String {
        // Without a full cache, SSIS runs this statement for each row, and users edit it to add a date range.
        let is_cached = matches!(node.properties.get_text("CacheType"), "" | "0");
        if !is_cached && node.properties.get_text("SqlCommandParam").contains(['<', '>']) {
            self.add_blocker(node, "has a custom query; add its conditions to the join");
        } else if !is_cached {
            self.add_caveats(node, vec!["has no full cache; check that its custom query has no further condition"]);
        }
        if keys.is_empty() {
            self.add_blocker(node, "has no join columns");
        }
        let mut equalities = Vec::new();
        for column in keys {
            let value =
                self.require_sql(&format!("a join column of `{}`", node.name), input.get_value(&column.lineage_id));
            if is_cached && value.family == TypeFamily::Text {
                self.add_caveats(node, vec![TEXT_COMPARISON]);
            }
            equalities.push(format!("{alias}.{} = {}", quote_identifier(get_join_column(column)), value.sql));
        }
        equalities.join(" AND ")
    }

    pub fn evaluate_merge_join(&mut self, id: OutputId) -> Relation {
        let node = &self.flow.nodes[id.node];
        let [left_port, right_port] = node.inputs.as_slice() else { return self.evaluate_input(node, None) };
        let left = self.evaluate_input(node, Some(left_port));
        let right = self.evaluate_input(node, Some(right_port));
        let keyword = match node.properties.get_text("JoinType") {
            "0" => "FULL JOIN",
            "1" => "LEFT JOIN",
            _ => "JOIN",
        };
        let is_existence_check = right.is_stored && !left.is_stored && keyword == "LEFT JOIN";
        let alias = format_alias(id.node);
        // A derived table makes computed columns NULL where a row has no match, and hides the aliases within it.
        let is_self_join = left.from.iter().any(|table| right.from.iter().any(|other| table.contains(other)));
        let isolate = |relation: Relation, side: &str| match relation.is_plain_scan() && !is_self_join {
            true => relation,
            false => relation.into_derived_table(&format!("{alias}_{side}"), ""),
        };
        let right = isolate(right, "right");
        let mut left = if keyword == "FULL JOIN" { isolate(left, "left") } else { left };
        if is_existence_check {
            let get_name = |column: &PortColumn| match right.get_value(&column.lineage_id) {
                Value::Stored(name) => name,
                _ => String::new(),
            };
            self.findings.key = list_join_keys(node, right_port).into_iter().map(get_name).collect();
        } else {
            let condition = self.render_merge_condition(node, &left, &right);
            left.from.push(format!("{keyword} {} ON {condition}", right.from.concat()));
        }
        let mut values = Values::new();
        for column in &node.outputs[id.output].columns {
            let find_value = |port: &Port, relation: &Relation| {
                let input = port.columns.iter().find(|input| input.id == column.properties.get_id("InputColumnID"))?;
                Some(relation.get_value(&input.lineage_id))
            };
            let value = find_value(left_port, &left).or_else(|| find_value(right_port, &right));
            values.extend(value.map(|value| (column.lineage_id.clone(), value)));
        }
        Relation { values, ..left }
    }

    fn render_merge_condition(&mut self, node: &Node, left: &Relation, right: &Relation) -> String {
        let [left_keys, right_keys] = [0, 1].map(|index| list_join_keys(node, &node.inputs[index]));
        if left_keys.is_empty() || right_keys.is_empty() {
            self.add_blocker(node, "does not record its join columns");
        }
        if node.properties.is_true("TreatNullsAsEqual") {
            self.add_caveats(node, vec!["matches a NULL key with a NULL key, which the join does not"]);
        }
        let user = format!("a join column of `{}`", node.name);
        let mut equalities = Vec::new();
        for (left_key, right_key) in left_keys.into_iter().zip(right_keys) {
            let left_value = self.require_sql(&user, left.get_value(&left_key.lineage_id));
            let right_value = self.require_sql(&user, right.get_value(&right_key.lineage_id));
            if left_value.family == TypeFamily::Text {
                self.add_caveats(node, vec![TEXT_COMPARISON]);
            }
            equalities.push(format!("{} = {}", right_value.sql, left_value.sql));
        }
        equalities.join(" AND ")
    }

    pub fn evaluate_union(&mut self, id: OutputId) -> Relation {
        let node = &self.flow.nodes[id.node];
        let mut branches = Vec::new();
        for input in node.inputs.iter().filter(|input| input.upstream.is_some()) {
            let relation = self.evaluate_input(node, Some(input));
            let map_column = |column: &PortColumn| {
                (column.properties.get_id("OutputColumnLineageID").to_owned(), relation.get_value(&column.lineage_id))
            };
            let values = input.columns.iter().map(map_column).collect();
            branches.push(Relation { values, ..relation });
        }
        if branches.iter().any(|branch| !branch.is_new_version) {
            branches.retain(|branch| !branch.is_new_version);
        }
        let columns = &node.outputs[id.output].columns;
        // A column that a branch does not map is NULL.
        for branch in &mut branches {
            for column in columns {
                let null = || Value::Sql(Scalar::new("NULL".to_owned(), column.data_type.family));
                branch.values.entry(column.lineage_id.clone()).or_insert_with(null);
            }
        }
        match branches.len() {
            0 => self.evaluate_input(node, None),
            1 => branches.remove(0),
            _ => build_union(&branches, columns, &format_alias(id.node)),
        }
    }
}

fn build_union(branches: &[Relation], columns: &[PortColumn], alias: &str) -> Relation {
    let mut select_lists = vec![Vec::new(); branches.len()];
    let mut values = Values::new();
    for (column, name) in columns.iter().zip(build_column_names(columns.iter().map(|column| &column.lineage_id))) {
        let branch_values: Vec<_> = branches.iter().map(|branch| branch.get_value(&column.lineage_id)).collect();
        let value = match branch_values.iter().find(|value| !matches!(value, Value::Sql(_))) {
            None => Value::Sql(Scalar::new(format!("{alias}.{}", quote_identifier(&name)), column.data_type.family)),
            Some(Value::LoadTime) if branch_values.iter().any(|value| *value != Value::LoadTime) => {
                Value::Unsupported("it is the time of the load for some rows".to_owned())
            }
            Some(value) => value.clone(),
        };
        for (select_list, branch_value) in select_lists.iter_mut().zip(branch_values) {
            if let (Value::Sql(_), Value::Sql(scalar)) = (&value, branch_value) {
                select_list.push((name.clone(), scalar.sql));
            }
        }
        values.insert(column.lineage_id.clone(), value);
    }
    let selects: Vec<_> = branches.iter().zip(&select_lists).map(|(branch, list)| branch.render_select(list)).collect();
    let from = vec![format!("{} AS {alias}", parenthesize_query(&selects.join("\nUNION ALL\n")))];
    Relation { from, values, is_stored: branches.iter().any(|branch| branch.is_stored), ..Relation::default() }
}
