// Lists the finished requests, with their time in each stage, and the preemptions and failovers.

import { byId, el, keyedList, withAttributes } from "../lib/dom.js";
import { duration, joinFacts, percent, plural, shortId, timeOfDay, whole } from "../lib/format.js";

const STAGES = ["tokenize", "route", "queue", "prefill", "decode", "detokenize"];
const MAX_ROWS = 12;

const INCIDENTS = {
  preempt: ({ request, replica, computed_tokens }) => [
    "Preempted",
    `${shortId(request)} gave up the blocks of ${plural(computed_tokens, "token")} on ${replica}`,
  ],
  failover: ({ request, replica, generated_tokens }) => [
    "Failover",
    `${shortId(request)} lost ${replica} after ${plural(generated_tokens, "token")}, and moves on`,
  ],
  gone: ({ replica }) => ["Gone", `${replica} no longer answers`],
};

const showFinished = keyedList(byId("finished"), ({ serial }) => serial, finishedRow);
const showIncidents = keyedList(byId("incidents"), ({ serial }) => serial, incidentRow);
byId("stages").append(...STAGES.map((stage) => el("li", el(`i.swatch.${stage}`), stage)));

export function drawRequests({ finished, incidents }, textOf) {
  const slowest = () => finished.toSorted((a, b) => b.seconds.total - a.seconds.total);
  const shown = (byId("order").value === "slowest" ? slowest() : finished).slice(0, MAX_ROWS);
  showFinished(shown, Math.max(1e-6, ...shown.map(({ seconds }) => seconds.total)), textOf);
  showIncidents(incidents);
}

function finishedRow(finish) {
  const { request, seconds, prompt_tokens, cached_tokens, completion_tokens } = finish;
  const sum = STAGES.reduce((total, stage) => total + seconds[stage], 0);
  const share = (stage) => seconds[stage] / Math.max(sum, seconds.total, 1e-9);
  const longest = STAGES.reduce((a, b) => (seconds[b] > seconds[a] ? b : a));
  const parts = STAGES.map((stage) => {
    const part = withAttributes(el(`i.${stage}`), { title: `${stage} ${duration(seconds[stage])}` });
    part.style.width = `${100 * share(stage)}%`;
    return part;
  });
  const notes = joinFacts(
    sum && `${percent(share(longest))} ${longest}`,
    finish.preemptions && plural(finish.preemptions, "preemption"),
    finish.failovers && plural(finish.failovers, "failover"),
    finish.finish_reason,
  );
  const [name, bar] = [el("span.chip", shortId(request)), el("span.bar", ...parts)];
  const summary = el(
    "summary",
    name,
    el("span", bar),
    el("span.figure", duration(seconds.total)),
    el("span.muted", notes),
  );
  const facts = [
    ...[...STAGES, "first_token"].map((it) => [it.replace("_", " "), seconds[it] ? duration(seconds[it]) : "–"]),
    ["prompt", `${plural(prompt_tokens, "token")}, ${whole(cached_tokens)} cached`],
    ["answer", plural(completion_tokens, "token")],
    ["ended", timeOfDay(finish.timestamp)],
    ["model", finish.model],
    ["replica", finish.replica || "–"],
    ["request", request],
  ];
  const list = el("dl", ...facts.map(([term, value]) => el("div", el("dt.muted", term), el("dd", value))));
  return {
    node: el("details", summary, list),
    update(_, slowest, textOf) {
      bar.style.width = `${((100 * seconds.total) / slowest).toFixed(1)}%`;
      if (name.matches(".own") || !textOf(request).own) return;
      name.classList.add("own");
      name.textContent = "you";
    },
  };
}

function incidentRow(incident) {
  const [kind, words] = INCIDENTS[incident.type](incident);
  const time = el("span.figure.muted", timeOfDay(incident.timestamp));
  return { node: el("li", time, el("strong", kind), el("span", words)) };
}
