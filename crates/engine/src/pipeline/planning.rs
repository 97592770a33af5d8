//! Plans a package over a session's connections and stored state.

use std::collections::HashMap;

use nightload_core::Result;
use nightload_core::model::{Table, TableName};

use crate::config::Diagnostics;
use crate::planner::{Plan, Planner};
use crate::state::Session;

impl Session<'_> {
    pub fn create_planner(&mut self) -> Planner<'_> {
        Planner {
            package: self.warehouse_session.package,
            source: &mut self.source,
            warehouse: &mut *self.warehouse_session.warehouse,
            store: &self.warehouse_session.store,
            tables: &self.warehouse_session.tables,
            checkpoint: &self.warehouse_session.checkpoint,
            table_metadata: &self.warehouse_session.table_metadata,
        }
    }

    /// `replace` names the tables to recreate.
    pub fn build_plan(&mut self, replace: Option<&[String]>) -> Result<Plan> {
        let diagnostics = Diagnostics::default();
        let plan = self.plan_leniently(replace, &[], &diagnostics);
        diagnostics.into_result(plan)
    }

    /// See [`Planner::plan_leniently`].
    pub fn plan_leniently(
        &mut self,
        replace: Option<&[String]>,
        irregular_tables: &[TableName],
        diagnostics: &Diagnostics,
    ) -> Result<Plan> {
        self.create_planner().plan_leniently(replace, irregular_tables, diagnostics)
    }

    /// See [`Planner::plan_sources`].
    pub(super) fn plan_sources(
        &mut self,
        sources: HashMap<String, Table>,
        replace: Option<&[String]>,
        irregular_tables: &[TableName],
        diagnostics: &Diagnostics,
    ) -> Result<Plan> {
        self.create_planner().plan_sources(sources, replace, irregular_tables, diagnostics)
    }

    pub(super) fn describe_sources(&mut self, diagnostics: &Diagnostics) -> Result<HashMap<String, Table>> {
        self.create_planner().describe_sources(diagnostics)
    }

    /// Whether the source tables are still as `plan` has them.
    pub fn is_plan_current(&mut self, plan: &Plan) -> Result<bool> {
        plan.is_current(&mut *self.source)
    }
}
