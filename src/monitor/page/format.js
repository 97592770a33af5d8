// Formats durations, sizes, times and messages for display.

import { createElement } from "./dom.js";

const MINUTE = 60;
const HOUR = 60 * MINUTE;
const DAY = 24 * HOUR;
const MEBIBYTE = 2 ** 20;
const GIBIBYTE = 2 ** 30;

const TIME_FORMAT = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
  timeZoneName: "short",
});

export function formatDuration(seconds) {
  if (seconds === 0) return "0 s";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 1.5 * MINUTE) return `${Number(seconds.toFixed(1))} s`;
  if (seconds < 1.5 * HOUR) return `${Math.round(seconds / MINUTE)} min`;
  if (seconds < 2 * DAY) return `${(seconds / HOUR).toFixed(1)} h`;
  return `${(seconds / DAY).toFixed(1)} days`;
}

export function formatSize(bytes) {
  return bytes < GIBIBYTE ? `${Math.round(bytes / MEBIBYTE)} MiB` : `${(bytes / GIBIBYTE).toFixed(1)} GiB`;
}

export function formatCount(count, noun) {
  return `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatLag({ lag_seconds: seconds, lag_exact: isExact }) {
  if (seconds == null) return "unknown";
  return isExact ? formatDuration(seconds) : `at most ${formatDuration(seconds)}`;
}

export function formatTime(time) {
  return TIME_FORMAT.format(new Date(time));
}

export function getAgeSeconds(time) {
  return Math.max(0, (Date.now() - new Date(time)) / 1000);
}

// The time with its zone, and how long ago that was.
export function createTime(time) {
  const age = createElement("span", { class: "muted" }, `(${formatDuration(Math.round(getAgeSeconds(time)))} ago)`);
  const attributes = { datetime: new Date(time).toISOString() };
  return createElement("time", attributes, createElement("span", {}, formatTime(time)), " ", age);
}

// A paragraph in which `quoted` parts of the text are code.
export function createMessage(label, text) {
  const parts = text.split("`").map((part, index) => (index % 2 ? createElement("code", {}, part) : part));
  return createElement("p", { class: "message" }, label ? createElement("b", {}, `${label}: `) : null, parts);
}
