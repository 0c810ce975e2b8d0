// Polls the server for one run. What it passes on always belongs to the run that it names.

const INTERVAL = 2000;
const PATIENCE = 60000;

export class Feed {
  #listener;
  #state = { runs: null, run: "", contents: null, missing: false, connected: true };
  #request = 0;
  #timer;

  /**
   * The listener gets `runs` (null before the first answer), the name of the `run`, its `contents` (null if there are
   * none yet, and the same object while they are unchanged), whether it is `missing`, and whether we are `connected`.
   */
  constructor(listener) {
    this.#listener = listener;
  }

  /** Without a name, the server picks the newest run, and the feed stays with that one. */
  follow(run) {
    if (run !== this.#state.run) this.#tell({ run, contents: null, missing: false });
    this.#poll();
  }

  async #poll() {
    clearTimeout(this.#timer);
    const request = ++this.#request;
    const inView = !document.hidden && window.innerWidth > 0;
    const answer = inView ? await this.#fetch() : null;
    if (request !== this.#request) return;
    this.#timer = setTimeout(() => this.#poll(), inView ? INTERVAL : INTERVAL / 8);
    if (!inView) return;
    if (answer === null) return this.#tell({ connected: false });
    const missing = answer.run !== null && !answer.revision;
    const contents = "report" in answer ? answer : answer.revision ? this.#state.contents : null;
    this.#tell({ runs: answer.runs, run: answer.run ?? "", contents, missing, connected: true });
  }

  #tell(changes) {
    this.#listener(Object.assign(this.#state, changes));
  }

  async #fetch() {
    const query = new URLSearchParams({ run: this.#state.run, known: this.#state.contents?.revision ?? "" });
    try {
      const response = await fetch(`state?${query}`, { signal: AbortSignal.timeout(PATIENCE) });
      return response.ok ? await response.json() : null;
    } catch {
      return null;
    }
  }
}
