// The deployments in the order of a request's way through them, with a dot for each replica.

import { byId, el, withAttributes } from "./dom.js";
import { whole } from "./format.js";

const WAY = ["ingress", "tokenizer", "prefill", "generator", "decode", "detokenizer"];
const MOST_DOTS = 12;

export class Graph {
  #shown = null;

  draw({ deployments }) {
    if (deployments === this.#shown) return;
    this.#shown = deployments;
    const stage = (spec, members) => (members.length ? [el(spec, ...members.map(deployment))] : []);
    byId("graph").replaceChildren(
      ...WAY.flatMap((kind) => stage("li", deployments.filter((it) => it.kind === kind))),
      ...stage("li.apart", deployments.filter(({ kind }) => !WAY.includes(kind))),
    );
  }
}

function deployment({ name, model, status, replicas }) {
  const dots = el("span.dots");
  const present = replicas.filter(([, count]) => count);
  for (const [state, count] of present) {
    const spec = state === "RUNNING" ? "i.running" : "i";
    for (let i = 0; i < Math.min(count, MOST_DOTS); i++) dots.append(el(spec));
  }
  const words = present.map(([state, count]) => `${whole(count)} ${state}`);
  if (!words.length) words.push("no replica");
  if (status && status !== "HEALTHY") words.push(status.replaceAll("_", " "));
  const node = el(
    "div.deployment",
    el("strong", name),
    el("span.replicas", dots, words.join(", ").toLowerCase()),
  );
  node.classList.toggle("failing", /UNHEALTHY|FAILED/.test(status));
  return withAttributes(node, { title: model || name });
}
