// Draws the list of runs, and the other packages of the control database.

import { createElement, createTable, updateElement } from "./dom.js";
import { createMessage, createTime, formatCount, formatDuration, getAgeSeconds } from "./format.js";

export const OPERATIONS = ["inserted", "updated", "deleted"];
export const OPERATION_HEADERS = ["Inserted", "Updated", "Deleted"];
export const RUN_SEVERITIES = { ok: "ok", running: "", interrupted: "warning", failed: "error", gap: "error" };

// A run that has not ended has recorded only the time up to its last commit.
export function getRunSeconds(run) {
  return run.status === "running" ? Math.max(run.seconds, Math.round(getAgeSeconds(run.started_at))) : run.seconds;
}

export function formatRunDuration(run) {
  const duration = formatDuration(getRunSeconds(run));
  return run.status === "running" || run.finished_at ? duration : `over ${duration}`;
}

export function drawRuns({ runs }) {
  updateElement("runs", runs.length ? runs.toReversed().map(createRun) : "No run yet");
}

function createRun(run) {
  const rowCount = run.tables.flatMap((table) => OPERATIONS.map((name) => table[name])).reduce((a, b) => a + b, 0);
  const summary = createElement(
    "summary",
    {},
    createTime(run.started_at),
    createOutcome(run),
    createElement("span", {}, formatRunDuration(run)),
    createElement("span", {}, formatCount(rowCount, "row")),
  );
  const rows = run.tables.map((table) => ({
    key: table.target,
    cells: [table.target, ...OPERATIONS.map((name) => table[name].toLocaleString())],
  }));
  const positions = run.to ? `, from ${run.from ?? "the start"} to ${run.to}` : "";
  const details = createElement(
    "div",
    {},
    createMessage("", `Run ${run.run_id}: \`${run.command}\`${positions}`),
    run.error && createMessage("Error", run.error),
    rows.length ? createTable(["Table", ...OPERATION_HEADERS], rows) : null,
  );
  return createElement("details", { "data-key": run.run_id }, summary, details);
}

function createOutcome(run) {
  return createElement("span", { class: `outcome ${RUN_SEVERITIES[run.status]}` }, run.status);
}

export function drawPackages({ packages }) {
  if (!packages.length) return updateElement("packages");
  const rows = packages.map((summary) => ({
    key: summary.capture,
    cells: [
      summary.package,
      summary.loaded_at ? createTime(summary.loaded_at) : "never",
      summary.last_run ? createOutcome(summary.last_run) : "none",
    ],
  }));
  const title = createElement("h2", {}, "Packages of the control database");
  updateElement("packages", title, createTable(["Package", "Last load", "Last run"], rows));
}
