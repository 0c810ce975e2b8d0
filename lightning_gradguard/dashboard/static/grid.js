// The heat map's data: which rows there are, and which of them share a band on the screen.

import { concern } from "./palette.js";

const decode = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

export class Grid {
  constructor({ names, group, edges, gradient, update }) {
    this.edges = edges;
    this.group = group;
    this.parameters = names.length;
    this.cells = { gradient: decode(gradient), update: decode(update) };
    this.rows = Array.from({ length: Math.ceil(names.length / group) }, (_, index) => ({
      index,
      names: names.slice(index * group, (index + 1) * group),
    }));
  }

  /** At most `limit` bands of neighbouring rows, from the rows whose names contain `text`. */
  bands(text, limit) {
    const rows = this.rows.filter((row) => row.names.some((name) => name.toLowerCase().includes(text.toLowerCase())));
    const size = Math.max(1, Math.ceil(rows.length / limit));
    return Array.from({ length: Math.ceil(rows.length / size) }, (_, at) => rows.slice(at * size, (at + 1) * size));
  }

  code(measure, row, column) {
    return this.cells[measure][column * this.rows.length + row.index];
  }

  worst(measure, band, column) {
    const rank = (row) => concern(this.code(measure, row, column));
    return band.reduce((worst, row) => (rank(row) > rank(worst) ? row : worst));
  }

  /** The rows that hold one of the subjects, each the name of a parameter or of a module around it. */
  rowsOf(subjects) {
    const wanted = new Set(subjects);
    const covered = (name) => name.split(".").some((_, at, parts) => wanted.has(parts.slice(0, at + 1).join(".")));
    return new Set(wanted.size ? this.rows.filter((row) => row.names.some(covered)) : []);
  }
}
