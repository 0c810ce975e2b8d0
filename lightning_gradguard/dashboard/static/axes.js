// The axis of steps, which the curves and the heat map share.

import { element, number } from "./dom.js";

const TICK_SPACING = 90;

/** Where a step begins, as a share of the width. */
export const shareOf = (edges, step) => (step - edges[0]) / (edges.at(-1) - edges[0]);

export function stepAxis(edges, width) {
  const [first, end] = [edges[0], edges.at(-1)];
  const rough = Math.max(1, ((end - first) * TICK_SPACING) / Math.max(width, TICK_SPACING));
  const power = 10 ** Math.floor(Math.log10(rough));
  const interval = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const ticks = [];
  for (let step = Math.ceil(first / interval) * interval; step < end; step += interval) {
    const [share, label] = [shareOf(edges, step), number(step)];
    // A number that is cut off would read as another.
    const fits = (1 - share) * width > 4 + 7 * label.length;
    ticks.push(element("span", { style: `left: ${100 * share}%` }, fits ? label : "\u00a0"));
  }
  return ticks;
}
