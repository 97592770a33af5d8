// Decides how healthy a package is. Invariant: the severity is "ok" only if nothing needs a person.

import { formatCount, formatLag } from "./format.js";

// Without --max-lag no lag is an error, but this much is a warning.
const DEFAULT_LAG_LIMIT_SECONDS = 900;

// The last run that ended or loaded something, if it ended with an error.
export function findUnresolvedRun(runs) {
  const lastRun = runs.findLast((run) => run.status !== "running" || run.to !== run.from);
  return lastRun && !["ok", "running"].includes(lastRun.status) ? lastRun : null;
}

// The severity of a table's lag, or "" if it is within the limit.
export function getLagSeverity({ lag_seconds: seconds }, maxLagSeconds) {
  if (seconds == null) return "warning";
  if (seconds <= (maxLagSeconds ?? DEFAULT_LAG_LIMIT_SECONDS)) return "";
  return maxLagSeconds == null ? "warning" : "error";
}

// The latest first. A table without a lag has not been loaded, and counts as the latest.
export function sortByLag(tables) {
  const getLag = (table) => table.lag_seconds ?? Number.MAX_VALUE;
  return tables.toSorted((left, right) => getLag(right) - getLag(left));
}

// Returns the severity and the headline.
export function assessHealth({ status, runs, progress, is_unreachable: isUnreachable, max_lag_seconds: maxLag }) {
  if (!status) return ["error", isUnreachable ? "A database does not answer" : "The package cannot run as it is"];
  if (status.state === "gap") return ["error", "Changes were lost: a reload is needed"];
  if (status.state === "source_down") {
    const names = status.sources.filter((source) => source.state === "source_down").map((source) => source.name);
    return ["error", `A source does not answer: ${names.join(", ")}`];
  }
  if (status.state === "capture_stopped") return ["error", "Capture has stopped"];

  const isRunning = runs.at(-1)?.status === "running";
  if (progress && isRunning) return ["warning", status.loaded_at ? "Copying tables" : "The first load is running"];
  const unresolvedRun = findUnresolvedRun(runs);
  if (unresolvedRun?.status === "interrupted") {
    return [status.state === "failed" ? "error" : "warning", "The last run did not finish"];
  }
  if (unresolvedRun) return ["error", "The last run failed"];
  if (!status.loaded_at) return ["warning", "Not loaded yet"];

  const lagSeverity = getLagSeverity(status, maxLag);
  if (lagSeverity) return [lagSeverity, describeLateTables(status, maxLag)];
  if (status.rejected_rows > 0) return ["warning", `${formatCount(status.rejected_rows, "row")} could not be loaded`];
  if (status.warnings.length) return ["warning", "Needs attention"];
  return ["ok", status.lag_seconds === 0 ? "Up to date" : "All is well"];
}

function describeLateTables(status, maxLagSeconds) {
  const [latest, ...others] = sortByLag(status.tables).filter((table) => getLagSeverity(table, maxLagSeconds));
  if (!latest) return `Behind by ${formatLag(status)}`;
  const state = latest.lag_seconds == null ? "is not loaded yet" : `is behind by ${formatLag(latest)}`;
  const suffix = others.length ? ` (and ${formatCount(others.length, "other table")})` : "";
  return `${latest.target} ${state}${suffix}`;
}
