// Draws the headline, the main figures, the progress of a copy, and the current or last problem.

import { createElement, updateElement } from "./dom.js";
import { createMessage, createTime, formatDuration, formatLag, formatSize } from "./format.js";
import { findUnresolvedRun } from "./health.js";
import { formatRunDuration } from "./runs.js";

export function drawHeadline(severity, headline) {
  document.getElementById("summary").className = severity;
  updateElement("headline", headline);
  document.title = `${document.getElementById("package").textContent}: ${headline}`;
}

export function drawFacts({ status, runs, max_lag_seconds: maxLagSeconds }) {
  const facts = [
    ["Lag", status, formatLag],
    ["Allowed", maxLagSeconds, formatDuration],
    ["Capture lag", status?.capture_lag_seconds, formatDuration],
    ["Last load", status?.loaded_at, createTime],
    ["Last run", runs.at(-1), (run) => `${run.status}, ${formatRunDuration(run)}`],
    ["Rejected rows", status?.rejected_rows || null, (count) => count.toLocaleString()],
    ["Position", status?.position, String],
    ["Log kept by the source", status?.retained_bytes, formatSize],
    ["Retention left", status?.retention_left_seconds, formatDuration],
    ["Retention left", status?.retention_left_bytes, formatSize],
  ];
  const items = facts
    .filter(([, value]) => value != null)
    .map(([name, value, format]) =>
      createElement("div", { "data-key": name }, createElement("dt", {}, name), createElement("dd", {}, format(value))),
    );
  updateElement("facts", items);
}

export function drawProgress({ progress }) {
  if (!progress) return updateElement("progress");
  const { copied_chunks: value, total_chunks: max } = progress;
  const text = `${value.toLocaleString()} of ${max.toLocaleString()} chunks copied`;
  updateElement("progress", createElement("label", {}, createElement("progress", { value, max }), text));
}

export function drawProblem(sample) {
  const problem = findProblem(sample);
  const warnings = (sample.status?.warnings ?? []).map((warning) => createMessage("Warning", warning));
  const title = problem?.title ?? (warnings.length ? "Warnings" : null);
  const section = updateElement(
    "problem",
    title && createElement("h2", {}, title),
    problem?.cause && createMessage("", problem.cause),
    problem?.remedy && createMessage("Remedy", problem.remedy),
    warnings,
  );
  section.className = `figures ${problem?.severity ?? "warning"}`;
}

function findProblem({ status, error, remedy, runs }) {
  if (error) return { severity: "error", title: "Problem", cause: error, remedy };
  if (status?.problem) return { severity: "error", title: "Problem", cause: status.problem, remedy: status.remedy };

  const failedRun = runs.findLast((run) => run.error);
  if (!failedRun) return null;
  const title = [`error of run ${failedRun.run_id}, `, createTime(failedRun.finished_at ?? failedRun.started_at)];
  if (findUnresolvedRun(runs)) {
    return { severity: "error", title: ["The ", ...title], cause: failedRun.error, remedy: failedRun.remedy };
  }
  // Its remedy has been applied, and must not be applied again.
  return { severity: "resolved", title: ["Resolved: the ", ...title], cause: failedRun.error };
}
