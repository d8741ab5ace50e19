/** What commands and containers write. */

import { StringDecoder } from "node:string_decoder";
import type { ExecResult } from "./schema.js";
import type { Piece } from "./session.js";

/** A piece of output. It may end in the middle of a line. */
export interface Output {
  /** Where it was written. A terminal is `stdout`. */
  stream: "stdout" | "stderr";
  /** The exact bytes. */
  data: Buffer;
  /** The same as text. A character that is split between two pieces comes whole with the second. */
  text: string;
  /** When the runtime got it, in a log that was asked for `timestamps`. */
  time?: string;
}

/** What a command wrote, and how it ended. A code other than 0 is no error, and neither is a timeout. */
export interface ExecOutput extends ExecResult {
  /** Standard output, with U+FFFD for what is not UTF-8. */
  stdout: string;
  /** Standard error, likewise. */
  stderr: string;
  /** The exact bytes of standard output. It is not enumerable, so logs and JSON have the output once. */
  readonly stdout_bytes: Buffer;
  /** The exact bytes of standard error, likewise. */
  readonly stderr_bytes: Buffer;
  /** Whether either stream went past 16 MiB and was cut there. */
  truncated: boolean;
}

type Text = Omit<ExecOutput, "stdout_bytes" | "stderr_bytes">;

/** Adds the exact bytes to a result. Where none are given, the text is exact. */
export function withBytes(text: Text, stdout: Buffer | undefined, stderr: Buffer | undefined): ExecOutput {
  return Object.defineProperties(text, {
    stdout_bytes: { get: () => (stdout ??= Buffer.from(text.stdout)) },
    stderr_bytes: { get: () => (stderr ??= Buffer.from(text.stderr)) },
  }) as ExecOutput;
}

/** The bytes of a field that the server may leave out. */
export function fromBase64(text: string | null | undefined): Buffer | undefined {
  return text == null ? undefined : Buffer.from(text, "base64");
}

/** Gives the pieces of two streams their text. */
export class OutputDecoder {
  readonly #decoders = { stdout: new StringDecoder(), stderr: new StringDecoder() };

  decode(piece: Piece): Output {
    return { ...piece, text: this.#decoders[piece.stream].write(piece.data) };
  }

  /** At the end: a piece with U+FFFD for a stream that stopped inside a character, or else `null`. */
  rest(): Output | null {
    for (const stream of ["stdout", "stderr"] as const) {
      const text = this.#decoders[stream].end();
      if (text) return { stream, data: Buffer.alloc(0), text };
    }
    return null;
  }
}

/** How much of each stream is kept, as by the server's `exec`. */
const KEPT_BYTES = 16 << 20;

/** Keeps the start of two streams. */
export class OutputCollector {
  readonly #kept = { stdout: [] as Buffer[], stderr: [] as Buffer[] };
  readonly #room = { stdout: KEPT_BYTES, stderr: KEPT_BYTES };
  #truncated = false;

  add({ stream, data }: Piece): void {
    const kept = data.subarray(0, this.#room[stream]);
    this.#truncated ||= kept.length < data.length;
    this.#room[stream] -= kept.length;
    if (kept.length > 0) this.#kept[stream].push(kept);
  }

  finish(result: ExecResult): ExecOutput {
    const [stdout, stderr] = [Buffer.concat(this.#kept.stdout), Buffer.concat(this.#kept.stderr)];
    const text = {
      ...result,
      stdout: stdout.toString(),
      stderr: stderr.toString(),
      truncated: this.#truncated,
    };
    return withBytes(text, stdout, stderr);
  }
}
