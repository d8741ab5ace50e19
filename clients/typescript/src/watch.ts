/** A watch that outlasts its connections. */

import { NotFoundError, reportedError, SandboxError } from "./errors.js";
import { EventStream } from "./events.js";
import type { Status } from "./schema.js";
import { sandboxPath } from "./target.js";
import type { Transport } from "./transport.js";
import { abandonable, type CallOptions, wireOptions } from "./values.js";

/** One item of a watch. Only `status` has a `status`. Events from a later server are left out. */
export type WatchEvent =
  /** A sandbox's status, first or changed. */
  | { event: "status"; status: Status }
  /** Every sandbox has been reported, and the watch is up to date. */
  | { event: "synced"; status?: undefined }
  /** A sandbox was deleted. */
  | { event: "deleted"; name: string; id: string; status?: undefined }
  /** A sandbox's labels no longer match the selector. It still exists. */
  | { event: "unselected"; name: string; id: string; status?: undefined }
  /** Until the next `synced`, changes may go unseen. This says nothing about any sandbox. */
  | { event: "blind"; error: SandboxError; status?: undefined };

/** Options of `watch`. */
export interface WatchOptions extends CallOptions {
  /** Only the sandbox with this name, whenever there is one. */
  name?: string | undefined;
  /** Only the sandboxes whose labels match, in Kubernetes' syntax. */
  selector?: string | undefined;
}

type Sent = Exclude<WatchEvent, { event: "blind" }> | { event: "error"; error: unknown };

const FIRST_RETRY_MS = 100;
const LONGEST_RETRY_MS = 5000;
/** The kinds that asking again does not mend. */
const FINAL = ["permission_denied", "invalid_input", "unsupported"];

/** Every status, then `synced`, then each change. It fails if it cannot begin, or is refused later. */
export async function* watch(
  transport: Transport,
  options: WatchOptions,
): AsyncGenerator<WatchEvent, void, undefined> {
  const { signal } = options;
  const call = { method: "GET", path: "/v1/events", query: wireOptions(options), signal } as const;
  const view = new View(transport, options);
  let stream: EventStream<Sent> | undefined = await EventStream.open(transport, call);
  let blind = false;
  let retry = FIRST_RETRY_MS;
  for (;;) {
    try {
      stream ??= await EventStream.open<Sent>(transport, call);
      for await (const event of view.follow(stream)) {
        if (event.event === "blind" && blind) continue;
        if (event.event === "blind") blind = true;
        if (event.event === "synced") [blind, retry] = [false, FIRST_RETRY_MS];
        yield event;
      }
      throw stream.cutOff("the watch");
    } catch (error) {
      signal?.throwIfAborted();
      if (!(error instanceof SandboxError) || FINAL.includes(error.kind)) throw error;
      if (!blind) yield { event: "blind", error };
      blind = true;
    }
    stream = undefined;
    // Spread out, so that a server that comes back does not meet every watcher at once.
    await pause(retry * (0.5 + Math.random() / 2), signal);
    retry = Math.min(retry * 2, LONGEST_RETRY_MS);
  }
}

function pause(milliseconds: number, signal: AbortSignal | undefined): Promise<unknown> {
  let timer: NodeJS.Timeout;
  const passed = new Promise((done) => (timer = setTimeout(done, milliseconds)));
  return abandonable(passed, signal, async () => clearTimeout(timer));
}

/** What the caller has been told, by name. It turns each connection's fresh start into changes. */
class View {
  readonly #told = new Map<string, { id: string; revision: number; phase: string }>();
  readonly #transport: Transport;
  readonly #options: WatchOptions;

  constructor(transport: Transport, options: WatchOptions) {
    this.#transport = transport;
    this.#options = options;
  }

  async *follow(stream: AsyncIterable<Sent>): AsyncGenerator<WatchEvent, void, undefined> {
    const missing = new Map(this.#told);
    for await (const sent of stream) {
      switch (sent.event) {
        case "status": {
          const { name, id, revision, phase } = sent.status;
          const told = this.#told.get(name);
          // A record that cannot be read becomes `unknown` under the revision that it had.
          const isOld =
            told?.id === id &&
            (told.revision > revision || (told.revision === revision && told.phase === phase));
          if (missing.delete(name) && isOld) break;
          if (told && told.id !== id) yield { event: "deleted", name, id: told.id };
          this.#told.set(name, { id, revision, phase });
          yield sent;
          break;
        }
        case "deleted":
        case "unselected":
          if (this.#told.get(sent.name)?.id !== sent.id) break;
          this.#told.delete(sent.name);
          missing.delete(sent.name);
          yield sent;
          break;
        case "synced":
          for (const [name, { id }] of missing) {
            const event = (await this.#isRelabelled(name, id)) ? "unselected" : "deleted";
            this.#told.delete(name);
            yield { event, name, id };
          }
          missing.clear();
          yield sent;
          break;
        case "error":
          yield { event: "blind", error: reportedError(sent.error) };
      }
    }
  }

  async #isRelabelled(name: string, id: string): Promise<boolean> {
    const { selector, signal } = this.#options;
    if (!selector) return false;
    const path = sandboxPath(name);
    try {
      return (await this.#transport.json<Status>({ method: "GET", path, signal })).id === id;
    } catch (error) {
      if (error instanceof NotFoundError) return false;
      throw error;
    }
  }
}
