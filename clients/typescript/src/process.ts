/** A command that is running. */

import { Writable } from "node:stream";
import { InvalidInputError, RuntimeError, TimeoutError, UnsupportedError } from "./errors.js";
import { type ExecOutput, type Output, OutputCollector, OutputDecoder } from "./output.js";
import type { DetachedCommand, ExecResult, SignalInput, TerminalSizeInput } from "./schema.js";
import type { Piece, Session } from "./session.js";
import { type ByteSource, checkSource, type Duration, isBytes, milliseconds, toBuffer } from "./values.js";

/**
 * A command that is running. Iterate over it for its output: little is buffered, so a command whose output
 * nobody reads is blocked.
 *
 * Its connection closes when the command and its output have ended, with `close`, when a loop over it is
 * left, or when the `AbortSignal` that it was started with aborts. That ends its input, and does not end it.
 */
export class Process implements AsyncIterable<Output>, AsyncDisposable {
  /**
   * Its input, if it was started with `stdin: true`. A write fails once nothing reads it any more. That
   * needs no `error` listener.
   */
  readonly stdin: Writable | null;
  readonly #session: Session;
  readonly #decoder = new OutputDecoder();
  #inputFailure: { error: unknown } | undefined;

  /** Use `Sandbox.spawn` or `Commands.attach`. */
  constructor(session: Session, hasInput: boolean) {
    this.#session = session;
    this.stdin = hasInput ? inputOf(session) : null;
    // What waits in its buffer may be a secret.
    Object.defineProperty(this, "stdin", { enumerable: false });
  }

  /** For a detached command, its description when it was attached. */
  get detached(): DetachedCommand | undefined {
    return this.#session.command;
  }

  /** The next piece of output, or `null` at its end. Unlike a loop that is left, this closes nothing. */
  async read(): Promise<Output | null> {
    const piece = await this.#next();
    return piece ? this.#decoder.decode(piece) : this.#decoder.rest();
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<Output, void, undefined> {
    let whole = false;
    try {
      for (let output = await this.read(); output; output = await this.read()) yield output;
      whole = true;
    } finally {
      // After the whole output the exit may still be on its way.
      if (!whole) this.close();
    }
  }

  /** Waits for its end. A timeout is a result, and no error. */
  wait(): Promise<ExecResult> {
    return this.#session.result();
  }

  /**
   * Writes `input` and ends it, collects the output, and waits for the end. If `input` is a stream that
   * fails, the command is killed, so that it does not take a part for the whole.
   */
  async communicate(input?: ByteSource): Promise<ExecOutput> {
    if (input !== undefined && !this.stdin) {
      throw new InvalidInputError("the command has no input: start it with `stdin: true`");
    }
    if (this.stdin) void this.#feed(this.stdin, checkSource("the input", input ?? ""));
    try {
      const collector = new OutputCollector();
      for (let piece = await this.#next(); piece; piece = await this.#next()) collector.add(piece);
      const result = await this.wait();
      if (this.#inputFailure) throw this.#inputFailure.error;
      return collector.finish(result);
    } finally {
      this.close();
    }
  }

  /** Changes the size of its terminal. */
  async resize({ columns, rows }: TerminalSizeInput): Promise<void> {
    if (![columns, rows].every((size) => Number.isInteger(size) && size >= 0 && size <= 0xffff)) {
      throw new InvalidInputError("a terminal's columns and rows must be whole numbers up to 65535");
    }
    await this.#session.control({ type: "resize", columns, rows });
  }

  /** Sends a signal to its process group, as a terminal does. Succeeds if it has ended. */
  signal(signal: SignalInput): Promise<void> {
    return this.#session.control({ type: "signal", signal });
  }

  /** Kills it and its children, however much input or output is waiting. Succeeds if it has ended. */
  kill(): Promise<void> {
    return this.#session.control({ type: "kill" });
  }

  /** Sends a signal, gives it `grace` to end, and then kills what is left of it and its children. */
  async interrupt(signal: SignalInput, grace: Duration): Promise<void> {
    const limit = milliseconds("grace", grace);
    await this.#session.holding(async () => {
      let timer: NodeJS.Timeout | undefined;
      try {
        await this.signal(signal);
        // Whatever goes wrong with the wait, the kill tells whether the command is gone.
        await new Promise((done) => {
          timer = setTimeout(done, limit);
          this.wait().then(done, done);
        });
      } catch (error) {
        // Without the guest no signal can be sent.
        if (!(error instanceof UnsupportedError)) throw error;
      } finally {
        clearTimeout(timer);
      }
      await this.kill();
    });
  }

  /** Closes the connection. The command goes on. */
  close(): void {
    this.#session.close();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.close();
  }

  async #next(): Promise<Piece | null> {
    try {
      return await this.#session.read();
    } catch (error) {
      if (error instanceof TimeoutError && (await this.wait()).timed_out) return null;
      throw error;
    }
  }

  async #feed(stdin: Writable, input: ByteSource): Promise<void> {
    try {
      for await (const piece of isBytes(input) ? [input] : input) {
        const data = toBuffer(piece);
        // A command may end without reading all of its input, and a lost session fails the output too.
        if (await new Promise((done) => stdin.write(data, done))) return;
      }
      stdin.end();
    } catch (error) {
      this.#inputFailure = { error };
      await this.kill().catch(() => this.#session.abort(error));
    }
  }
}

function inputOf(session: Session): Writable {
  const input = new Writable({
    write(data: Buffer, _, done) {
      const settle = (taken: boolean) =>
        done(taken ? null : new RuntimeError("the command reads no more input"));
      session.write(data).then(settle, done);
    },
    final(done) {
      session.endInput();
      done();
    },
  });
  return input.on("error", () => {});
}
