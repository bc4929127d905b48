// Draws the deployments in the order that a request passes them, with a dot for each replica.

import { byId, el, withAttributes } from "../lib/dom.js";
import { whole } from "../lib/format.js";

const REQUEST_PATH = ["ingress", "tokenizer", "vision_encoder", "prefill", "generator", "decode", "detokenizer"];
const MAX_DOTS = 12;

let drawn = null;

export function drawDeployments({ deployments }) {
  if (deployments === drawn) return;
  drawn = deployments;
  const stage = (spec, members) => (members.length ? [el(spec, ...members.map(deployment))] : []);
  byId("graph").replaceChildren(
    ...REQUEST_PATH.flatMap((kind) => stage("li", deployments.filter((it) => it.kind === kind))),
    ...stage("li.apart", deployments.filter(({ kind }) => !REQUEST_PATH.includes(kind))),
  );
}

function deployment({ name, model, status, replicas }) {
  const dots = el("span.dots");
  const present = replicas.filter(([, count]) => count);
  for (const [state, count] of present) {
    const spec = state === "RUNNING" ? "i.running" : "i";
    for (let i = 0; i < Math.min(count, MAX_DOTS); i++) dots.append(el(spec));
  }
  const words = present.map(([state, count]) => `${whole(count)} ${state}`);
  if (!words.length) words.push("no replica");
  if (status && status !== "HEALTHY") words.push(status.replaceAll("_", " "));
  const node = el(
    "div.deployment",
    el("strong", name),
    el("span.replicas.note", dots, words.join(", ").toLowerCase()),
  );
  node.classList.toggle("failing", /UNHEALTHY|FAILED/.test(status));
  return withAttributes(node, { title: model || name });
}
