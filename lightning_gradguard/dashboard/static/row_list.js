// The rows of the heat map, each with its name. A long list scrolls, and only what is in sight is drawn.

import { element } from "./dom.js";
import { paintCells } from "./paint.js";
import { update } from "./update.js";

const [THINNEST, TALLEST] = [14, 28];
const [MOST_AT_ONCE, MOST_WHEN_SCROLLING] = [40, 22];
// Beyond each edge, so that scrolling shows no gap before the next drawing.
const SPARE = 8;

export class RowList {
  #names = element("div", { class: "names" });
  #view = null;
  #drawn = [];
  #height = TALLEST;
  canvas = element("canvas", { role: "img", "aria-label": "Heat map of layers against steps" });
  #window = element("div", { class: "plot window" }, this.#names, this.canvas);
  #all = element("div", {}, this.#window);
  node = element("div", { class: "rows" }, this.#all);

  get scrolls() {
    return this.#view.rows.length > MOST_AT_ONCE;
  }

  /** The part of the list that is in sight, as shares of the whole. */
  get inSight() {
    const { scrollTop, clientHeight, scrollHeight } = this.node;
    return [scrollTop / scrollHeight, (scrollTop + clientHeight) / scrollHeight];
  }

  /** `view` has the `grid`, the `measure`, the `rows` that pass the filter, and the set of `marked` ones. */
  show(view) {
    this.#view = view;
    const count = view.rows.length;
    this.#height = Math.max(THINNEST, Math.min(TALLEST, Math.floor((MOST_WHEN_SCROLLING * THINNEST) / count)));
    this.#all.style.height = `${count * this.#height}px`;
    this.node.style.maxHeight = this.scrolls ? `${MOST_WHEN_SCROLLING * this.#height}px` : "";
    this.node.classList.toggle("scrolls", this.scrolls);
    this.draw();
  }

  draw() {
    const { grid, measure, rows, marked } = this.#view;
    const top = Math.floor(this.node.scrollTop / this.#height);
    const first = Math.max(0, top - SPARE);
    this.#drawn = this.scrolls ? rows.slice(first, top + MOST_WHEN_SCROLLING + SPARE) : rows;
    Object.assign(this.#window.style, { top: `${first * this.#height}px`, lineHeight: `${this.#height}px` });
    update(this.#names, this.#drawn.map((row) => label(row, marked.has(row))));
    paintCells(this.canvas, grid, measure, this.#drawn.map((row) => [row]), this.#height);
  }

  /** The row at a share of the canvas's height. */
  rowAt(share) {
    return this.#drawn[Math.floor(share * this.#drawn.length)];
  }

  /** Centres the rows from `first` to `last`, or starts just above the first if they do not fit. */
  scrollTo(first, last = first) {
    const [from, to] = [first, last].map((row) => this.#view.rows.indexOf(row));
    const above = Math.max(1, Math.floor((MOST_WHEN_SCROLLING - (to - from + 1)) / 2));
    this.node.scrollTop = (from - above) * this.#height;
    this.draw();
  }
}

/** It is clipped at its start, since the end of a name says most; `bdi` keeps its characters in order. */
function label(row, marked) {
  const attributes = { class: marked ? "name marked" : "name", title: row.label, "data-key": row.label };
  return element("div", attributes, element("bdi", {}, row.label));
}
