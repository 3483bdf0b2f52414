// Draws rows of boxes as SVG. Each box is a button.

import { svg } from "../dom.js";
import { labelOf } from "./labels.js";
import { layOut } from "./layout.js";

const PADDING = 12;

const ruler = document.createElement("canvas").getContext("2d");

/** The picture, and a function that marks one box as selected. */
export function draw(rows, edges, width, onSelect) {
  const { places, paths, height } = layOut(rows, edges, width);
  const boxes = new Map([...places].map(([box, place]) => [box, drawBox(box, place, () => onSelect(box))]));
  const lines = new Map([...paths].map(([edge, path]) => [edge, svg("path", { class: "edge", d: path })]));
  const lineLayer = svg("g", {}, [...lines.values()]);
  const element = svg(
    "svg",
    { width, height, role: "group", "aria-label": "The partitioned graph" },
    svg("defs", {}, arrow("arrow"), arrow("lit-arrow")),
    lineLayer,
    [...boxes.values()],
  );
  const mark = (selected) => {
    for (const [box, group] of boxes) group.setAttribute("aria-pressed", box === selected);
    for (const [{ from, to }, line] of lines) {
      if (line.classList.toggle("lit", from === selected || to === selected)) lineLayer.append(line);
    }
    return boxes.get(selected);
  };
  return { element, mark };
}

const arrow = (id) =>
  svg(
    "marker",
    {
      id,
      markerUnits: "userSpaceOnUse",
      markerWidth: 7,
      markerHeight: 8,
      refX: 6.5,
      refY: 4,
      orient: "auto",
    },
    svg("path", { d: "M0,0L7,4L0,8z" }),
  );

function drawBox(box, { x, y, width, height }, select) {
  const { title, line, figures } = labelOf(box);
  const room = width - 2 * PADDING;
  const isTensor = box.kind === "input" || box.kind === "output";
  const onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    select();
  };
  return svg(
    "g",
    {
      class: `box ${box.kind}`,
      transform: `translate(${x} ${y})`,
      role: "button",
      tabindex: 0,
      onclick: select,
      onkeydown,
    },
    svg("title", {}, [title, line, figures].filter(Boolean).join("\n")),
    svg("rect", { width, height, rx: isTensor ? 14 : 6 }),
    svg(
      "text",
      { class: "title", x: PADDING, y: 19 },
      clipped(title, room - (figures && measure(figures, true) + 8), true),
    ),
    svg("text", { class: "title figures", x: width - PADDING, y: 19 }, figures),
    svg("text", { x: PADDING, y: 36 }, clipped(line, room, false)),
  );
}

/** The sizes are those of graph.css. */
function measure(text, isTitle) {
  ruler.font = `${isTitle ? "600 13px" : "12px"} ${getComputedStyle(document.body).fontFamily}`;
  return ruler.measureText(text).width;
}

/** SVG has no text-overflow. */
function clipped(text, room, isTitle) {
  if (measure(text, isTitle) <= room) return text;
  const letters = [...text.slice(0, room / 3)];
  while (letters.length && measure(`${letters.join("")}…`, isTitle) > room) letters.pop();
  return `${letters.join("")}…`;
}
