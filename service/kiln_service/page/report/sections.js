// The cards that a report becomes, in their order. A card with nothing to say is left out.

import { html } from "../dom.js";
import { graphCard } from "../graph/card.js";
import { candidatesCard } from "./candidates.js";
import { checksCard } from "./checks.js";
import { kernelsCard } from "./kernels.js";
import { latencyCard, throughputCard } from "./latency.js";
import { fallbackCard, precisionCard } from "./reasons.js";
import { repairsCard } from "./repairs.js";
import { usageCard } from "./usage.js";

export const reportSections = (job, report) => [
  candidatesCard(report),
  throughputCard(report),
  latencyCard(report),
  graphCard(report),
  html("div", { class: "columns" }, kernelsCard(report), fallbackCard(report)),
  repairsCard(report),
  checksCard(report),
  precisionCard(report),
  usageCard(job, report),
];
