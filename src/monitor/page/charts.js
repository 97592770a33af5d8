// Draws the charts of lag and of run durations, each in a box of 100 by 100 units.

import { createElement, createSvgElement, updateElement } from "./dom.js";
import { formatDuration, formatTime } from "./format.js";
import { RUN_SEVERITIES, formatRunDuration, getRunSeconds } from "./runs.js";

const MIN_BAR_SLOTS = 12;
const MIN_BAR_HEIGHT = 2;

export function drawLagChart({ lags }) {
  if (lags.length < 2) return drawChart("lag-chart", 1, [], ["Nothing to show yet"]);
  const [firstTime] = lags[0];
  const [lastTime] = lags.at(-1);
  const maxSeconds = Math.max(1, ...lags.map(([, seconds]) => seconds));
  const points = lags.map(([time, seconds]) => {
    const x = (100 * (time - firstTime)) / (lastTime - firstTime);
    const y = 99 - (98 * seconds) / maxSeconds;
    return `${x},${y}`;
  });
  const area = createSvgElement("polygon", { points: ["0,100", ...points, "100,100"].join(" ") });
  const line = createSvgElement("polyline", { points: points.join(" ") });
  drawChart("lag-chart", maxSeconds, [area, line], [formatTime(firstTime * 1000), formatTime(lastTime * 1000)]);
}

export function drawDurationChart({ runs }) {
  if (!runs.length) return drawChart("duration-chart", 1, [], ["No run yet"]);
  const maxSeconds = Math.max(0.001, ...runs.map(getRunSeconds));
  const slotWidth = 100 / Math.max(runs.length, MIN_BAR_SLOTS);
  const bars = runs.map((run, index) => {
    const height = Math.max(MIN_BAR_HEIGHT, (100 * getRunSeconds(run)) / maxSeconds);
    const bounds = { x: (index + 0.15) * slotWidth, y: 100 - height, width: 0.7 * slotWidth, height };
    const title = createSvgElement("title", {}, `Run ${run.run_id}: ${run.status}, ${formatRunDuration(run)}`);
    return createSvgElement("rect", { ...bounds, class: RUN_SEVERITIES[run.status] }, title);
  });
  drawChart("duration-chart", maxSeconds, bars, [`runs ${runs[0].run_id} to ${runs.at(-1).run_id}`]);
}

function drawChart(id, maxSeconds, shapes, xLabels) {
  const maxLabel = formatDuration(maxSeconds);
  const attributes = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" };
  const plot = createSvgElement("svg", { ...attributes, "aria-label": `up to ${maxLabel}` }, shapes);
  updateElement(id, createAxis("y-axis", [maxLabel, formatDuration(0)]), plot, createAxis("x-axis", xLabels));
}

function createAxis(className, labels) {
  return createElement("div", { class: `${className} muted` }, labels.map((label) => createElement("span", {}, label)));
}
