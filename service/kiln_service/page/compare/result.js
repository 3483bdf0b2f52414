// What the worker found: speed, the difference of the outputs, size and source.

import { html } from "../dom.js";
import * as format from "../format.js";
import { bar, capped, card, note, table } from "../widgets.js";

const VERDICTS = { faster: ["B is faster", "good"], slower: ["B is slower", "poor"], within_noise: ["within noise"] };
const SOURCES = new Map([
  [true, ["Same model", "by its SHA-256"]],
  [false, ["Different models", "by their SHA-256"]],
  [null, ["Unknown", "an earlier release recorded none"]],
]);
const OUTPUT_COLUMNS = [
  ["Output"],
  ["Error", "number"],
  ["Cosine", "number"],
  ["Top-1", "number"],
  ["Rank correlation", "number optional"],
];
const FIRST_OUTPUTS = 8;

export const notice = (kind, { code, message }) =>
  html("p", { class: `notice ${kind}` }, html("code", { class: "code" }, code), message);

export const resultCards = (result) => [
  tiles(result),
  result.warnings.map((warning) => notice("warning", warning)),
  html("div", { class: "columns" }, speedCard(result), outputsCard(result)),
];

const tile = (label, value, remark, kind) =>
  html(
    "div",
    { class: "card" },
    html("dt", {}, label),
    html("dd", { class: kind }, value),
    html("dd", { class: "muted" }, remark),
  );

/** Two builds are often within a percent, where two decimals would hide which side of 1 they are on. */
const fineRatio = (value) => `${value.toFixed(3)}×`;

const verdictOf = ({ verdict, speedup_interval }) =>
  verdict ? `${VERDICTS[verdict][0]}: ${speedup_interval.map(fineRatio).join(" to ")}` : "";

function differenceTile(outputs) {
  if (outputs.some((each) => each.mismatch)) return tile("Outputs", "Other shapes", "see below", "poor");
  const largest = outputs.map((each) => each.max_error).reduce((x, y) => (Number(y) > Number(x) ? y : x));
  const unequal = format.sum(outputs, (each) => each.unequal);
  const more = unequal ? `; ${format.plural(unequal, "unequal value")}` : "";
  return tile("Largest difference", format.error(largest), `of A's largest value${more}`);
}

const tiles = ({ a, b, races: [race], outputs, same_source }) =>
  html(
    "dl",
    { class: "tiles", "aria-label": "B beside A" },
    tile("B's speed over A's", fineRatio(race.speedup), verdictOf(race), VERDICTS[race.verdict]?.[1]),
    differenceTile(outputs),
    tile(
      "B's size over A's",
      format.ratio(b.size_bytes / a.size_bytes),
      `${format.bytes(b.size_bytes)} against ${format.bytes(a.size_bytes)}`,
    ),
    tile("Source", ...SOURCES.get(same_source)),
  );

function speedCard({ races, environment }) {
  const host = [environment.processor, environment.gpu, format.plural(environment.threads, "thread")];
  return card(
    "Speed",
    races.map(raceBars),
    note(
      `${host.filter(Boolean).join(", ")}. `,
      "Times are medians of interleaved pairs; a range is the 95% confidence interval.",
    ),
  );
}

function raceBars(race) {
  const shapes = Object.entries(race.input_shapes).map(([name, shape]) => `${name} [${shape.join(", ")}]`);
  const row = (name, ms, kind) => [
    html("span", {}, name),
    bar(ms / Math.max(race.a_ms, race.b_ms), kind),
    html("span", { class: "number" }, format.milliseconds(ms)),
  ];
  return html(
    "div",
    { class: "race" },
    html("h3", {}, format.firstFew(shapes, 3)),
    html("div", {}, row("A", race.a_ms, "ort"), row("B", race.b_ms, "compiled")),
    note(`${fineRatio(race.speedup)} in ${format.plural(race.pairs, "pair")}; ${verdictOf(race)}`),
  );
}

function outputsCard({ outputs, inputs, cases }) {
  const figure = (value, show, kind = "number") => html("td", { class: kind }, value == null ? "–" : show(value));
  const row = ({ name, mismatch, unequal, max_error, cosine, top1_agreement, rank_correlation }) =>
    html(
      "tr",
      {},
      html("td", { class: "name" }, name, html("small", {}, mismatch, unequal && format.plural(unequal, "unequal value"))),
      figure(max_error, format.error),
      figure(cosine, (value) => value.toFixed(5)),
      figure(top1_agreement, format.percent),
      figure(rank_correlation, (value) => value.toFixed(4), "number optional"),
    );
  const body = html("tbody", {});
  const on =
    inputs === "samples"
      ? `On ${format.plural(cases, "sample")} of these jobs.`
      : `On ${format.plural(cases, "generated case")}. If a job has samples that fit both, they are used instead.`;
  return card("Outputs", capped(outputs, FIRST_OUTPUTS, row, body, table(OUTPUT_COLUMNS, body)), note(on));
}
