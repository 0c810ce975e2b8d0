// What the byte in a cell means (see cells.py), and how it looks.

export const [UNMEASURED, FROZEN, NO_GRADIENT, ZERO, SMALLEST, LARGEST, NOT_FINITE] = [0, 1, 2, 3, 4, 254, 255];
const LOWEST_EXPONENT = -23;
const CODES_PER_DECADE = 8;
const MIN_DECADES = 3;
const TILE = 8;

export const STATES = new Map([
  [NO_GRADIENT, "no gradient"],
  [ZERO, "zero"],
  [NOT_FINITE, "NaN or Inf"],
  [FROZEN, "frozen"],
]);

const exponent = (code) => LOWEST_EXPONENT + (code - SMALLEST) / CODES_PER_DECADE;

/** Of several rows that share a line of pixels, the one of most concern is drawn. */
export const CONCERN = Uint16Array.from({ length: 256 }, (_, code) => code);
[CONCERN[ZERO], CONCERN[NO_GRADIENT], CONCERN[NOT_FINITE]] = [256, 257, 258];

export function describe(code) {
  if (code === UNMEASURED) return "not measured";
  const sign = code === SMALLEST ? "≤" : code === LARGEST ? "≥" : "≈";
  return STATES.get(code) ?? `${sign} ${(10 ** exponent(code)).toExponential(1)}`;
}

/** The powers of ten between which the sizes lie; null if there are none. */
export function decades(cells) {
  let [least, most] = [LARGEST + 1, 0];
  for (const code of cells) {
    if (code < SMALLEST || code > LARGEST) continue;
    if (code < least) least = code;
    if (code > most) most = code;
  }
  const high = Math.ceil(exponent(most));
  return most ? [Math.min(Math.floor(exponent(least)), high - MIN_DECADES), high] : null;
}

/** A fill style for each code. States have textures as well as colours, for readers who cannot tell those apart. */
export function fills(context, range, thin = false) {
  const style = getComputedStyle(document.documentElement);
  const colour = (name) => style.getPropertyValue(`--${name}`).trim();
  const stops = colour("scale").split(/,\s*/);
  const [low, high] = range ?? [0, 1];
  const table = Array.from({ length: 256 }, (_, code) => blend(stops, (exponent(code) - low) / (high - low)));
  table[UNMEASURED] = "transparent";
  table[FROZEN] = colour("frozen");
  table[NOT_FINITE] = colour("not-finite");
  // A thin line could fall between two rows of dots, and look frozen.
  const isDot = thin ? (x) => x % 4 < 2 : (x, y) => x % 4 === 1 && y % 4 === 1;
  table[ZERO] = texture(context, colour("zero"), colour("zero-ink"), isDot);
  table[NO_GRADIENT] = texture(context, colour("missing"), colour("missing-ink"), (x, y) => (x + y) % TILE < 2);
  return table;
}

function blend(stops, share) {
  const place = Math.min(Math.max(share, 0), 0.999) * (stops.length - 1);
  const [index, rest] = [Math.floor(place), place % 1];
  const channel = (stop, at) => parseInt(stops[stop].slice(at, at + 2), 16);
  return `rgb(${[1, 3, 5].map((at) => Math.round(channel(index, at) * (1 - rest) + channel(index + 1, at) * rest))})`;
}

function texture(context, paper, ink, isInked) {
  const scale = Math.max(1, Math.round(devicePixelRatio));
  const tile = Object.assign(document.createElement("canvas"), { width: TILE * scale, height: TILE * scale });
  const pen = tile.getContext("2d");
  for (let x = 0; x < TILE; x++) {
    for (let y = 0; y < TILE; y++) {
      pen.fillStyle = isInked(x, y) ? ink : paper;
      pen.fillRect(x * scale, y * scale, scale, scale);
    }
  }
  return context.createPattern(tile, "repeat");
}
