// Lays out the page and connects its parts.

import { checksCard, probesCard } from "./checks.js";
import { element, fill, prose } from "./dom.js";
import { Feed } from "./feed.js";
import { Findings } from "./findings.js";
import { Header } from "./header.js";
import { HeatMap } from "./heat_map.js";
import { followTheme } from "./theme.js";

export async function render() {
  await loadStyles();
  const header = new Header((run) => feed.follow(run));
  const map = new HeatMap();
  const findings = new Findings((finding) => map.highlight(finding?.subjects ?? []));
  const [problems, checks, probes] = [element("div"), element("div"), element("div")];
  const page = element(
    "main",
    { hidden: "" },
    header.node,
    problems,
    element(
      "div",
      { class: "columns" },
      element("div", { class: "column" }, findings.node, probes),
      element("div", { class: "column" }, map.node, checks),
    ),
  );
  const empty = element(
    "div",
    { class: "empty", hidden: "" },
    element("h1", {}, "No GradGuard data in these logs"),
    element("p", {}, prose("Train with `Trainer(callbacks=[GradGuard()])` and a `TensorBoardLogger`.")),
    element("p", {}, "This page fills in by itself after the first step."),
  );
  const offline = element("p", { class: "problem", hidden: "" }, "TensorBoard gives no answer. Trying again.");
  document.body.append(offline, page, empty);

  const feed = new Feed({
    connected: (connected) => (offline.hidden = connected),
    runs(names, chosen) {
      page.hidden = names.length === 0;
      empty.hidden = names.length > 0;
      header.showRuns(names, chosen);
    },
    changed(state) {
      fill(problems, state.problems.map((text) => element("p", { class: "problem" }, text)));
      header.show(state.report, state.map);
      map.show(state.map);
      findings.show(state.run, state.report);
      fill(checks, checksCard(state.report));
      fill(probes, probesCard(state.report));
    },
  });
  followTheme(() => map.draw());
  feed.follow();
}

/** The heat map takes its colours from the style sheet, so it has to wait for it. */
function loadStyles() {
  return new Promise((done) => {
    document.head.append(element("link", { rel: "stylesheet", href: "static/style.css", onload: done, onerror: done }));
  });
}
