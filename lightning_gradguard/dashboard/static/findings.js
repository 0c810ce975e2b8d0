// The list of findings, worst first. One of them is selected, and the heat map highlights its layers.

import { element, fill, number, prose } from "./dom.js";

const identity = (finding) => JSON.stringify([finding.code, finding.step, finding.location, finding.subjects[0]]);

export class Findings {
  node = element("section", { class: "findings", "aria-label": "Findings" });
  #onSelect;
  #run;
  #shown;
  #cards = new Map();
  #choice; // undefined until the reader chooses; null if they chose none

  constructor(onSelect) {
    this.#onSelect = onSelect;
  }

  show(run, report) {
    // Rebuilding would take away the reader's text selection.
    const shown = JSON.stringify([run, report?.findings]);
    if (shown === this.#shown) return;
    if (run !== this.#run) this.#choice = undefined;
    [this.#run, this.#shown] = [run, shown];
    this.#cards = new Map((report?.findings ?? []).map((finding) => [finding, this.#card(finding)]));
    const none = report && element("p", { class: "card faint" }, "Findings appear here, each with its line and a fix.");
    fill(this.node, this.#cards.size ? [...this.#cards.values()] : none);
    this.#mark();
  }

  #selected() {
    const findings = [...this.#cards.keys()];
    if (this.#choice !== undefined) return findings.find((finding) => identity(finding) === this.#choice);
    return findings.find((f) => f.subjects.length && f.severity !== "info" && f.resolved_step === null);
  }

  #mark() {
    const selected = this.#selected();
    for (const [finding, card] of this.#cards) {
      card.querySelector("button")?.setAttribute("aria-pressed", finding === selected);
    }
    this.#onSelect(selected);
  }

  #toggle(finding) {
    this.#choice = finding === this.#selected() ? null : identity(finding);
    this.#mark();
  }

  #card(finding) {
    const resolved = finding.resolved_step !== null;
    const notes = finding.notes.map((note) => remark("note", note));
    const aboutLayers = finding.subjects.length > 0 && !finding.code.startsWith("check-");
    return element(
      "article",
      { class: `card finding ${finding.severity}${resolved ? " resolved" : ""}` },
      element(
        "div",
        { class: "bar" },
        element("span", { class: "badge" }, finding.severity),
        element("span", { class: "kind" }, finding.code),
        element("span", { class: "faint" }, `step ${number(finding.step)}`),
        resolved && element("span", { class: "badge good" }, `resolved at step ${number(finding.resolved_step)}`),
        aboutLayers && element("button", { class: "last", onclick: () => this.#toggle(finding) }, "Highlight layers"),
      ),
      element("h3", {}, prose(finding.message)),
      finding.location && excerpt(finding.location, finding.label),
      element("dl", {}, notes, finding.hint && remark("help", finding.hint)),
    );
  }
}

function remark(kind, text) {
  return [element("dt", { class: kind }, kind), element("dd", {}, prose(text))];
}

function excerpt(location, label) {
  // Python counts characters, where JavaScript's strings count UTF-16 units.
  const source = Array.from(location.source);
  const [start, end] = location.span ?? [0, source.length];
  const part = (from, to) => source.slice(from, to).join("");
  const line = [part(0, start), element("mark", {}, part(start, end)), part(end)];
  return element(
    "figure",
    {},
    element("figcaption", { title: location.file }, location.short, location.function && ` in ${location.function}`),
    source.length > 0 && element("pre", { "data-line": location.line }, element("span", {}, line)),
    label && element("p", { class: "label" }, prose(label)),
  );
}
