// The names beside the heat map and the steps below it.

import { element, number } from "./dom.js";

export const LINE = 13;
const TICK_SPACING = 90;

export const rowName = ({ names }) => (names.length > 1 ? `${names[0]} … ${names.at(-1)}` : names[0]);

/** As many names as there is room for, and a mark beside each highlighted band. */
export function nameAxis(bands, bandHeight, highlighted) {
  const every = Math.ceil(LINE / bandHeight);
  const nodes = [];
  for (let index = 0; index < bands.length; index += every) {
    const rows = bands.slice(index, index + every).flat();
    const marked = rows.find((row) => highlighted.has(row));
    const row = marked ?? rows[0];
    const height = Math.min(every, bands.length - index) * bandHeight;
    if (height < LINE && index > 0) break;
    // The label is clipped at its start, since the end of a name says most; `bdi` keeps its characters in order.
    const attributes = { class: marked ? "name marked" : "name", title: rowName(row) };
    const label = element("div", attributes, element("bdi", {}, row.names[0]));
    label.style.lineHeight = `${height}px`;
    nodes.push(label);
  }
  bands.forEach((band, index) => {
    if (!band.some((row) => highlighted.has(row))) return;
    const mark = element("i", { class: "mark" });
    Object.assign(mark.style, { top: `${index * bandHeight}px`, height: `${Math.max(bandHeight, 3)}px` });
    nodes.push(mark);
  });
  return nodes;
}

export function stepAxis(edges, width) {
  const [first, end] = [edges[0], edges.at(-1)];
  const rough = Math.max(1, ((end - first) * TICK_SPACING) / Math.max(width, TICK_SPACING));
  const power = 10 ** Math.floor(Math.log10(rough));
  const interval = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const ticks = [];
  for (let step = Math.ceil(first / interval) * interval; step < end; step += interval) {
    const tick = element("span", {}, number(step));
    tick.style.left = `${(100 * (step - first)) / (end - first)}%`;
    ticks.push(tick);
  }
  return ticks;
}
