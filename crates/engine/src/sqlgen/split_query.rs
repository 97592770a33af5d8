//! Evaluates the table of a query in two steps, so that the rows for which an output expression fails can be left out.
//!
//! The first step maintains a block that has the query's key and the columns that its output expressions read. Its
//! changes are the *candidates*. The second step evaluates the expressions for those, as for a derived table.
//!
//! Invariant: the first step evaluates no output expression outside the key.

use nightload_core::Result;
use nightload_core::model::{Column, Conversion, DateTimeValue, Type, Value};
use nightload_core::sql::{Expr, Function, JoinHint, Relation, Select, TableAlias, Window};

use super::operators::{EVENT, build_user_expression};
use super::stage::{COMMIT_TIME, KEY_ONLY_DELETE, OPERATION, UPDATE, is_delete, is_upsert};
use super::trial::{InputQuery, ROW_NUMBER};
use super::{BlockBatch, PlannedStatement, S, StatementBuilder};
use crate::plan::model::Field;
use crate::plan::select::{Block, JoinPlan, MARKER_COLUMN, Operation, get_scan_alias};
use crate::plan::{ColumnReference, Expression, JoinCondition, Origin, QueryPlan, Scan, ScanId, Target};

/// The index of a candidate's branch.
const BRANCH: &str = "nightload_branch";
/// 1 in a key's last candidate, and 0 in the others.
const IS_LAST: &str = "nightload_is_last";

pub struct SplitQuery {
    /// Has the key, `BRANCH` and the inputs of every branch as its fields.
    target: Target,
    block: Block,
    /// One for each operand of a `UNION ALL`.
    pub branches: Vec<Branch>,
}

pub struct Branch {
    index: usize,
    /// Its output expressions, with join conditions that are never evaluated.
    pub outputs: QueryPlan,
    /// The candidates' column for each of `QueryPlan::list_inputs`.
    input_columns: Vec<Column>,
}

fn build_field(column: Column) -> Field {
    Field { source_column: column.clone(), column, conversion: Conversion::Exact, is_stored: true, is_tracked: true }
}

impl StatementBuilder<'_> {
    /// `None` if the rows of `block` have no key among their values.
    pub fn split_query(&self, block: &Block) -> Result<Option<SplitQuery>> {
        let Operation::Rows(joins) = &block.operation else { return Ok(None) };
        let generated_fields = &self.target.fields[block.value_count..];
        if generated_fields.iter().any(|field| field.column.name != MARKER_COLUMN) {
            return Ok(None);
        }
        let branches =
            joins.iter().enumerate().map(|(index, join)| self.build_branch(index, join)).collect::<Result<Vec<_>>>()?;
        let key_values: Vec<_> = self.target.key.iter().copied().filter(|index| *index < block.value_count).collect();

        let mut input_joins = Vec::new();
        for (branch, join) in branches.iter().zip(joins) {
            let mut values: Vec<_> = key_values.iter().map(|index| join.values[*index].clone()).collect();
            values.push(branch.index.to_string());
            for other in &branches {
                for (reference, column) in other.outputs.list_inputs().into_iter().zip(&other.input_columns) {
                    values.push(match other.index == branch.index {
                        true => self.render_reference(&branch.outputs, reference),
                        false => self.dialect.render_literal(Value::Null, column)?,
                    });
                }
            }
            input_joins.push(JoinPlan { values, bare_columns: Vec::new(), ..join.clone() });
        }

        let mut fields: Vec<_> = key_values.iter().map(|index| self.target.fields[*index].clone()).collect();
        fields.push(build_field(self.build_internal_column(BRANCH, Type::Int32)));
        fields.extend(branches.iter().flat_map(|branch| branch.input_columns.clone()).map(build_field));
        let value_count = fields.len();
        fields.extend_from_slice(generated_fields);
        // The only other part of a key is the marker.
        let find_key_index = |index: &usize| key_values.iter().position(|other| other == index).unwrap_or(value_count);
        let key = self.target.key.iter().map(find_key_index).collect();
        let block = Block { operation: Operation::Rows(input_joins), value_count, ..block.clone() };
        let origin = Origin::Select(Box::new(block.clone()));
        let target = Target { origin, fields, key, lookups: Vec::new(), ..self.target.clone() };
        Ok(Some(SplitQuery { target, block, branches }))
    }

    /// As the values of a `JoinPlan` name the column.
    fn render_reference(&self, outputs: &QueryPlan, reference: &ColumnReference) -> String {
        format!("{}.{}", outputs.get_scan(reference.scan).alias, self.dialect.quote_identifier(&reference.column.name))
    }

    fn build_branch(&self, index: usize, join: &JoinPlan) -> Result<Branch> {
        let build_scan = |position: usize| Scan {
            alias: get_scan_alias(position),
            replica: join.scans.get(position).map_or(self.target_index, |scan| scan.input),
        };
        let joined_scans =
            (1..join.scans.len()).map(|position| (build_scan(position), JoinCondition { on: Vec::new(), as_of: None }));
        let mut outputs = QueryPlan::lower(build_scan(0), joined_scans.collect(), None, Vec::new());
        let mut references = Vec::new();
        for (scan, table) in outputs.list_scans() {
            let fields = &self.model.targets[table.replica].fields;
            references.extend(fields.iter().map(|field| ColumnReference { scan, column: field.column.clone() }));
        }
        let marker_values = (join.values.len()..self.target.fields.len()).map(|_| "1".to_owned());
        let mut expressions = Vec::new();
        for sql in join.values.iter().cloned().chain(marker_values) {
            // A name that only occurs in a string constant is an input too many, which does no harm.
            let is_read = |reference: &&ColumnReference| sql.contains(&self.render_reference(&outputs, reference));
            let reads = references.iter().filter(is_read).cloned().collect();
            expressions.push(Expression::from_sql(sql, reads));
        }
        *outputs.get_values_mut() = expressions;
        let rename = |column: &Column| column.copy_without_constraints(format!("{}_{index}", column.name));
        let input_columns = self.list_input_columns(&outputs)?.iter().map(rename).collect();
        Ok(Branch { index, outputs, input_columns })
    }

    /// Fills the temporary table `candidates` with the changes of `batch`, and `events` with their keys and times.
    pub fn collect_changed_candidates(&self, split: &SplitQuery, batch: BlockBatch<'_>) -> Vec<PlannedStatement> {
        let builder = StatementBuilder { target: &split.target, ..*self };
        let mut statements = builder.stage_block_changes(&split.block, batch);
        let changes = builder.scan_temporary_table("derived", S);
        let events = changes.clone().add_columns(self.list_key_values(S)).add_columns([S.named(COMMIT_TIME)]);
        statements.extend(self.materialize("events", self.list_event_columns(), events, JoinHint::Scan));
        let is_last = Function::Lead.call([S.named(OPERATION)]).over(&self.build_commit_window()).is_null();
        statements
            .extend(builder.fill_candidates(changes, [S.named(OPERATION), S.named(COMMIT_TIME), is_last.to_bit()]));
        statements
    }

    /// Fills the temporary table `candidates` with every row, as of `clock`. With `skips_quarantined`, not with those
    /// whose key is in the temporary table `quarantined`.
    pub fn collect_all_candidates(
        &self,
        split: &SplitQuery,
        clock: DateTimeValue,
        skips_quarantined: bool,
    ) -> Vec<PlannedStatement> {
        let builder = StatementBuilder { target: &split.target, ..*self };
        let (mut statements, rows) = builder.materialize_block(&split.block);
        let rows = if skips_quarantined { self.scan_unquarantined_rows(rows) } else { Select::scan(rows, S) };
        statements.extend(builder.fill_candidates(rows, [UPDATE.into(), self.build_instant(clock), 1.into()]));
        statements
    }

    /// `change` has the values for `OPERATION`, `COMMIT_TIME` and `IS_LAST`.
    fn fill_candidates(&self, rows: Select, change: [Expr; 3]) -> [PlannedStatement; 2] {
        let mut columns = self.get_nullable_fields();
        let change_columns = [(OPERATION, Type::Int16), (COMMIT_TIME, Type::INSTANT), (IS_LAST, Type::Int16)];
        columns.extend(change_columns.map(|(name, ty)| self.build_internal_column(name, ty)));
        self.materialize(
            "candidates",
            columns,
            rows.add_columns(self.list_fields(S)).add_columns(change),
            JoinHint::Scan,
        )
    }

    /// Creates the temporary table `evaluated`, with a key-only delete for each candidate that is a delete.
    pub fn evaluate_deleted_candidates(&self) -> [PlannedStatement; 2] {
        let deletes =
            self.scan_temporary_table("candidates", S).add_filter(is_delete(S)).add_columns(self.list_key_values(S));
        let deletes = deletes.add_columns([S.named(COMMIT_TIME), KEY_ONLY_DELETE.into()]);
        let columns = [self.list_event_columns(), vec![self.build_internal_column(OPERATION, Type::Int16)]].concat();
        [
            self.create_temporary_table("evaluated", self.list_stage_columns()),
            self.fill_temporary_table("evaluated", columns, deletes, JoinHint::Scan),
        ]
    }

    /// Fills the temporary table `inputs` with the other candidates of `branch`.
    pub fn collect_branch_inputs(&self, branch: &Branch) -> Result<[PlannedStatement; 2]> {
        let mut columns = self.list_event_columns();
        columns.extend(self.list_input_columns(&branch.outputs)?);
        columns.extend([self.build_internal_column(IS_LAST, Type::Int16), self.get_row_number_column()]);
        let number = Function::RowNumber.call([]).over(&Window::new([], [S.named(COMMIT_TIME)]));
        let inputs = self
            .scan_temporary_table("candidates", S)
            .add_filter(is_upsert(S).and(S.named(BRANCH).eq(branch.index as i64)))
            .add_columns(self.list_key_values(S))
            .add_columns([S.named(COMMIT_TIME)])
            .add_columns(S.columns(&branch.input_columns))
            .add_columns([S.named(IS_LAST), number]);
        Ok(self.materialize("inputs", columns, inputs, JoinHint::Scan))
    }

    /// Reads those rows of the temporary table `inputs` that are their key's last, or else those that are not.
    pub fn select_branch_inputs(&self, branch: &Branch, is_last: bool) -> Result<InputQuery> {
        let columns = [self.list_event_columns(), self.list_input_columns(&branch.outputs)?].concat();
        Ok(InputQuery {
            columns,
            from: self.scan_temporary_table("inputs", S).add_filter(S.named(IS_LAST).eq(i64::from(is_last))),
        })
    }

    /// Follows `load_rejected_events`.
    pub fn delete_rejected_inputs(&self) -> PlannedStatement {
        self.delete_rejected_events("inputs")
    }

    /// Adds the result for each row of the temporary table `inputs` to `evaluated`.
    pub fn evaluate_branch_inputs(&self, branch: &Branch) -> Result<PlannedStatement> {
        let outputs = &branch.outputs;
        let row_number = TableAlias(&outputs.get_scan(ScanId::BASE).alias).named(ROW_NUMBER);
        let results = self
            .scan_trial_inputs(outputs, &self.list_input_columns(outputs)?)
            .add_inner_join(self.get_temporary_table("inputs"), EVENT, EVENT.named(ROW_NUMBER).eq(row_number))
            .add_columns(outputs.get_values().iter().map(build_user_expression))
            .add_columns([UPDATE.into(), EVENT.named(COMMIT_TIME), 1.into()]);
        Ok(self.fill_temporary_table("evaluated", self.list_change_columns(), results, JoinHint::Scan))
    }

    /// The results of `collect_all_candidates`, as a relation of fields.
    pub fn get_evaluated_rows(&self) -> Relation {
        self.get_temporary_table("evaluated").into()
    }

    /// Stages the results of `collect_changed_candidates`.
    pub fn stage_evaluated_candidates(&self) -> Vec<PlannedStatement> {
        let mut statements = Vec::from(self.convert_results_to_changes());
        statements.extend([self.create_stage(), self.stage_changes()]);
        statements
    }
}
