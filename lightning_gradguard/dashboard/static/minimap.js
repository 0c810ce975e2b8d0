// All rows at a glance, above a list that is too long for that. A line shows the worst of its rows, and has no name.

import { counted, element } from "./dom.js";
import { paintCells } from "./paint.js";
import { update } from "./update.js";

const HEIGHT = 150;
const THINNEST = 2;

export class Minimap {
  #lines = [];
  #side = element("div", { class: "side" });
  #frame = element("div", { class: "frame" });
  canvas = element("canvas", { "aria-label": "All rows" });
  node = element("div", { class: "plot minimap" }, this.#side, element("div", {}, this.canvas, this.#frame));

  show({ grid, measure, rows, marked }) {
    const count = Math.min(rows.length, HEIGHT / THINNEST);
    const start = (line) => Math.floor((line * rows.length) / count);
    this.#lines = Array.from({ length: count }, (_, line) => rows.slice(start(line), start(line + 1)));
    const place = (line) => `top: ${(100 * line) / count}%; height: ${100 / count}%`;
    const marks = this.#lines.map(
      (own, line) => own.some((row) => marked.has(row)) && element("i", { class: "mark", style: place(line) }),
    );
    update(this.#side, element("span", {}, `all ${counted(rows.length, "row")}`), marks);
    paintCells(this.canvas, grid, measure, this.#lines, Math.floor(HEIGHT / count));
  }

  /** Frames the part that the list shows. */
  frame([from, to]) {
    Object.assign(this.#frame.style, { top: `${100 * from}%`, height: `${100 * (to - from)}%` });
  }

  /** The rows of the line at a share of the canvas's height. */
  rowsAt(share) {
    return this.#lines[Math.floor(share * this.#lines.length)];
  }
}
