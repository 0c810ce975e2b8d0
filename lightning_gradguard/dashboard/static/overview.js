// The table of all runs, each with its state and its worst finding.

import { counted, element, number, prose } from "./dom.js";
import { update } from "./update.js";
import { verdict } from "./verdict.js";

const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60]];

export class Overview {
  #summary = element("summary");
  #rows = element("tbody");
  #list = element("div", { class: "list" }, element("table", {}, this.#rows));
  #onChoice;
  #revealed;
  node = element("details", { class: "card runs", open: "", "aria-label": "Overview" }, this.#summary, this.#list);

  constructor(onChoice) {
    this.#onChoice = onChoice;
  }

  show({ runs, run: chosen }) {
    this.node.hidden = runs.every(({ name }) => name === chosen);
    const verdicts = runs.map(({ standing, step }) => verdict(standing, step));
    const count = (tone) => verdicts.filter((each) => each.tone === tone).length;
    const tallies = [["error", "broken"], ["warning", "in doubt"], ["good", "clean"], ["", "undecided"]]
      .filter(([tone]) => count(tone))
      .map(([tone, words]) => element("span", { class: "faint" }, dot(tone), `${number(count(tone))} ${words}`));
    update(this.#summary, element("h2", {}, counted(runs.length, "run")), tallies);
    update(this.#rows, runs.map((run, at) => this.#row(run, verdicts[at], run.name === chosen)));
    this.#reveal(chosen);
  }

  #row({ name, standing, age }, { tone, headline, progress }, chosen) {
    const worst = standing?.worst;
    const words = worst && `${worst.message.replaceAll("`", "")}${worst.place ? ` (${worst.place})` : ""}`;
    // Dragging over a row selects its text, and is no choice.
    const onclick = ({ target }) => (target.closest("button") || getSelection().isCollapsed) && this.#onChoice(name);
    return element(
      "tr",
      { "data-key": name, "aria-current": chosen, onclick },
      element("th", { scope: "row" }, element("button", { title: name }, element("bdi", {}, name))),
      element("td", { class: "outcome" }, dot(tone), headline),
      element("td", { class: "outcome faint" }, progress, standing && !standing.final && ago(age)),
      element(
        "td",
        { class: "worst", title: words ?? "" },
        worst && [
          element("span", { class: `kind ${worst.severity}` }, worst.code),
          " ",
          prose(worst.message),
          worst.place && [" ", element("span", { class: "faint" }, worst.place)],
        ],
      ),
    );
  }

  /** Once for each choice, so that the list stays where the reader scrolls it. */
  #reveal(chosen) {
    const row = this.#rows.querySelector('[aria-current="true"]');
    if (!row || chosen === this.#revealed) return;
    this.#revealed = chosen;
    const lowest = row.offsetTop + row.offsetHeight - this.#list.clientHeight;
    this.#list.scrollTop = Math.min(Math.max(this.#list.scrollTop, lowest), row.offsetTop);
  }
}

const dot = (tone) => element("span", { class: `dot ${tone}` });

/** A killed job writes no ending, so only its silence tells it from one that runs. */
function ago(seconds) {
  const [unit, length] = UNITS.find(([, length]) => seconds >= length) ?? [];
  return unit ? `, ${counted(Math.floor(seconds / length), unit)} ago` : ", just now";
}
