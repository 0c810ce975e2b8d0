// The heat map's card: its controls, and what the pointer is on.

import { LINE, nameAxis, rowName, stepAxis } from "./axes.js";
import { counted, element, fill, number } from "./dom.js";
import { Grid } from "./grid.js";
import { legend, paintCells } from "./paint.js";
import { describe } from "./palette.js";

const HEIGHT = 560;
const [THINNEST, TALLEST] = [2, 28];
const MAX_NAMED_ROWS = 64;
const MEASURES = {
  gradient: ["Gradient size", "Root mean square of each gradient, before clipping."],
  update: ["Update ratio", "Size of one optimizer step relative to the weights."],
};

export class HeatMap {
  #grid = null;
  #measure = "gradient";
  #subjects = [];
  #bands = [];
  #canvas = element("canvas", { role: "img", "aria-label": "Heat map of layers against steps" });
  #names = element("div", { class: "names" });
  #steps = element("div", { class: "steps" });
  #legend = element("div", { class: "legend" });
  #caption = element("p", { class: "faint caption" });
  #tip = element("div", { class: "tip", role: "tooltip", hidden: "" });
  #filter = element("input", { class: "last", type: "search", placeholder: "Filter layers", "aria-label": "Filter" });
  #buttons = Object.entries(MEASURES).map(([measure, [title]]) =>
    element("button", { value: measure, onclick: () => this.#choose(measure) }, title),
  );

  constructor() {
    const plot = [this.#names, this.#canvas, element("span", { class: "unit" }, "step"), this.#steps];
    this.node = element(
      "section",
      { class: "card map", "aria-label": "Layers", hidden: "" },
      element("div", { class: "bar" }, element("div", { class: "switch" }, this.#buttons), this.#filter),
      element("div", { class: "plot" }, plot),
      this.#legend,
      this.#caption,
      this.#tip,
    );
    this.#filter.addEventListener("input", () => this.draw());
    this.#canvas.addEventListener("pointermove", (event) => this.#point(event));
    this.#canvas.addEventListener("pointerleave", () => (this.#tip.hidden = true));
    window.addEventListener("resize", () => this.draw());
  }

  show(data) {
    this.#grid = data && new Grid(data);
    this.node.hidden = !data;
    this.draw();
  }

  highlight(subjects) {
    this.#subjects = subjects;
    this.draw();
  }

  draw() {
    const grid = this.#grid;
    if (!grid) return;
    const bands = (this.#bands = grid.bands(this.#filter.value.trim(), HEIGHT / THINNEST));
    const least = bands.length <= MAX_NAMED_ROWS ? LINE : THINNEST;
    const bandHeight = Math.max(least, Math.min(TALLEST, Math.floor(HEIGHT / bands.length)));
    const highlighted = grid.rowsOf(this.#subjects);
    for (const button of this.#buttons) button.setAttribute("aria-pressed", button.value === this.#measure);
    fill(this.#names, nameAxis(bands, bandHeight, highlighted));
    fill(this.#legend, legend(grid.cells[this.#measure]));
    fill(this.#caption, this.#explain(highlighted).filter(Boolean).join(" "));
    paintCells(this.#canvas, grid, this.#measure, bands, bandHeight);
    fill(this.#steps, stepAxis(grid.edges, this.#canvas.clientWidth));
  }

  #choose(measure) {
    this.#measure = measure;
    this.draw();
  }

  #explain(highlighted) {
    const { group, parameters } = this.#grid;
    if (this.#bands.length === 0) return ["No layer matches the filter."];
    return [
      MEASURES[this.#measure][1],
      group > 1 && `The ${counted(parameters, "parameter")} are grouped, ${group} to a row.`,
      this.#bands[0].length > 1 && `Each line shows the worst of ${this.#bands[0].length} rows; filter for more.`,
      this.#subjects.length > 0 && highlighted.size === 0 && "The highlighted finding concerns no parameter.",
    ];
  }

  #point({ clientX, clientY, offsetX, offsetY }) {
    const [grid, { clientWidth, clientHeight }] = [this.#grid, this.#canvas];
    const band = this.#bands[Math.floor((offsetY / clientHeight) * this.#bands.length)];
    const step = grid.edges[0] + (offsetX / clientWidth) * (grid.edges.at(-1) - grid.edges[0]);
    const column = grid.edges.findIndex((edge) => edge > step) - 1;
    this.#tip.hidden = !band || column < 0;
    if (this.#tip.hidden) return;
    const row = grid.worst(this.#measure, band, column);
    const [from, to] = [grid.edges[column], grid.edges[column + 1] - 1];
    fill(
      this.#tip,
      element("code", {}, rowName(row)),
      element("strong", {}, describe(grid.code(this.#measure, row, column))),
      element("span", { class: "faint" }, to > from ? `steps ${number(from)}–${number(to)}` : `step ${number(from)}`),
    );
    const left = Math.min(clientX + 14, document.documentElement.clientWidth - this.#tip.offsetWidth - 8);
    const height = this.#tip.offsetHeight;
    const top = clientY + 16 + height > innerHeight ? clientY - height - 8 : clientY + 16;
    Object.assign(this.#tip.style, { left: `${left}px`, top: `${top}px` });
  }
}
