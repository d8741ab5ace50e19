/** Waiting for a sandbox's status. */

import { NotFoundError, RuntimeError, type SandboxError, TimeoutError, WrongPhaseError } from "./errors.js";
import type { Sandbox } from "./sandbox.js";
import type { Exit, Status } from "./schema.js";
import { type CallOptions, type Duration, milliseconds, onAbort } from "./values.js";

/** Options of the waits. */
export interface WaitOptions extends CallOptions {
  /** When to give up with a `TimeoutError`. The default is never. */
  timeout?: Duration | undefined;
}

/** Waits for a status that `test` accepts. */
export async function waitFor(
  box: Sandbox,
  test: (status: Status) => unknown,
  { timeout, signal }: WaitOptions,
): Promise<Status> {
  signal?.throwIfAborted();
  const limit = timeout === undefined ? undefined : milliseconds("timeout", timeout);
  const stop = new AbortController();
  let last: Status | undefined;
  let blind: SandboxError | undefined;
  const giveUp = () => {
    const seen = last ? last.phase + conditions(last) : "unknown";
    const why = blind ? `; the watch fails: ${blind.message}` : "";
    stop.abort(new TimeoutError(`gave up waiting for ${box.name} after ${limit} ms: it is ${seen}${why}`));
  };
  const timer = limit === undefined ? undefined : setTimeout(giveUp, limit);
  const unsubscribe = onAbort(signal, (reason) => stop.abort(reason));
  try {
    for await (const event of box.watch({ signal: stop.signal })) {
      if (event.event === "blind") blind = event.error;
      if (event.event === "synced") blind = undefined;
      if (event.event !== "status") continue;
      last = event.status;
      if (await test(last)) return last;
    }
    throw new NotFoundError(`the sandbox ${box.name} has been deleted`);
  } finally {
    clearTimeout(timer);
    unsubscribe();
  }
}

/** Waits until it is ready, or has ended with nothing to bring it back. */
export async function waitReady(box: Sandbox, options: WaitOptions): Promise<Status> {
  const status = await waitFor(box, (status) => status.ready || isHopeless(status), options);
  if (status.ready) return status;
  const cause = status.exit ? ` (${status.exit.cause})` : "";
  throw new WrongPhaseError(`${box.name} is ${status.phase}${cause}${conditions(status)}`);
}

/** Waits for the end of the current run, or of the next if that has not begun. */
export async function waitExit(box: Sandbox, options: WaitOptions): Promise<Exit> {
  let run = 0;
  const hasEnded = (status: Status) => {
    run ||= Math.max(status.run + (status.phase === "starting" && status.exit ? 1 : 0), 1);
    return status.run > run || status.exit?.run === run;
  };
  const status = await waitFor(box, hasEnded, options);
  const isAwaited = (exit: Exit | null | undefined) => exit?.run === run;
  // A sandbox that is being deleted may have no history by now.
  const exit =
    [status.exit, status.last_exit].find(isAwaited) ??
    (await box.history({ signal: options.signal })).find(isAwaited);
  if (!exit) throw new RuntimeError(`run ${run} of ${box.name} is not in its history`);
  return exit;
}

function conditions(status: Status): string {
  return status.conditions.map((condition) => `; ${condition.message}`).join("");
}

/** Each restarts what those before it do. */
const POLICIES = ["never", "on-interruption", "on-failure", "always"];
const INTERRUPTIONS = [
  "host_restart",
  "runtime_restart",
  "anchor_died",
  "monitor_died",
  "evicted",
  "node_lost",
];

function isHopeless(status: Status): boolean {
  if (!["exited", "stopped", "gone"].includes(status.phase) || status.operation) return false;
  const mildest = mildestPolicy(status);
  if (mildest === undefined) return true;
  // A policy from a later server may well bring it back.
  const rank = POLICIES.indexOf(status.restart ?? "never");
  return rank >= 0 && rank < POLICIES.indexOf(mildest);
}

/** The first policy that restarts a sandbox which has ended like this. */
function mildestPolicy({ desired, phase, exit, backoff }: Status): string | undefined {
  if (desired !== "running") return undefined;
  if (phase === "gone") return "always";
  // It should be running and is not, so a start failed.
  if (phase === "stopped") return backoff ? "on-interruption" : "on-failure";
  if (!exit || exit.cause === "requested") return undefined;
  if (INTERRUPTIONS.includes(exit.cause)) return "on-interruption";
  const succeeded = exit.cause === "exited" && exit.code === 0;
  return succeeded || exit.cause === "external_request" ? "always" : "on-failure";
}
