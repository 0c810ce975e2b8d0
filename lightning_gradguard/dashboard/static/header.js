// The verdict in one line, and the choice of run.

import { element } from "./dom.js";
import { update } from "./update.js";
import { verdict } from "./verdict.js";

export class Header {
  #verdict = element("div", { class: "verdict" });
  #select = element("select", { "aria-label": "Run" });

  constructor(onChoice) {
    this.#select.addEventListener("change", () => onChoice(this.#select.value));
    this.node = element("header", {}, this.#verdict, element("label", {}, "Run", this.#select));
  }

  show({ runs, run, contents, missing, connected }) {
    const names = new Set([...runs.map(({ name }) => name), run]);
    update(this.#select, [...names].map((name) => element("option", { value: name, "data-key": name }, name)));
    // Setting it again would disturb a list that is open.
    if (this.#select.value !== run) this.#select.value = run;

    const absence = missing ? "is not in these logs" : connected ? "is loading" : "cannot be loaded";
    if (!contents) return update(this.#verdict, element("h1", {}, `${run} ${absence}`));
    const { tone, headline, progress, facts } = verdict(contents.standing, (contents.map?.edges.at(-1) ?? 0) - 1);
    update(
      this.#verdict,
      element("span", { class: `dot ${tone}` }),
      element("h1", {}, headline),
      element("span", { class: "faint" }, [progress, ...facts].join(" · ")),
    );
  }
}
