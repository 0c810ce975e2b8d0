// Draws the cells and the legend.

import { shareOf } from "./axes.js";
import { element } from "./dom.js";
import { STATES, fills } from "./palette.js";

const GAP_FROM_HEIGHT = 8;

/** Each line is a list of rows, and shows the worst of them. */
export function paintCells(canvas, grid, measure, lines, lineHeight) {
  const context = sized(canvas, canvas.clientWidth, lines.length * lineHeight);
  const thin = lineHeight < GAP_FROM_HEIGHT;
  const styles = fills(context, grid.range(measure), thin);
  const xs = grid.edges.map((step) => Math.round(shareOf(grid.edges, step) * canvas.width));
  const y = (index) => Math.round((index / lines.length) * canvas.height);
  const gap = thin ? 0 : Math.round(devicePixelRatio);
  lines.forEach((rows, index) => {
    // Columns narrower than a pixel are drawn as one, so that a single NaN stays in sight.
    let code = 0;
    for (let column = 0; column < xs.length - 1; column++) {
      code = Math.max(code, grid.code(measure, grid.worst(measure, rows, column), column));
      const x = Math.min(xs[column], canvas.width - 1);
      context.fillStyle = styles[code];
      context.fillRect(x, y(index), Math.max(1, xs[column + 1] - x), y(index + 1) - y(index) - gap);
      if (xs[column + 1] > x) code = 0;
    }
  });
}

export function legend(range) {
  const states = [...STATES].map(([code, name]) => {
    const swatch = element("canvas");
    const context = sized(swatch, 16, 12);
    context.fillStyle = fills(context, range)[code];
    context.fillRect(0, 0, swatch.width, swatch.height);
    // What a canvas shows is no attribute, so the key says when it has to be replaced.
    swatch.dataset.key = document.documentElement.dataset.theme;
    return element("span", { "data-key": name }, swatch, name);
  });
  return [range && element("span", {}, `1e${range[0]}`, element("i", { class: "scale" }), `1e${range[1]}`), states];
}

function sized(canvas, width, height) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  canvas.style.height = `${height}px`;
  return canvas.getContext("2d");
}
