// Puts a run's standing (see overview.py) into words and a colour.

import { counted, number } from "./dom.js";

const ENDINGS = { stopped: "stopped by action", interrupted: "interrupted", crashed: "crashed" };
const CUT_SHORT = { interrupted: ["The run was interrupted", "warning"], crashed: ["The run crashed", "error"] };

/** `lastStep` is that of the heat map, which is written more often than the report. */
export function verdict(standing, lastStep) {
  if (!standing) return { tone: "", headline: "No report", progress: "", facts: [] };
  const { final, ending, errors, warnings, resolved, undecided, skipped } = standing;
  const [cutShort, endingTone] = CUT_SHORT[ending] ?? [];
  const open = [errors && counted(errors, "error"), warnings && counted(warnings, "warning")].filter(Boolean);
  const calm = `No ${resolved ? "open " : ""}errors or warnings${final ? "" : " so far"}`;
  const tones = [endingTone, errors && "error", warnings && "warning", ending === "finished" && !undecided && "good"];
  const step = number(Math.max(standing.step, lastStep));
  return {
    tone: ["error", "warning", "good"].find((tone) => tones.includes(tone)) ?? "",
    headline: [cutShort, open.join(" and ")].filter(Boolean).join(", with ") || calm,
    progress: `${final ? (ENDINGS[ending] ?? "ended") : "last seen"} at step ${step}`,
    facts: [
      // 0.1.0 wrote the same report for a crash.
      final && !ending && "how it ended was not recorded",
      resolved && `${resolved} resolved`,
      final && undecided && `${counted(undecided, "check")} had too few steps`,
      final && skipped && `${counted(skipped, "check")} skipped`,
    ].filter(Boolean),
  };
}
