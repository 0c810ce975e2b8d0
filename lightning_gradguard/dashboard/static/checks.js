// The tables of checks and of probes.

import { element, number, prose } from "./dom.js";

const TONES = { passed: "good", failed: "error" };
const VERDICTS = ["failed", "inconclusive", "passed"];
const MAX_FROZEN = 12;

export function checksCard(report) {
  if (!report?.checks.length) return null;
  const frozen = report.frozen.slice(0, MAX_FROZEN).map((name) => `\`${name}\``);
  if (report.frozen.length > MAX_FROZEN) frozen.push(`and ${number(report.frozen.length - MAX_FROZEN)} more`);
  // Reports of 0.1.0 list only what is frozen.
  const trains = report.trains ?? (frozen.length > 0 ? [`frozen: ${frozen.join(", ")}`] : []);
  const remarks = [...trains, ...report.remarks];
  const open = report.findings.filter((finding) => finding.resolved_step === null);
  const tone = ({ outcome, detail }) =>
    outcome === "found" ? open.find((finding) => detail.includes(finding.code))?.severity : TONES[outcome];
  return card(
    "Checks",
    report.final ? "" : `as of step ${number(report.step)}`,
    report.checks.map((status) => row(status.check, status.check, status.outcome, status.detail, tone(status))),
    remarks.map((text) => element("p", { class: "faint" }, prose(text))),
  );
}

export function probesCard(report) {
  if (!report?.probes.length) return null;
  const probes = [...report.probes].sort((a, b) => VERDICTS.indexOf(a.verdict) - VERDICTS.indexOf(b.verdict));
  const rows = probes.map(({ subject, verdict, reason }) =>
    row(subject, element("code", {}, subject), verdict, reason, TONES[verdict]),
  );
  return card("Probes", "backward against finite differences", rows);
}

function card(title, aside, rows, ...rest) {
  return element(
    "section",
    { class: "card", "aria-label": title },
    element("div", { class: "bar" }, element("h2", {}, title), element("span", { class: "faint" }, aside)),
    element("table", {}, rows),
    rest,
  );
}

function row(key, name, outcome, detail, tone) {
  return element(
    "tr",
    { "data-key": key },
    element("th", { scope: "row" }, name),
    element("td", { class: "outcome" }, element("span", { class: `dot ${tone ?? ""}` }), outcome),
    element("td", { class: "faint" }, prose(detail)),
  );
}
