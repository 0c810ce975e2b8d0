// A flag where each finding began, with a line down through the curves.

import { shareOf } from "./axes.js";
import { element, number } from "./dom.js";
import { update } from "./update.js";

const [LANE, MOST_LANES] = [17, 5];
const [CHARACTER, PADDING] = [6.7, 12];

export class Onsets {
  #onChoice;
  #flags = element("div", { class: "flags" });
  lines = element("div", { class: "onset-lines" });
  node = element("div", { class: "plot" }, element("div"), this.#flags);

  constructor(onChoice) {
    this.#onChoice = onChoice;
  }

  /** Findings come worst first, so those are the last to go without a label when flags crowd. */
  show(findings, selected, edges, width) {
    const lanes = [];
    const marks = findings.map((finding) => {
      // A resumed run may bring a finding from before its first step.
      const x = width * Math.min(Math.max(shareOf(edges, finding.onset + 0.5), 0), 1);
      const length = finding.code.length * CHARACTER + PADDING;
      const flipped = x + length > width && x > length;
      const [from, to] = flipped ? [x - length, x] : [x, x + length];
      let lane = lanes.findIndex((taken) => taken.every(([left, right]) => to < left || right < from));
      if (lane < 0 && lanes.length < MOST_LANES) lane = lanes.push([]) - 1;
      lanes[lane]?.push([from, to]);
      const tone = finding.resolved_step === null ? finding.severity : "resolved";
      const classes = [tone, flipped && "flipped", finding === selected && "selected"].filter(Boolean).join(" ");
      return { finding, x, lane, classes };
    });
    const top = (lane) => (lanes.length - 1 - Math.max(lane, 0)) * LANE;
    this.#flags.style.height = `${lanes.length * LANE}px`;
    update(this.#flags, marks.map((mark) => mark.lane >= 0 && this.#flag(mark, top(mark.lane))));
    const line = ({ x, lane, classes }) => element("i", { class: classes, style: `left: ${x}px; top: ${top(lane)}px` });
    update(this.lines, marks.map(line));
  }

  #flag({ finding, x, classes }, top) {
    const { code, onset, step } = finding;
    const title = `${onset < step ? `began at step ${number(onset)}, ` : ""}found at step ${number(step)}`;
    const onclick = () => this.#onChoice(finding);
    return element("button", { class: `flag ${classes}`, style: `left: ${x}px; top: ${top}px`, title, onclick }, code);
  }
}
