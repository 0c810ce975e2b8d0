// The heat map's data: its rows, and their cells.

import { CONCERN, decades } from "./palette.js";

function decode(text) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = characters.charCodeAt(at);
  return bytes;
}

export class Grid {
  #ranges = {};
  #rowsByName = new Map();

  /** Only logs of format 1 have a `group` of several parameters in a row. */
  constructor({ names, group, edges, gradient, update }) {
    this.edges = edges;
    this.group = group;
    this.cells = { gradient: decode(gradient), update: decode(update) };
    this.rows = Array.from({ length: Math.ceil(names.length / group) }, (_, index) => {
      const own = names.slice(index * group, (index + 1) * group);
      return { index, names: own, label: own.length > 1 ? `${own[0]} … ${own.at(-1)}` : own[0] };
    });
    for (const row of this.rows) {
      for (const name of row.names.flatMap(withModules)) {
        if (!this.#rowsByName.has(name)) this.#rowsByName.set(name, []);
        this.#rowsByName.get(name).push(row);
      }
    }
  }

  matching(text) {
    const wanted = text.trim().toLowerCase();
    return this.rows.filter((row) => row.names.some((name) => name.toLowerCase().includes(wanted)));
  }

  /** The rows that hold one of the subjects, each the name of a parameter or of a module around it. */
  rowsOf(subjects) {
    return new Set(subjects.flatMap((subject) => this.#rowsByName.get(subject) ?? []));
  }

  range(measure) {
    return (this.#ranges[measure] ??= decades(this.cells[measure]));
  }

  code(measure, row, column) {
    return this.cells[measure][column * this.rows.length + row.index];
  }

  worst(measure, rows, column) {
    const [cells, start] = [this.cells[measure], column * this.rows.length];
    let worst = rows[0];
    for (const row of rows) if (CONCERN[cells[start + row.index]] > CONCERN[cells[start + worst.index]]) worst = row;
    return worst;
  }

  /** The column at a share of the map's width. */
  columnAt(share) {
    const step = this.edges[0] + share * (this.edges.at(-1) - this.edges[0]);
    return this.edges.findIndex((edge) => edge > step) - 1;
  }
}

const withModules = (name) => name.split(".").map((_, at, parts) => parts.slice(0, at + 1).join("."));
