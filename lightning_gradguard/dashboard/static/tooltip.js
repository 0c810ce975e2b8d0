// Says what the pointer is on, and says it again when that changes under a pointer that rests.

import { element } from "./dom.js";
import { update } from "./update.js";

export class Tooltip {
  node = element("div", { class: "tip", role: "tooltip", hidden: "" });
  #describers = new Map();
  #pointer = null;

  constructor() {
    const follow = (pointer) => {
      this.#pointer = pointer;
      this.refresh();
    };
    document.addEventListener("pointermove", ({ clientX, clientY }) => follow({ x: clientX, y: clientY }));
    document.documentElement.addEventListener("pointerleave", () => follow(null));
    document.addEventListener("scroll", () => this.refresh(), true);
    // A card that appears can push the map away.
    new ResizeObserver(() => this.refresh()).observe(document.body);
  }

  /** `describe` gets the pointer's place as shares of the target's width and height, and gives the contents. */
  watch(target, describe) {
    this.#describers.set(target, describe);
  }

  refresh() {
    const contents = this.#pointer && this.#describe(this.#pointer);
    this.node.hidden = !contents;
    if (!contents) return;
    update(this.node, contents);
    const [{ x, y }, { offsetWidth: width, offsetHeight: height }] = [this.#pointer, this.node];
    const left = Math.min(x + 14, document.documentElement.clientWidth - width - 8);
    const top = y + 16 + height > innerHeight ? y - height - 8 : y + 16;
    Object.assign(this.node.style, { left: `${left}px`, top: `${top}px` });
  }

  #describe({ x, y }) {
    const under = document.elementFromPoint(x, y);
    const target = [...this.#describers.keys()].find((each) => each.contains(under));
    if (!target) return null;
    const box = target.getBoundingClientRect();
    const within = (share) => Math.min(Math.max(share, 0), 1 - 1e-9);
    return this.#describers.get(target)(within((x - box.left) / box.width), within((y - box.top) / box.height));
  }
}
