//! A table's `before` and `after` hooks, and the `{changes}` table that they read.

use nightload_core::model::Type;
use nightload_core::sql::{Expr, Statement};

use super::stage::{is_delete, is_last_change, is_upsert};
use super::{PlannedStatement, S, StagedRows, StatementBuilder, T, strip_constraints};

impl StatementBuilder<'_> {
    /// Fills `{changes}` with each key's last row and its effect on the live rows. The last statement counts them.
    pub fn fill_changes_table(&self, rows: &StagedRows) -> Vec<PlannedStatement> {
        let mut columns = strip_constraints(self.target.list_data_columns());
        for index in self.target.normalized_fields.keys() {
            columns.retain(|column| column.name != self.target.fields[*index].column.name);
        }
        let was_live = (!self.is_unmatched(T)).and(self.is_live(T));
        let code = |letter: &str| Expr::Code(letter.to_owned());
        let operation = Expr::case([(is_delete(S), code("D")), (was_live.clone(), code("U"))], code("I"));
        let changes = self
            .join_current_row(rows.scan())
            .add_filter(is_last_change(S).and(is_upsert(S).or(was_live)))
            .add_columns(S.columns(&columns))
            .add_columns([operation]);
        columns.push(self.build_internal_column("_op", Type::Text(Some(1))));
        self.materialize("changes", columns, changes, rows.joins).into()
    }

    /// Replaces `{target}` in `sql` with `target`, and `{changes}` with its temporary table.
    pub fn expand_hook(&self, sql: &str, target: &str) -> String {
        let parts: Vec<_> = sql.split("{changes}").map(|part| part.replace("{target}", target)).collect();
        parts.join(&self.dialect.render_table_name(&self.get_temporary_table("changes")))
    }

    pub fn build_hooks(&self, hooks: &[String]) -> Vec<PlannedStatement> {
        if hooks.is_empty() {
            return Vec::new();
        }
        let target = self.dialect.render_table_name(self.get_table());
        let mut statements = vec![Statement::Analyze(self.get_temporary_table("changes")).into()];
        statements.extend(hooks.iter().map(|sql| Statement::Hook(self.expand_hook(sql, &target)).into()));
        statements
    }
}
