// Which rows a long graph shows. Each run of the others becomes one box of the kind "fold", which has `boxes`.

const WHOLE_UP_TO = 10;
const KEPT_AT_EACH_END = 3;
const HEAVY_SHARE = 0.2;
export const UNFOLD_STEP = 12;

/** Both ends, and the partitions that do much of the work. */
export function firstShown(rows) {
  const isAtEnd = (index) => index < KEPT_AT_EACH_END + 1 || index >= rows.length - KEPT_AT_EACH_END;
  const isHeavy = (row) => row.some((box) => box.partition?.compiled_share >= HEAVY_SHARE);
  return new Set(rows.filter((row, index) => rows.length <= WHOLE_UP_TO || isAtEnd(index) || isHeavy(row)));
}

export function folded(rows, shown) {
  const runs = [];
  rows.forEach((row, index) => {
    if (index > 0 && !shown.has(row) && !shown.has(rows[index - 1])) runs.at(-1).push(row);
    else runs.push([row]);
  });
  return runs.map((run) => (run.length === 1 ? run[0] : [foldBox(run)]));
}

function foldBox(rows) {
  const boxes = rows.flat();
  const all = (field) => boxes.flatMap((box) => box[field]);
  return { kind: "fold", rows, boxes, nodes: all("nodes"), reads: all("reads"), writes: all("writes") };
}
