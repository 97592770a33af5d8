//! Translates the components that have one input.

use super::data_type::TypeFamily;
use super::expression::translate_expression;
use super::graph::{Node, OutputId, Port, PortColumn};
use super::relation::{Relation, Value, Values};
use super::scalar::{Caveats, Scalar, TEXT_COMPARISON};
use super::translator::{Translator, format_alias};

/// The indexes of the outputs of a Slowly Changing Dimension.
const NEW_ROW_OUTPUT: usize = 1;
const NEW_VERSION_OUTPUT: usize = 4;

impl Translator<'_> {
    /// Derived Column, Data Conversion, Copy Column and Character Map.
    pub fn compute_columns(&mut self, id: OutputId, mut relation: Relation) -> Relation {
        let node = &self.flow.nodes[id.node];
        let replaced_columns = node.list_input_columns().iter().filter(|column| column.is_replaced);
        let mut caveats = Caveats::new();
        // Each expression sees the input, and not the results of the others.
        let mut computed = Values::new();
        for column in replaced_columns.chain(&node.outputs[id.output].columns) {
            let value = match compute_column(node, column, &relation, &mut caveats) {
                Value::Unsupported(reason) => Value::Unsupported(format!("`{}` {reason}", node.name)),
                value => value,
            };
            computed.insert(column.lineage_id.clone(), value);
        }
        self.add_caveats(node, caveats);
        relation.values.extend(computed);
        relation
    }

    /// A row leaves a Conditional Split by the first output whose condition it meets, or else by the default output.
    pub fn filter_rows(&mut self, id: OutputId, mut relation: Relation) -> Relation {
        let node = &self.flow.nodes[id.node];
        let get_order = |port: &Port| port.properties.get_text("EvaluationOrder").parse().unwrap_or(u32::MAX);
        let own_order = get_order(&node.outputs[id.output]);
        for (index, output) in node.outputs.iter().enumerate() {
            let (text, is_own) = (output.properties.get_text("Expression"), index == id.output);
            if get_order(output) == u32::MAX || !is_own && get_order(output) >= own_order {
                continue;
            }
            let mut caveats = Caveats::new();
            let value = translate_expression(text, &relation.values, &mut caveats);
            if matches!(value, Value::Stored(_)) && tests_for_null(text) == Some(is_own) {
                self.findings.inserts_only_new_rows = true;
                continue;
            }
            self.add_caveats(node, caveats);
            let condition = self.require_sql(&format!("a condition of `{}`", node.name), value);
            let predicate = condition.to_predicate();
            relation.filters.push(match (is_own, condition.is_nullable) {
                (true, _) => predicate,
                (false, false) => format!("NOT {predicate}"),
                (false, true) => format!("CASE WHEN {predicate} THEN 1 ELSE 0 END = 0"),
            });
        }
        relation
    }

    pub fn sort_rows(&mut self, id: OutputId, input: Relation) -> Relation {
        let node = &self.flow.nodes[id.node];
        let mut values = Values::new();
        for column in &node.outputs[id.output].columns {
            values.insert(column.lineage_id.clone(), input.get_value(column.properties.get_id("SortColumnId")));
        }
        if !node.properties.is_true("EliminateDuplicates") || input.is_stored {
            return Relation { values, ..input };
        }
        let (mut keys, mut others) = (Vec::new(), Vec::new());
        for column in node.list_input_columns() {
            let Value::Sql(scalar) = input.get_value(&column.lineage_id) else { continue };
            let is_key = column.properties.get_text("NewSortKeyPosition") != "0";
            self.add_caveats(
                node,
                Vec::from_iter((is_key && scalar.family == TypeFamily::Text).then_some(TEXT_COMPARISON)),
            );
            if is_key { keys.push(scalar.sql) } else { others.push(scalar.sql) }
        }
        let alias = format_alias(id.node);
        if others.is_empty() {
            return Relation { values, ..input }.into_derived_table(&alias, &format!("\nGROUP BY {}", keys.join(", ")));
        }
        self.add_caveats(node, vec!["keeps an arbitrary row for each sort key, and the query keeps the least"]);
        let rank = format!("ROW_NUMBER() OVER (PARTITION BY {} ORDER BY {})", keys.join(", "), others.join(", "));
        values.insert("duplicate_rank".to_owned(), Value::Sql(Scalar::new(rank, TypeFamily::Integer)));
        let mut relation = Relation { values, ..input }.into_derived_table(&alias, "");
        let rank = self.require_sql(&node.name, relation.get_value("duplicate_rank"));
        relation.filters.push(format!("{} = 1", rank.sql));
        relation
    }

    pub fn aggregate_rows(&mut self, id: OutputId, input: Relation) -> Relation {
        let node = &self.flow.nodes[id.node];
        let (mut values, mut group_keys, mut caveats) = (Values::new(), Vec::new(), Caveats::new());
        for column in &node.outputs[id.output].columns {
            let aggregation_type = column.properties.get_text("AggregationType");
            let argument = match aggregation_type {
                "2" => Scalar::new("*".to_owned(), TypeFamily::Other),
                _ => {
                    let value = input.get_value(column.properties.get_id("AggregationColumnId"));
                    self.require_sql(&format!("a column of `{}`", node.name), value)
                }
            };
            let compares_text = argument.family == TypeFamily::Text && aggregation_type != "1";
            caveats.extend(compares_text.then_some(TEXT_COMPARISON));
            let sql = match aggregation_type {
                "0" => argument.sql.clone(),
                "1" | "2" => format!("COUNT({})", argument.sql),
                "3" => format!("COUNT(DISTINCT {})", argument.sql),
                "4" => format!("SUM({})", argument.sql),
                "5" => {
                    caveats.push("computes an average, which SSIS and T-SQL may round differently");
                    format!("AVG(1.0 * {})", argument.sql)
                }
                "6" => format!("MIN({})", argument.sql),
                "7" => format!("MAX({})", argument.sql),
                _ => self.require_sql(&node.name, Value::Unsupported("its operation is unknown".to_owned())).sql,
            };
            group_keys.extend((aggregation_type == "0").then_some(argument.sql));
            values.insert(column.lineage_id.clone(), Value::Sql(Scalar::new(sql, column.data_type.family)));
        }
        self.add_caveats(node, caveats);
        let suffix =
            if group_keys.is_empty() { String::new() } else { format!("\nGROUP BY {}", group_keys.join(", ")) };
        Relation { values, ..input }.into_derived_table(&format_alias(id.node), &suffix)
    }

    /// nightload tells new rows from changed ones itself, so the output for new rows stands for all rows.
    pub fn route_dimension_rows(&mut self, id: OutputId, relation: Relation) -> Relation {
        let node = &self.flow.nodes[id.node];
        let query = self.translate_access(node);
        if !self.reads_only_target(&query) || ![NEW_ROW_OUTPUT, NEW_VERSION_OUTPUT].contains(&id.output) {
            self.add_blocker(node, "selects rows by comparing them with what was loaded before");
        }
        self.findings.dimension_node = Some(id.node);
        self.findings.inserts_only_new_rows = true;
        Relation { is_new_version: id.output == NEW_VERSION_OUTPUT, ..relation }
    }
}

/// `Some(true)` for the condition `ISNULL(column)`, and `Some(false)` for its negation.
fn tests_for_null(condition: &str) -> Option<bool> {
    let is_negated = condition.starts_with('!');
    let call = condition.trim_start_matches(['!', ' ', '(']);
    let (_, rest) = call.strip_prefix("[ISNULL](#{")?.split_once('}')?;
    rest.trim_matches([')', ' ']).is_empty().then_some(!is_negated)
}

fn compute_column(node: &Node, column: &PortColumn, input: &Relation, caveats: &mut Caveats) -> Value {
    let properties = &column.properties;
    let value = match node.class.as_str() {
        "DerivedColumn" => translate_expression(properties.get_text("Expression"), &input.values, caveats),
        "DataConvert" => input.get_value(properties.get_id("SourceInputColumnLineageID")),
        "CopyMap" => input.get_value(properties.get_id("copyColumnId")),
        _ if column.is_replaced => input.get_value(&column.lineage_id),
        _ => input.get_value(properties.get_id("InputColumnLineageId")),
    };
    let Value::Sql(scalar) = value else { return value };
    let is_typed = column.data_type.family != TypeFamily::Other;
    let needs_cast = is_typed && (scalar.family != column.data_type.family || column.ignores_truncation);
    let result = match (node.class.as_str(), properties.get_text("MapFlags")) {
        ("CharacterMap", "256") => Ok(Scalar::new(format!("LOWER({})", scalar.sql), TypeFamily::Text)),
        ("CharacterMap", "512") => Ok(Scalar::new(format!("UPPER({})", scalar.sql), TypeFamily::Text)),
        ("CharacterMap", _) => Err("maps characters in a way that has no translation".to_owned()),
        (class, _) if class == "DataConvert" || needs_cast => {
            scalar.cast(&column.data_type, column.ignores_truncation, caveats)
        }
        _ => Ok(scalar.into_value()),
    };
    result.map_or_else(Value::Unsupported, Value::Sql)
}
