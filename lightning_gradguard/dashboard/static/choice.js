// Remembers the chosen run: in the address, which can be shared, and for a notebook's frame in the browser tab too.

const KEY = "gradguardRun";
const stored = `${KEY} ${location.pathname}`;
const isOurs = (part) => part.startsWith(`${KEY}=`);
// TensorBoard keeps its own state there as `#tab&key=value`, and leaves unknown keys alone.
const parts = () => window.parent.location.hash.slice(1).split("&");

export function recalledRun() {
  try {
    const part = parts().find(isOurs);
    return part ? decodeURIComponent(part.slice(KEY.length + 1)) : (sessionStorage.getItem(stored) ?? "");
  } catch {
    return "";
  }
}

export function rememberRun(run) {
  try {
    const address = new URL(window.parent.location.href);
    address.hash = [...parts().filter((part) => !isOurs(part)), `${KEY}=${encodeURIComponent(run)}`].join("&");
    window.parent.history.replaceState(window.parent.history.state, "", address);
    sessionStorage.setItem(stored, run);
  } catch {
    // The browser may forbid storage; the choice then lasts as long as the page.
  }
}
