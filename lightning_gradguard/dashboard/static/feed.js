// Polls the server, and speaks up only when something has changed.

const INTERVAL = 2000;

export class Feed {
  #listener;
  #run = "";
  #revision = "";
  #request = 0;
  #timer;

  constructor(listener) {
    this.#listener = listener;
  }

  /** Without a name, the server picks the newest run. */
  follow(run = "") {
    this.#run = run;
    this.#revision = "";
    this.#poll();
  }

  async #poll() {
    clearTimeout(this.#timer);
    const request = ++this.#request;
    const inView = !document.hidden && window.innerWidth > 0;
    const state = inView ? await this.#fetch() : null;
    if (request !== this.#request) return;
    this.#timer = setTimeout(() => this.#poll(), inView ? INTERVAL : INTERVAL / 8);
    if (inView) this.#listener.connected(state !== null);
    if (state === null) return;
    this.#listener.runs(state.runs, state.run);
    this.#run = state.run ?? "";
    this.#revision = state.revision ?? "";
    if ("report" in state) this.#listener.changed(state);
  }

  async #fetch() {
    try {
      const response = await fetch(`state?${new URLSearchParams({ run: this.#run, known: this.#revision })}`);
      return response.ok ? await response.json() : null;
    } catch {
      return null;
    }
  }
}
