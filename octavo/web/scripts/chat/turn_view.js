// Shows one turn: the user's message, its answer, and what can be done with them.

import { button, copyButton, el, setText, withAttributes } from "../lib/dom.js";
import { Markdown } from "../markdown/markdown.js";

const SILENT =
  "The server has gone silent, and the connection may be frozen. Wait, or stop and try again.";

export class TurnView {
  #model = el("header");
  #thought = el("p");
  #thoughts = el("details.thoughts", el("summary", "Reasoning"), this.#thought);
  #body = new Markdown();
  #error = withAttributes(el("p.error"), { role: "alert" });
  #figures = el("span.figures");
  #position = el("span.figure");
  #question;
  #answer;
  #controls;

  /** `actions` has `answerAgain()`, `edit(turn)` and `choose(turn, index)`. */
  constructor(turn, actions) {
    const step = (sign, name, by) => {
      const move = () => {
        const count = turn.answers.length;
        actions.choose(turn, (turn.chosen + by + count) % count);
      };
      return withAttributes(button(sign, move), { "aria-label": name, title: name });
    };
    this.#controls = {
      versions: el("span", step("‹", "Earlier version", -1), this.#position, step("›", "Later version", 1)),
      copy: copyButton(() => turn.shown.content),
      edit: button("Edit", () => actions.edit(turn)),
      again: button("", actions.answerAgain),
    };
    const footer = el("footer", this.#figures, el("span.actions", ...Object.values(this.#controls)));
    this.#question = el("article", turn.prompt);
    this.#answer = el("article.answer", this.#model, this.#thoughts, this.#body.node, this.#error, footer);
    this.node = el("div.turn", this.#question, this.#answer);
  }

  update(turn, lastTurn) {
    const { shown, latest } = turn;
    this.#question.className = shown.refused ? "unsent" : "question";
    this.#answer.setAttribute("aria-busy", latest.streaming);
    this.#model.hidden = !shown.streaming && !shown.hasText;
    setText(this.#model, shown.model);
    this.#thoughts.hidden = !shown.reasoning.trim();
    setText(this.#thought, shown.reasoning.trim());
    this.#body.show(shown.content);
    const error = latest.silent ? SILENT : turn.failure || shown.error;
    this.#error.hidden = !error;
    setText(this.#error, error);
    setText(this.#figures, footnote(turn));

    const { versions, copy, edit, again } = this.#controls;
    versions.hidden = turn.answers.length < 2;
    setText(this.#position, `${turn.chosen + 1}/${turn.answers.length}`);
    copy.hidden = !shown.hasContent;
    edit.hidden = turn.answers.some((answer) => answer.hasContent) || lastTurn.latest.streaming;
    again.hidden = turn !== lastTurn;
    setText(again, shown.hasContent ? "Regenerate" : "Retry");
  }
}

function footnote({ shown, latest }) {
  if (latest.streaming) return shown === latest ? shown.figures : "Regenerating…";
  if (shown.refused) return "Not sent, and left out of the conversation";
  if (shown.hasContent) return shown.figures;
  return [shown.figures, "No answer, so this goes with the next message"].filter(Boolean).join(" · ");
}
