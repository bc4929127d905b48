// Shows one turn: the user's message, its answer, and what can be done with them.

import { button, copyButton, el, setText, withAttributes } from "../lib/dom.js";
import { joinFacts } from "../lib/format.js";
import { Markdown } from "../markdown/markdown.js";
import { thumbnail } from "./attachments.js";

const SILENT =
  "The server has gone silent, and the connection may be frozen. Wait, or stop and try again.";

/** Returns `{node, update}`. `actions` has `answerAgain()`, `edit(turn)` and `changed()`. */
export function turnView(turn, actions) {
  const images = turn.images.length ? [el("div", ...turn.images.map(thumbnail))] : [];
  const question = el("article", ...images, turn.prompt);
  const model = el("header.note");
  const thought = el("p");
  const thoughts = el("details.thoughts", el("summary", "Reasoning"), thought);
  const body = new Markdown();
  const error = withAttributes(el("p.error"), { role: "alert" });
  const figures = el("span.figures");
  const position = el("span.figure");
  const versions = el("span", step("‹", "Earlier version", -1), position, step("›", "Later version", 1));
  const copy = copyButton(() => turn.shown.content);
  const edit = button("Edit", () => actions.edit(turn));
  const again = button("", actions.answerAgain);
  const footer = el("footer.note", figures, el("span.actions", versions, copy, edit, again));
  const answer = el("article.answer", model, thoughts, body.node, error, footer);

  function step(sign, name, by) {
    const move = () => {
      turn.choose((turn.chosen + by + turn.answers.length) % turn.answers.length);
      actions.changed();
    };
    return withAttributes(button(sign, move), { "aria-label": name, title: name });
  }

  function update(_, lastTurn) {
    const { shown, latest } = turn;
    question.className = shown.refused ? "unsent" : "question";
    answer.setAttribute("aria-busy", latest.streaming);
    model.hidden = !shown.streaming && !shown.hasText;
    setText(model, shown.model);
    thoughts.hidden = !shown.reasoning.trim();
    setText(thought, shown.reasoning.trim());
    body.show(shown.content);
    setText(error, latest.silent ? SILENT : turn.failure || shown.error);
    setText(figures, footnote(turn));

    versions.hidden = turn.answers.length < 2;
    setText(position, `${turn.chosen + 1}/${turn.answers.length}`);
    copy.hidden = !shown.hasContent;
    edit.hidden = turn.answers.some((it) => it.hasContent) || lastTurn.latest.streaming;
    again.hidden = turn !== lastTurn;
    setText(again, shown.hasContent ? "Regenerate" : "Retry");
  }

  return { node: el("div.turn.column", question, answer), update };
}

function footnote({ shown, latest }) {
  if (latest.streaming) return shown === latest ? shown.figures : "Regenerating…";
  if (shown.refused) return "Not sent, and left out of the conversation";
  if (shown.hasContent) return shown.figures;
  return joinFacts(shown.figures, "No answer, so this goes with the next message");
}
