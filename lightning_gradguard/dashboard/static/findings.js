// The list of findings, worst first. One of them is selected, and the heat map highlights it.

import { element, number, prose } from "./dom.js";
import { update } from "./update.js";

const ACTIONS = { layers: "Highlight layers", onset: "Show on curves" };
const NONE = "Findings appear here, each with its line and a fix.";

/** The others are about GradGuard itself. */
export const aboutTraining = (finding) => !finding.code.startsWith("check-");

export class Findings {
  node = element("section", { class: "findings", "aria-label": "Findings" });
  #map;
  #run;
  #report;
  #choice; // the finding as it was when the reader chose it

  constructor(map) {
    this.#map = map;
  }

  show(run, report) {
    if (run !== this.#run) this.#choice = undefined;
    [this.#run, this.#report] = [run, report];
    this.#draw();
  }

  /** Selects a finding, and brings its card into view. */
  reveal(finding) {
    this.#choose(finding);
    this.node.querySelector(".selected").scrollIntoView({ block: "nearest" });
  }

  #choose(finding) {
    this.#choice = finding;
    this.#draw();
  }

  #draw() {
    const findings = this.#report?.findings ?? [];
    const selected = this.#selected(findings);
    const none = this.#report && element("p", { class: "card faint" }, NONE);
    update(this.node, findings.length ? findings.map((finding) => this.#card(finding, finding === selected)) : none);
    this.#map.highlight(selected);
  }

  /** A finding can gain a line, subjects or a later step, so the choice is the one most like it. */
  #selected(findings) {
    const likeness = (finding) =>
      ["step", "location", "subjects", "message"].filter(
        (field) => JSON.stringify(finding[field]) === JSON.stringify(this.#choice[field]),
      ).length;
    const candidates = findings.filter(({ code }) => code === this.#choice?.code);
    const [chosen] = candidates.sort((a, b) => likeness(b) - likeness(a));
    const isAlert = (finding) => finding.severity !== "info" && finding.resolved_step === null;
    return chosen ?? findings.find((finding) => isAlert(finding) && this.#map.shows(finding) === "layers");
  }

  #card(finding, selected) {
    const resolved = finding.resolved_step !== null;
    const notes = finding.notes.map((note) => remark("note", note));
    const action = ACTIONS[this.#map.shows(finding)];
    const onclick = () => {
      this.#choose(finding);
      this.#map.reveal();
    };
    const classes = ["card", "finding", finding.severity, resolved && "resolved", selected && "selected"];
    return element(
      "article",
      { class: classes.filter(Boolean).join(" "), "data-key": JSON.stringify([finding.code, finding.subjects[0]]) },
      element(
        "div",
        { class: "bar" },
        element("span", { class: "badge" }, finding.severity),
        element("span", { class: "kind" }, finding.code),
        element("span", { class: "faint" }, `step ${number(finding.step)}`),
        resolved && element("span", { class: "badge good" }, `resolved at step ${number(finding.resolved_step)}`),
        action && element("button", { class: "last", onclick }, action),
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
