// The verdict in one line, and the choice of run.

import { counted, element, fill, number } from "./dom.js";

// A report of 0.1.0 has no `ending`.
const ENDINGS = { stopped: "stopped by action", interrupted: "interrupted", crashed: "crashed" };
const CUT_SHORT = { interrupted: ["The run was interrupted", "warning"], crashed: ["The run crashed", "error"] };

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
    const skipped = report.checks.filter((status) => status.outcome === "skipped").length;
    const facts = [
      report.final ? `${ENDINGS[report.ending] ?? "ended"} at step ${step}` : `last seen at step ${step}`,
      resolved && `${resolved} resolved`,
      report.final && undecided && `${counted(undecided, "check")} had too few steps`,
      report.final && skipped && `${counted(skipped, "check")} skipped`,
    ];
    const [cutShort, tone] = CUT_SHORT[report.ending] ?? [];
    const whole = report.final && !undecided && !ENDINGS[report.ending];
    const tones = [tone, counts[0]?.[1], whole && "good"];
    const standing = counts.map((count) => counted(...count)).join(" and ");
    fill(
      this.#verdict,
      element("span", { class: `dot ${["error", "warning", "good"].find((each) => tones.includes(each)) ?? ""}` }),
      element("h1", {}, [cutShort, standing].filter(Boolean).join(", with ") || calm),
      element("span", { class: "faint" }, facts.filter(Boolean).join(" · ")),
    );
  }
}
