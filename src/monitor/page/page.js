// Fetches status.json at an interval, and draws it.

import { drawDurationChart, drawLagChart } from "./charts.js";
import { updateElement } from "./dom.js";
import { createTime } from "./format.js";
import { assessHealth } from "./health.js";
import { drawLineage } from "./lineage.js";
import { drawPackages, drawRuns } from "./runs.js";
import { drawSources } from "./sources.js";
import { drawFacts, drawHeadline, drawProblem, drawProgress } from "./summary.js";
import { drawTables } from "./tables.js";

const REFRESH_INTERVAL_MS = 3000;
const FETCH_TIMEOUT_MS = 20000;

let updatedAt = null;

async function fetchSample() {
  const response = await fetch("status.json", { signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });
  if (!response.ok) throw new Error(`HTTP status ${response.status}`);
  return response.json();
}

function drawSample(sample) {
  updatedAt = Date.now();
  document.body.classList.remove("stale");
  updateElement("package", sample.package);
  drawHeadline(...assessHealth(sample));
  drawProgress(sample);
  drawFacts(sample);
  drawProblem(sample);
  drawLagChart(sample);
  drawDurationChart(sample);
  drawSources(sample);
  drawTables(sample);
  drawRuns(sample);
  drawPackages(sample);
  drawLineage(sample);
}

// The last figures stay, dimmed, since they may be all that is known.
function drawFetchError(error) {
  document.body.classList.add("stale");
  drawHeadline("error", `nightload does not answer (${error.message})`);
}

async function refreshPage() {
  try {
    await fetchSample().then(drawSample, drawFetchError);
    if (updatedAt) updateElement("updated", "updated ", createTime(updatedAt));
  } finally {
    setTimeout(refreshPage, REFRESH_INTERVAL_MS);
  }
}

refreshPage();
