/** What a container has written. */

import { reportedError } from "./errors.js";
import type { EventStream } from "./events.js";
import { fromBase64, type Output, OutputDecoder } from "./output.js";
import type { LogEvent } from "./schema.js";
import type { CallOptions } from "./values.js";

/** Options of `logs`. */
export interface LogOptions extends CallOptions {
  /** The container. The default is the first workload. */
  container?: string | undefined;
  /** Only this many of the last lines. */
  tail?: number | undefined;
  /** Only what was written from this time on. */
  since?: Date | string | undefined;
  /** Go on with new output until the container's task ends. */
  follow?: boolean | undefined;
  /** Give each piece its `time`. */
  timestamps?: boolean | undefined;
}

/** The pieces of a log. It fails rather than end early. */
export async function* readLog(events: EventStream<LogEvent>): AsyncGenerator<Output, void, undefined> {
  const decoder = new OutputDecoder();
  for await (const event of events) {
    if (event.event === "error") throw reportedError(event.error);
    if (event.event === "end") {
      for (let rest = decoder.rest(); rest; rest = decoder.rest()) yield rest;
      return;
    }
    if (event.event !== "output") continue;
    const stream = (["stdout", "stderr"] as const).find((known) => known === event.stream);
    if (!stream) continue;
    const output = decoder.decode({ stream, data: fromBase64(event.base64) ?? Buffer.from(event.text) });
    yield event.time ? { ...output, time: event.time } : output;
  }
  throw events.cutOff("the log");
}
