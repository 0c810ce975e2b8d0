// Draws the cells and the legend.

import { element } from "./dom.js";
import { STATES, decades, fills } from "./palette.js";

const GAP_FROM_HEIGHT = 8;

export function paintCells(canvas, grid, measure, bands, bandHeight) {
  const context = sized(canvas, canvas.clientWidth, bands.length * bandHeight);
  const styles = fills(context, decades(grid.cells[measure]));
  const [first, steps] = [grid.edges[0], grid.edges.at(-1) - grid.edges[0]];
  const xs = grid.edges.map((step) => Math.round(((step - first) / steps) * canvas.width));
  const y = (index) => Math.round((index / bands.length) * canvas.height);
  const gap = bandHeight >= GAP_FROM_HEIGHT ? Math.round(devicePixelRatio) : 0;
  bands.forEach((band, index) => {
    // Columns narrower than a pixel are drawn as one, so that a single NaN stays in sight.
    let code = 0;
    for (let column = 0; column < xs.length - 1; column++) {
      code = Math.max(code, grid.code(measure, grid.worst(measure, band, column), column));
      const x = Math.min(xs[column], canvas.width - 1);
      context.fillStyle = styles[code];
      context.fillRect(x, y(index), Math.max(1, xs[column + 1] - x), y(index + 1) - y(index) - gap);
      if (xs[column + 1] > x) code = 0;
    }
  });
}

export function legend(cells) {
  const range = decades(cells);
  const states = [...STATES].map(([code, name]) => {
    const swatch = element("canvas");
    const context = sized(swatch, 16, 12);
    context.fillStyle = fills(context, range)[code];
    context.fillRect(0, 0, swatch.width, swatch.height);
    return element("span", {}, swatch, name);
  });
  return [range && element("span", {}, `1e${range[0]}`, element("i", { class: "scale" }), `1e${range[1]}`), states];
}

function sized(canvas, width, height) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  canvas.style.height = `${height}px`;
  return canvas.getContext("2d");
}
