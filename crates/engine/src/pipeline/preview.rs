//! Lists what a run would do besides applying the log, for `run --dry-run`.
//!
//! Invariant: the decisions are those of the Inspect state, which changes nothing.

use nightload_core::Result;
use nightload_core::sql::{Expr, Statement, join_list};
use serde::Serialize;
use strum::IntoStaticStr;

use super::action::{SnapshotReason, TargetState};
use super::context::{LoadContext, LogProgress};
use super::gap::GapScope;
use super::inspect::inspect_targets;
use super::options::RunOptions;
use super::retry::RecoveryState;
use crate::plan::Target;
use crate::planner::{Plan, TablePlan};
use crate::state::{RunLog, Session};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ActionKind {
    /// A table is created and filled.
    Copy,
    /// A table is compared with all of its source's rows.
    Reconcile,
    SchemaChange,
}

#[derive(Debug, Clone, Serialize)]
pub struct PlannedAction {
    pub target: String,
    pub action: ActionKind,
    pub detail: String,
}

/// `gaps` has the tables whose lost changes the run would make up for.
pub fn list_planned_actions(session: Session<'_>, plan: &Plan, gaps: GapScope) -> Result<Vec<PlannedAction>> {
    let mut context = LoadContext {
        run_log: &mut RunLog::new(&session.warehouse_session.package.name, "dry run"),
        session,
        options: &mut RunOptions::default(),
        recovery: &mut RecoveryState { gaps, ..RecoveryState::default() },
        log_progress: LogProgress::default(),
    };
    let observations = inspect_targets(&mut context, plan, None)?.observations;
    let mut actions = Vec::new();
    for ((target, table), state) in plan.model.targets.iter().zip(&plan.tables).zip(&observations.targets) {
        let label = match target.replica {
            Some(_) => format!("mirror of {}", target.source),
            None => target.get_label(&plan.model),
        };
        let mut add_action = |action, detail| actions.push(PlannedAction { target: label.clone(), action, detail });
        if observations.adoption_position.is_none()
            && let Some((action, detail)) = describe_full_read(target, *state)
        {
            add_action(action, detail.to_owned());
        }
        for detail in list_schema_changes(target, table) {
            add_action(ActionKind::SchemaChange, detail);
        }
    }
    let planned_metadata = plan.collect_metadata();
    for (name, stored) in &context.session.warehouse_session.table_metadata {
        if stored.is_replica(name) && !planned_metadata.contains_key(name) {
            let target = format!("mirror of {}", stored.source);
            actions.push(PlannedAction { target, action: ActionKind::SchemaChange, detail: "drop table".to_owned() });
        }
    }
    Ok(actions)
}

fn describe_full_read(target: &Target, state: TargetState) -> Option<(ActionKind, &'static str)> {
    let reason = match state {
        TargetState::NeedsSnapshot(_) if target.existing.is_none() => {
            return Some((ActionKind::Copy, "the table is new"));
        }
        TargetState::NeedsSnapshot(reason) => describe_reason(reason),
        TargetState::Polling if target.get_input()?.cursor.is_none() => "every run reads the table in full",
        _ => return None,
    };
    Some((ActionKind::Reconcile, reason))
}

fn describe_reason(reason: SnapshotReason) -> &'static str {
    match reason {
        SnapshotReason::Requested => "a reload was requested",
        SnapshotReason::NewTarget => "the table is adopted",
        SnapshotReason::Gap => "the source has lost changes",
        SnapshotReason::NewCapture => "the table was not read from a log before",
        SnapshotReason::NewDimension => "a dimension that it looks up is new",
        SnapshotReason::DefinitionChanged => "its definition has changed",
        SnapshotReason::SourceRewritten => "DDL may have changed its source values",
        SnapshotReason::UnloggedChanges => "the source table may have changes that the log lacks",
        SnapshotReason::ReusedKey => "its log inserts a key that it has",
        SnapshotReason::ScreenedJoin => "it is joined to rows that are being screened",
        SnapshotReason::ReplicaSnapshot => "a table that it reads is copied or reconciled",
    }
}

fn list_schema_changes(target: &Target, table: &TablePlan) -> Vec<String> {
    if target.existing.is_none() {
        let describe_index = |columns: &Vec<String>| format!("create index on ({})", columns.join(", "));
        return table.metadata.indexes.iter().map(describe_index).collect();
    }
    let mut changes: Vec<_> = table.migration.alterations.iter().filter_map(describe_alteration).collect();
    changes.extend(table.migration.rebuilds_key_index.then(|| "rebuild the index on the key".to_owned()));
    changes
}

fn describe_alteration(statement: &Statement) -> Option<String> {
    let get_column_name = |part: &Expr| if let Expr::Column { name, .. } = part { name.clone() } else { String::new() };
    Some(match statement {
        Statement::AddColumn { column, .. } => format!("add column {} {}", column.name, column.native),
        Statement::AlterColumn { column, .. } => {
            let nullability = if column.nullable { "NULL" } else { "NOT NULL" };
            format!("alter column {} to {} {nullability}", column.name, column.native)
        }
        Statement::Update { set, .. } => format!("fill column {}", join_list(set, |(name, _)| name.clone())),
        Statement::CreateIndex { parts, .. } => format!("create index on ({})", join_list(parts, get_column_name)),
        Statement::DropIndex { name, .. } => format!("drop index {name}"),
        _ => return None,
    })
}
