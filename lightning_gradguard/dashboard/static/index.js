// Lays out the page and connects its parts.

import { checksCard, probesCard } from "./checks.js";
import { recalledRun, rememberRun } from "./choice.js";
import { element, prose } from "./dom.js";
import { Feed } from "./feed.js";
import { Findings } from "./findings.js";
import { Header } from "./header.js";
import { HeatMap } from "./heat_map.js";
import { Overview } from "./overview.js";
import { followTheme } from "./theme.js";
import { update } from "./update.js";

const MISSING = "Its folder is gone, or TensorBoard has not read it yet. It appears here when it is back.";

export async function render() {
  await loadStyles();
  const choose = (run) => {
    rememberRun(run);
    feed.follow(run);
  };
  const [header, overview] = [new Header(choose), new Overview(choose)];
  const map = new HeatMap((finding) => findings.reveal(finding));
  const findings = new Findings(map);
  const [problems, checks, probes] = [element("div"), element("div"), element("div")];
  const page = element(
    "main",
    { hidden: "" },
    overview.node,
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
    element("p", {}, prose("Train with `Trainer(callbacks=[GradGuard()])` and a `TensorBoardLogger`,")),
    element("p", {}, prose("or inside `with guard.watch(model, log_dir=...)`.")),
    element("p", {}, "This page fills in by itself after the first step."),
  );
  const offline = element("p", { class: "problem", hidden: "" }, "TensorBoard gives no answer. Trying again.");
  document.body.append(offline, page, empty);

  let shown;
  const feed = new Feed((state) => {
    const { runs, run, contents, missing } = state;
    offline.hidden = state.connected;
    if (runs === null) return;
    empty.hidden = runs.length > 0;
    page.hidden = run === "";
    overview.show(state);
    header.show(state);
    const texts = missing ? [MISSING] : (contents?.problems ?? []);
    update(problems, texts.map((text) => element("p", { class: "problem" }, text)));
    if (contents === shown) return;
    shown = contents;
    map.load(run, contents?.map, contents?.report?.findings ?? []);
    findings.show(run, contents?.report);
    update(checks, checksCard(contents?.report));
    update(probes, probesCard(contents?.report));
  });
  followTheme(() => map.draw());
  // An address that differs only after the `#` does not load the page again.
  window.parent.addEventListener("hashchange", () => recalledRun() && feed.follow(recalledRun()));
  feed.follow(recalledRun());
}

/** The heat map takes its colours from the style sheet, so it has to wait for it. */
function loadStyles() {
  return new Promise((done) => {
    document.head.append(element("link", { rel: "stylesheet", href: "static/style.css", onload: done, onerror: done }));
  });
}
