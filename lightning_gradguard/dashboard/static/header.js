// The verdict in one line, and the choice of run.

import { counted, element, fill, number } from "./dom.js";

export class Header {
  #verdict = element("div", { class: "verdict" });
  #select = element("select", { "aria-label": "Run" });
  #listed = "";

  constructor(onChoice) {
    this.#select.addEventListener("change", () => onChoice(this.#select.value));
    this.node = element("header", {}, this.#verdict, element("label", {}, "Run", this.#select));
  }

  showRuns(names, chosen) {
    const listed = JSON.stringify([names, chosen]);
    if (listed === this.#listed) return;
    this.#listed = listed;
    fill(this.#select, names.map((name) => element("option", { value: name }, name)));
    this.#select.value = chosen;
  }

  show(report, map) {
    if (!report) return fill(this.#verdict, element("h1", {}, "No report"));
    const open = report.findings.filter((finding) => finding.resolved_step === null);
    const counts = ["error", "warning"]
      .map((severity) => [open.filter((finding) => finding.severity === severity).length, severity])
      .filter(([count]) => count > 0);
    const resolved = report.findings.length - open.length;
    const calm = `No ${resolved ? "open " : ""}errors or warnings${report.final ? "" : " so far"}`;
    const step = number(Math.max(report.step, map ? map.edges.at(-1) - 1 : 0));
    const undecided = report.checks.filter((status) => status.outcome === "too few steps").length;
    const facts = [
      report.final ? `ended at step ${step}` : `last seen at step ${step}`,
      resolved && `${resolved} resolved`,
      report.final && undecided && `${counted(undecided, "check")} had too few steps`,
    ];
    fill(
      this.#verdict,
      element("span", { class: `dot ${counts[0]?.[1] ?? (report.final && !undecided ? "good" : "")}` }),
      element("h1", {}, counts.map((count) => counted(...count)).join(" and ") || calm),
      element("span", { class: "faint" }, facts.filter(Boolean).join(" · ")),
    );
  }
}
