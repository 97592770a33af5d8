// Draws each table's lag, and its rows in the last run that wrote any.

import { createElement, createTable, updateElement } from "./dom.js";
import { formatCount, formatLag, formatTime } from "./format.js";
import { getLagSeverity, sortByLag } from "./health.js";
import { OPERATIONS, OPERATION_HEADERS } from "./runs.js";

export function drawTables({ status, runs, max_lag_seconds: maxLagSeconds }) {
  const run = runs.findLast((run) => run.tables.length);
  const countsByTarget = new Map(run?.tables.map((table) => [table.target, table]));
  const tables = status?.tables.length ? status.tables : [...countsByTarget.keys()].map((target) => ({ target }));
  const rows = sortByLag(tables).map((table) => {
    const counts = OPERATIONS.map((name) => (countsByTarget.get(table.target)?.[name] ?? 0).toLocaleString());
    const cells = [[table.target, createRejectBadge(table)], formatLag(table), ...counts];
    return { key: table.target, severity: getLagSeverity(table, maxLagSeconds), cells };
  });
  updateElement("table-period", run && `rows of run ${run.run_id}, ${formatTime(run.started_at)}`);
  updateElement("tables", createTable(["Table", "Lag", ...OPERATION_HEADERS], rows));
}

function createRejectBadge({ rejected_rows: count }) {
  return count > 0 ? createElement("span", { class: "badge warning" }, formatCount(count, "rejected row")) : null;
}
