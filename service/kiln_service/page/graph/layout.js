// Where boxes and edges go. Rows run downwards; an edge that skips rows takes a lane at the right.

const BOX_HEIGHT = 46;
const ROW_GAP = 20;
const BOX_GAP = 10;
const LANE_GAP = 12;
const MARGIN = 3; // Room for the outline of the selected box.
const PORT = 8; // Edges enter a box's side this far above its middle, and leave as far below.
const CORNER = 5;

export function layOut(rows, edges, width) {
  const rowOf = new Map(rows.flatMap((row, index) => row.map((box) => [box, index])));
  const skips = edges.filter(({ from, to }) => rowOf.get(to) - rowOf.get(from) > 1);
  const laneOf = lanes(skips, rowOf);
  const laneCount = new Set(laneOf.values()).size;
  const laneGap = Math.min(LANE_GAP, width / 5 / laneCount);
  const right = width - MARGIN - (laneCount && LANE_GAP + laneCount * laneGap);

  const places = new Map();
  rows.forEach((row, index) => {
    const y = MARGIN + index * (BOX_HEIGHT + ROW_GAP);
    row.forEach((box, column) => {
      const [nth, columns] = box.column ?? [column, row.length];
      const boxWidth = (right - MARGIN - (columns - 1) * BOX_GAP) / columns;
      const x = MARGIN + nth * (boxWidth + BOX_GAP);
      places.set(box, { x, y, width: boxWidth, height: BOX_HEIGHT, isAtRight: nth === columns - 1 });
    });
  });
  const paths = new Map(edges.map((edge) => [edge, direct(places.get(edge.from), places.get(edge.to))]));
  for (const edge of skips) {
    const laneX = right + LANE_GAP + (laneOf.get(edge.from) + 1) * laneGap - MARGIN;
    paths.set(edge, detour(places.get(edge.from), places.get(edge.to), laneX));
  }
  return { places, paths, height: 2 * MARGIN + rows.length * (BOX_HEIGHT + ROW_GAP) - ROW_GAP };
}

/** All edges from one box share a lane. Short spans choose first, so they get the inner lanes. */
function lanes(skips, rowOf) {
  const spans = [...Map.groupBy(skips, (edge) => edge.from)].map(([box, edges]) => ({
    box,
    start: rowOf.get(box),
    end: Math.max(...edges.map((edge) => rowOf.get(edge.to))),
  }));
  const taken = [];
  const laneOf = new Map();
  for (const span of spans.sort((a, b) => a.end - a.start - (b.end - b.start))) {
    let lane = taken.findIndex((others) =>
      others.every(({ start, end }) => end <= span.start || span.end <= start),
    );
    if (lane < 0) lane = taken.push([]) - 1;
    taken[lane].push(span);
    laneOf.set(span.box, lane);
  }
  return laneOf;
}

const middle = (place) => place.x + place.width / 2;

/** Straight down where the boxes overlap, and otherwise a curve from middle to middle. */
function direct(from, to) {
  const [left, right] = [Math.max(from.x, to.x), Math.min(from.x + from.width, to.x + to.width)];
  const bottom = from.y + from.height;
  if (right - left > 2 * BOX_GAP) return `M${(left + right) / 2},${bottom}V${to.y}`;
  const level = bottom + ROW_GAP * 0.4;
  return rounded([
    [middle(from), bottom],
    [middle(from), level],
    [middle(to), level],
    [middle(to), to.y],
  ]);
}

/** A box with a neighbour at its right reaches the lane through the gap between rows. */
function detour(from, to, laneX) {
  const [out, into] = [from, to].map((place) => place.x + place.width - 2 * BOX_GAP);
  const [below, above] = [from.y + from.height + ROW_GAP * 0.3, to.y - ROW_GAP * 0.55];
  const start = from.isAtRight
    ? [[from.x + from.width, from.y + from.height / 2 + PORT]]
    : [
        [out, from.y + from.height],
        [out, below],
      ];
  const end = to.isAtRight
    ? [[to.x + to.width, to.y + to.height / 2 - PORT]]
    : [
        [into, above],
        [into, to.y],
      ];
  return rounded([...start, [laneX, start.at(-1)[1]], [laneX, end[0][1]], ...end]);
}

/** A path of level and upright lines through the points, with round corners. */
function rounded(points) {
  const toward = (point, other) =>
    point.map((value, axis) => value + CORNER * Math.sign(other[axis] - value));
  const corners = points
    .slice(1, -1)
    .map((point, index) => `L${toward(point, points[index])}Q${point} ${toward(point, points[index + 2])}`);
  return `M${points[0]}${corners.join("")}L${points.at(-1)}`;
}
