// The loss or the learning rates, on the heat map's axis. series.py says what a point holds.

import { shareOf } from "./axes.js";
import { element, shape, stepsText } from "./dom.js";
import { update } from "./update.js";

const MARGIN = 7;
const COLOURS = 6;
// A spread beyond this factor would press the smaller values flat on a linear scale.
const LOG_FROM = 50;

export class Chart {
  #title;
  #height;
  #fromZero;
  #lines = [];
  #edges;
  #side = element("div", { class: "side" });
  #key = element("div", { class: "key" });

  /** With `fromZero`, a linear scale includes zero, and only unlike peaks call for a logarithmic one. */
  constructor(title, height, { fromZero = false } = {}) {
    [this.#title, this.#height, this.#fromZero] = [title, height, fromZero];
    this.picture = shape("svg", { height, role: "figure", "aria-label": title });
    this.node = element("div", { class: "plot chart" }, this.#side, this.picture, this.#key);
  }

  show(curves, edges) {
    [this.#lines, this.#edges] = [distinct(curves), edges];
    this.node.hidden = curves.length === 0;
    if (this.node.hidden) return;
    const width = this.picture.clientWidth;
    const { low, high, log, share } = this.#scale();
    const x = (step) => round(shareOf(edges, step) * width);
    const y = (value) => round(this.#height - MARGIN - share(value) * (this.#height - 2 * MARGIN));
    update(this.picture, this.#lines.map((line, at) => draw(line.points, `line-${at % COLOURS}`, x, y)));
    update(
      this.#side,
      element("span", { class: "tick" }, high > low && short(high)),
      element("span", {}, element("b", {}, this.#title), log && " (log)", high === low && ` ${short(high)}`),
      element("span", { class: "tick" }, high > low && short(low)),
    );
    const entry = (line, at) => element("span", { class: `line-${at % COLOURS}` }, line.name);
    update(this.#key, this.#lines.length > 1 && this.#lines.map(entry));
  }

  /** The contents of the tooltip, at a share of the width. */
  describe(share) {
    const step = this.#edges[0] + share * (this.#edges.at(-1) - this.#edges[0]);
    const distance = ({ first, last }) => Math.max(first - step, step - last - 1, 0);
    return this.#lines.map(({ name, points }) => {
      const point = points.reduce((best, each) => (distance(each) < distance(best) ? each : best));
      const spread = point.high > point.low && `mean of ${short(point.low)} to ${short(point.high)}`;
      const values = [point.count > 0 && short(point.mean), point.notFinite > 0 && "NaN or Inf"];
      return [
        element("code", {}, name),
        element("strong", {}, values.filter(Boolean).join(", and ")),
        element("span", { class: "faint" }, [stepsText(point.first, point.last), spread].filter(Boolean).join(" · ")),
      ];
    });
  }

  /** From the lowest mean, since one easy batch says little, to the highest value, since one spike says much. */
  #scale() {
    const finite = this.#lines.map(({ points }) => points.filter((point) => point.count > 0));
    const means = finite.flat().map((point) => point.mean);
    const peaks = finite.map((points) => Math.max(...points.map((point) => point.high)));
    const [least, high] = [Math.min(...means), Math.max(...peaks)];
    const smallest = (values) => Math.min(...values.filter((value) => value > 0));
    const log = least >= 0 && high > LOG_FROM * smallest(this.#fromZero ? peaks : means);
    const low = this.#fromZero && !log ? Math.min(0, least) : least;
    // On a logarithmic scale, zero lies a decade below the smallest other value.
    const floor = log && low === 0 ? smallest(means) / 10 : low;
    // Halves, so that the difference of two huge values does not overflow.
    const scaled = (value) => (log ? Math.log(Math.max(value, floor)) : Math.max(value, floor) / 2);
    const share = (value) => (high > low ? (scaled(value) - scaled(low)) / (scaled(high) - scaled(low)) : 0.5);
    return { low, high, log, share };
  }
}

/** Groups that differ only in weight decay have the same rate, and would hide each other. */
function distinct(curves) {
  const lines = new Map();
  for (const { name, points } of curves) {
    const key = JSON.stringify(points);
    lines.set(key, { name: lines.has(key) ? `${lines.get(key).name}, ${name}` : name, points });
  }
  return [...lines.values()];
}

/** The means as a line, their spread as a band, and a stripe wherever a value was not finite. */
function draw(points, colour, x, y) {
  const stretches = [[]];
  for (const point of points) {
    if (point.count > 0) stretches.at(-1).push(point);
    else stretches.push([]);
  }
  const middle = ({ first, last }) => x((first + last + 1) / 2);
  const path = (stretch, field) => stretch.map((point) => `${middle(point)},${y(point[field])}`);
  const filled = stretches.filter((stretch) => stretch.length > 0);
  const band = filled.map((each) => `M${[...path(each, "high"), ...path(each, "low").reverse()].join("L")}Z`);
  // `h0` makes a lone point a dot.
  const line = filled.map((each) => `M${path(each, "mean").join("L")}h0`);
  const stripes = points
    .filter((point) => point.notFinite > 0)
    .map(({ first, last }) => `M${x(first)},0h${Math.max(2, x(last + 1) - x(first))}v${MARGIN - 2}H${x(first)}Z`);
  return shape(
    "g",
    { class: colour },
    shape("path", { class: "band", d: band.join("") }),
    shape("path", { class: "mean", d: line.join("") }),
    stripes.length > 0 && shape("path", { class: "not-finite", d: stripes.join("") }),
  );
}

const round = (pixels) => Math.round(pixels * 10) / 10;

function short(value) {
  if (!Number.isFinite(value)) return "";
  const rounded = Number(value.toPrecision(4));
  const plain = rounded === 0 || (Math.abs(rounded) >= 0.01 && Math.abs(rounded) < 1e4);
  return plain ? String(rounded) : Number(value.toPrecision(3)).toExponential().replace("+", "");
}
