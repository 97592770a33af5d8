// Draws the state of each of a package's several sources.

import { createElement, createTable, updateElement } from "./dom.js";
import { formatLag, formatSize } from "./format.js";

export function drawSources({ status }) {
  if (!status?.sources?.length) return updateElement("sources");
  const rows = status.sources.map((source) => ({
    key: source.name,
    severity: source.state === "ok" ? "" : "error",
    cells: [
      source.name,
      source.state.replace("_", " "),
      formatLag(source),
      source.position ?? "",
      source.retained_bytes == null ? "" : formatSize(source.retained_bytes),
    ],
  }));
  const table = createTable(["Source", "State", "Lag", "Position", "Log kept"], rows);
  const title = createElement("h2", {}, "Sources");
  updateElement("sources", title, createElement("div", { class: "scrollable", tabindex: 0 }, table));
}
