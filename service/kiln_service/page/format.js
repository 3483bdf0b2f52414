// Numbers, times and lists of ops, as people read them.

const numbers = (options) => new Intl.NumberFormat("en", options).format;
const threeDigits = numbers({ maximumSignificantDigits: 3 });

export const count = numbers({});

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const ratio = (value) => `${value.toFixed(2)}×`;

export const milliseconds = (ms) => (ms < 1 ? `${threeDigits(1000 * ms)} µs` : `${threeDigits(ms)} ms`);

/** Never rounds to all or nothing, which would say more than is true. */
export function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share > 0.999 && share < 1 - 1e-9) return ">99.9%";
  return `${Number((100 * share).toFixed(1))}%`;
}

/** JSON has no number for an infinite error, so that one comes as a string. */
export function error(value) {
  if (typeof value === "string") return value === "Infinity" ? "∞" : value;
  return value === 0 ? "0" : value.toExponential(1);
}

function scaled(value, units) {
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), units.length - 1);
  return `${threeDigits(value / 1000 ** power)} ${units[power]}`;
}

export const bytes = (value) => scaled(value, ["bytes", "kB", "MB", "GB", "TB"]);

export const flops = (value) => scaled(value, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);

export function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export const secondsBetween = (start, end) => (new Date(end) - new Date(start)) / 1000;

const DAY_AND_TIME = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
});

export const moment = (time) => DAY_AND_TIME.format(new Date(time));

export const tensorType = ({ dtype, shape }) => (shape ? `${dtype} [${shape.join(", ")}]` : dtype);

export const sum = (items, value) => items.reduce((total, item) => total + (value(item) ?? 0), 0);

/** Such as "MatMul ×4, Add", the commonest first. */
export function opTypes(nodes, most = Infinity) {
  const groups = [...Map.groupBy(nodes, (node) => node.op_type)].sort((a, b) => b[1].length - a[1].length);
  const named = groups
    .slice(0, most)
    .map(([op, { length }]) => (length > 1 ? `${op}\u00a0×${count(length)}` : op));
  return named.join(", ") + (groups.length > most ? ", …" : "");
}

export const firstFew = (texts, most = 6) =>
  texts.slice(0, most).join(", ") + (texts.length > most ? ` and ${count(texts.length - most)} more` : "");

export const sizes = (dimensions) =>
  Object.entries(dimensions)
    .map(([name, size]) => `${name}=${size}`)
    .join(", ");

/** Whether a speed-up's confidence interval holds 1. Older reports have none. */
export const isWithinNoise = (interval) => interval != null && interval[0] <= 1 && 1 <= interval[1];
