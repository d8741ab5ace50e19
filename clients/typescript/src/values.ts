/** The callers' values, and how they are written in a request. */

import { addAbortListener } from "node:events";
import { InvalidInputError } from "./errors.js";

/** Milliseconds, or text like `"10s"` or `"1h30m"`. */
export type Duration = number | string;

/** Bytes that are all there. Text stands for its UTF-8. */
export type Bytes = string | Uint8Array;

/** Bytes, or a stream of them such as a `Readable`. */
export type ByteSource = Bytes | AsyncIterable<Bytes>;

/** What every call takes. */
export interface CallOptions {
  /** Rejects the call with the signal's reason. A change that has reached the server still runs to its end. */
  signal?: AbortSignal | undefined;
}

const DURATIONS = ["grace", "ready_timeout", "timeout", "ttl"] as const;

/** A call's options as the API has them, with a `Duration` for each time, and less those that a handle sets. */
export type Options<Wire, Without extends PropertyKey = never> = CallOptions & {
  [Key in keyof Wire as Exclude<Key, "if_id" | Without>]?:
    | (Key extends (typeof DURATIONS)[number] ? Duration : NonNullable<Wire[Key]>)
    | undefined;
};

/** The options that go to the server. Unknown ones go too, so that it refuses them by name. */
export function wireOptions({ signal: _, ...options }: CallOptions): Record<string, unknown> {
  const wire: Record<string, unknown> = options;
  for (const key of DURATIONS) {
    const value = wire[key];
    if (typeof value === "number") wire[key] = `${Math.ceil(milliseconds(key, value, Infinity))}ms`;
  }
  return wire;
}

const UNITS: Record<string, number> = { ms: 1, s: 1e3, m: 6e4, h: 36e5, d: 864e5 };
/** Node fires a longer timer at once. */
const LONGEST_TIMER = 2 ** 31 - 1;

/** A time that the client keeps itself. */
export function milliseconds(what: string, time: Duration, longest = LONGEST_TIMER): number {
  let total = typeof time === "number" ? time : Number.NaN;
  if (typeof time === "string" && /^(\d+(\.\d+)?(ms|s|m|h|d) ?)+$/.test(time)) {
    total = 0;
    for (const [, count, unit = ""] of time.matchAll(/([\d.]+)([a-z]+)/g)) {
      total += Number(count) * (UNITS[unit] ?? Number.NaN);
    }
  }
  if (!Number.isFinite(total) || total < 0) {
    throw new InvalidInputError(`the ${what} must be milliseconds, or a time like 90s or 1h30m, not ${time}`);
  }
  if (total > longest) throw new InvalidInputError(`the ${what} is longer than 24 days`);
  return total;
}

/** One part of a path. What a proxy could take for a step to another route is refused, even if encoded. */
export function segment(what: string, text: string): string {
  if (typeof text !== "string" || /^\.{0,2}$|[/\\]/.test(text)) {
    throw new InvalidInputError(`${JSON.stringify(text)?.slice(0, 200)} is not ${what}`);
  }
  return encoded(what, text);
}

/** A query with its `?`, or nothing. */
export function queryString(query: Record<string, unknown> = {}): string {
  const pairs = Object.entries(query)
    .filter(([, value]) => value !== undefined && value !== null)
    .map(([key, value]) => `${encoded("an option", key)}=${encoded(`the ${key}`, queryValue(key, value))}`);
  return pairs.length > 0 ? `?${pairs.join("&")}` : "";
}

function queryValue(key: string, value: unknown): string {
  if (key === "mode" && typeof value === "number") return value.toString(8);
  if (value instanceof Date && !Number.isNaN(value.getTime())) return value.toISOString();
  if (typeof value === "object") throw new InvalidInputError(`the ${key} must be text, and is ${value}`);
  return String(value);
}

function encoded(what: string, text: string): string {
  try {
    return encodeURIComponent(text);
  } catch {
    throw new InvalidInputError(`${what} must be valid Unicode, with no lone surrogate`);
  }
}

/** Whether the bytes are all there. */
export function isBytes(source: unknown): source is Bytes {
  return typeof source === "string" || source instanceof Uint8Array;
}

/** The same bytes, with no copy if they are bytes already. */
export function toBuffer(bytes: Bytes): Buffer {
  if (!isBytes(bytes)) throw new InvalidInputError(`expected text or bytes, not ${typeof bytes}`);
  return typeof bytes === "string"
    ? Buffer.from(bytes)
    : Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
}

/** Refuses what is neither bytes nor a stream, before anything is sent. */
export function checkSource(what: string, source: ByteSource): ByteSource {
  if (isBytes(source) || typeof source?.[Symbol.asyncIterator] === "function") return source;
  throw new InvalidInputError(`${what} must be text, bytes or a stream`);
}

/** Those who wait on one signal share a listener, since Node warns of a leak at the eleventh. */
const subscriptions = new WeakMap<AbortSignal, { listeners: Set<() => void>; shared: Disposable }>();

/** Calls `listener` when the signal aborts, until the function that this returns is called. */
export function onAbort(signal: AbortSignal | undefined, listener: (reason: unknown) => void): () => void {
  if (!signal) return () => {};
  const { listeners, shared } = subscriptions.get(signal) ?? subscribe(signal);
  const own = () => listener(signal.reason);
  listeners.add(own);
  return () => {
    if (!listeners.delete(own) || listeners.size > 0) return;
    shared[Symbol.dispose]();
    subscriptions.delete(signal);
  };
}

function subscribe(signal: AbortSignal) {
  const listeners = new Set<() => void>();
  const shared = addAbortListener(signal, () => {
    subscriptions.delete(signal);
    for (const listener of listeners) listener();
  });
  subscriptions.set(signal, { listeners, shared });
  return { listeners, shared };
}

/** Gives what `work` gives. An abort rejects at once, leaves it running, and calls `undo`. */
export function abandonable<T>(
  work: Promise<T>,
  signal: AbortSignal | undefined,
  undo: () => Promise<unknown>,
): Promise<T> {
  return new Promise((resolve, reject) => {
    const unsubscribe = onAbort(signal, (reason) => {
      reject(reason);
      // Nobody is left to hear of a failure.
      undo().catch(() => {});
    });
    work.finally(unsubscribe).then(resolve, reject);
  });
}
