// The heat map's card: the curves above it, its controls, and what the pointer is on.

import { stepAxis } from "./axes.js";
import { Chart } from "./chart.js";
import { counted, element, number, stepsText } from "./dom.js";
import { aboutTraining } from "./findings.js";
import { Grid } from "./grid.js";
import { Minimap } from "./minimap.js";
import { Onsets } from "./onsets.js";
import { legend } from "./paint.js";
import { describe } from "./palette.js";
import { RowList } from "./row_list.js";
import { Tooltip } from "./tooltip.js";
import { update } from "./update.js";

const [CHARACTER, LEAST_NAMES, MOST_NAMES] = [6.7, 120, 0.42];
const MEASURES = {
  gradient: ["Gradient size", "Root mean square of each gradient, before clipping."],
  update: ["Update ratio", "Size of one optimizer step relative to the weights, sampled every few dozen steps."],
};

export class HeatMap {
  #run;
  #data = null;
  #grid = null;
  #measure = "gradient";
  #findings = [];
  #selected;
  #scrolled = false;
  #onsets;
  #loss = new Chart("loss", 76);
  #rates = new Chart("learning rate", 52, { fromZero: true });
  #minimap = new Minimap();
  #list = new RowList();
  #tooltip = new Tooltip();
  #steps = element("div", { class: "steps" });
  #legend = element("div", { class: "legend" });
  #caption = element("p", { class: "faint caption" });
  #filter = element("input", { class: "last", type: "search", placeholder: "Filter layers", "aria-label": "Filter" });
  #buttons = Object.entries(MEASURES).map(([measure, [title]]) =>
    element("button", { value: measure, onclick: () => this.#choose(measure) }, title),
  );

  /** `onFlag` gets the finding whose flag was clicked. */
  constructor(onFlag) {
    this.#onsets = new Onsets(onFlag);
    const curves = [this.#onsets.node, this.#loss.node, this.#rates.node, this.#onsets.lines];
    this.node = element(
      "section",
      { class: "card map", "aria-label": "Layers", hidden: "" },
      element("div", { class: "bar" }, element("div", { class: "switch" }, this.#buttons), this.#filter),
      element("div", { class: "curves" }, curves),
      this.#minimap.node,
      this.#list.node,
      element("div", { class: "plot" }, element("span", { class: "unit" }, "step"), this.#steps),
      this.#legend,
      this.#caption,
      this.#tooltip.node,
    );
    this.#filter.addEventListener("input", () => {
      this.#list.node.scrollTop = 0;
      this.#scrolled = true;
      this.draw();
    });
    this.#list.node.addEventListener("scroll", () => this.#followScrolling());
    this.#minimap.canvas.addEventListener("click", (event) => this.#jump(event));
    for (const chart of [this.#loss, this.#rates]) this.#tooltip.watch(chart.picture, (x) => chart.describe(x));
    this.#tooltip.watch(this.#list.canvas, (x, y) => this.#describe([this.#list.rowAt(y)], x));
    this.#tooltip.watch(this.#minimap.canvas, (x, y) => this.#describe(this.#minimap.rowsAt(y), x));
    window.addEventListener("resize", () => this.draw());
  }

  /** Nothing is drawn until `highlight` says which of the findings is selected. */
  load(run, data, findings) {
    if (run !== this.#run) [this.#run, this.#scrolled, this.#list.node.scrollTop] = [run, false, 0];
    [this.#data, this.#grid, this.#findings] = [data, data && new Grid(data), findings.filter(aboutTraining)];
    this.node.hidden = !data;
  }

  /** What the card can show of a finding: "layers", "onset" or nothing. */
  shows(finding) {
    if (!this.#grid || !aboutTraining(finding)) return null;
    return this.#grid.rowsOf(finding.subjects).size > 0 ? "layers" : "onset";
  }

  /** A run opens at its first marked rows. After that, only the reader scrolls. */
  highlight(finding) {
    this.#selected = finding;
    this.draw();
    if (!this.#scrolled && this.#grid) this.#scrollToMarks();
  }

  /** Brings the marked rows into view, or the flag of a finding that has none. */
  reveal() {
    const passing = new Set(this.#grid.matching(this.#filter.value));
    if ([...this.#marked()].some((row) => !passing.has(row))) this.#filter.value = "";
    this.draw();
    this.#scrollToMarks();
    this.node.scrollIntoView({ block: "nearest" });
    (this.node.querySelector(".name.marked") ?? this.#onsets.node).scrollIntoView({ block: "nearest" });
    // They may have been in view already, and a click should be seen to do something.
    for (const node of this.node.querySelectorAll(".marked, .selected")) node.animate({ opacity: [0, 1] }, 600);
  }

  draw() {
    const grid = this.#grid;
    if (!grid) return;
    const view = { grid, measure: this.#measure, rows: grid.matching(this.#filter.value), marked: this.#marked() };
    for (const button of this.#buttons) button.setAttribute("aria-pressed", button.value === this.#measure);
    const longest = grid.rows.reduce((most, row) => Math.max(most, row.label.length), 0);
    const names = Math.min(Math.max(LEAST_NAMES, longest * CHARACTER + 14), MOST_NAMES * this.node.clientWidth);
    this.node.style.setProperty("--names", `${Math.round(names)}px`);
    this.#list.show(view);
    // The list's scroll bar takes room, which the others leave free to stay on its axis.
    this.node.style.setProperty("--gutter", `${this.#list.node.offsetWidth - this.#list.node.clientWidth}px`);
    this.#minimap.node.hidden = !this.#list.scrolls;
    if (this.#list.scrolls) this.#minimap.show(view);
    this.#minimap.frame(this.#list.inSight);
    this.#loss.show(this.#data.losses, grid.edges);
    this.#rates.show(this.#data.rates, grid.edges);
    this.#onsets.show(this.#findings, this.#selected, grid.edges, this.#steps.clientWidth);
    update(this.#steps, stepAxis(grid.edges, this.#steps.clientWidth));
    update(this.#legend, legend(grid.range(this.#measure)));
    update(this.#caption, this.#explain(view).filter(Boolean).join(" "));
    this.#tooltip.refresh();
  }

  #marked() {
    return this.#grid.rowsOf(this.#selected?.subjects ?? []);
  }

  #scrollToMarks() {
    const marked = this.#marked();
    const rows = this.#grid.matching(this.#filter.value).filter((row) => marked.has(row));
    if (rows.length === 0) return;
    this.#scrolled = true;
    this.#list.scrollTo(rows[0], rows.at(-1));
  }

  #followScrolling() {
    if (!this.#grid) return;
    this.#scrolled ||= this.#list.node.scrollTop > 0;
    this.#list.draw();
    this.#minimap.frame(this.#list.inSight);
    this.#tooltip.refresh();
  }

  #jump({ offsetX, offsetY, target: { clientWidth, clientHeight } }) {
    const [rows, column] = [this.#minimap.rowsAt(offsetY / clientHeight), this.#grid.columnAt(offsetX / clientWidth)];
    if (rows && column >= 0) this.#list.scrollTo(this.#grid.worst(this.#measure, rows, column));
  }

  #choose(measure) {
    this.#measure = measure;
    this.draw();
  }

  #explain({ grid, rows }) {
    if (rows.length === 0) return ["No layer matches the filter."];
    return [
      MEASURES[this.#measure][1],
      this.#list.scrolls && "Each line of the upper map shows the worst of its rows; click one to go there.",
      grid.group > 1 && `An earlier release wrote this log, and kept only the worst of every ${grid.group} parameters.`,
    ];
  }

  #describe(rows, share) {
    const grid = this.#grid;
    if (!grid || !rows?.[0]) return null;
    const column = grid.columnAt(share);
    const row = grid.worst(this.#measure, rows, column);
    const among = rows.length > 1 ? counted(rows.length, "row") : row.names.length > 1 && number(row.names.length);
    const when = stepsText(grid.edges[column], grid.edges[column + 1] - 1);
    return [
      element("code", {}, row.label),
      element("strong", {}, describe(grid.code(this.#measure, row, column))),
      element("span", { class: "faint" }, among ? `${when} · the worst of ${among}` : when),
    ];
  }
}
