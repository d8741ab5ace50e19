/** The protocol of a session: a WebSocket to a command or a port, with a window in each direction. */

import type { WebSocket } from "ws";
import {
  describe,
  InvalidInputError,
  RuntimeError,
  reportedError,
  type SandboxError,
  UnreachableError,
} from "./errors.js";
import type { Call } from "./exchange.js";
import type { ClientMessageInput, DetachedCommand, ExecResult, ServerMessage } from "./schema.js";
import { Silence } from "./silence.js";
import { openSocket } from "./socket.js";
import type { Transport } from "./transport.js";
import { onAbort } from "./values.js";

/** How much output may wait here for a reader. */
const OUTPUT_WINDOW = 1 << 20;
const INPUT_PIECE = 64 << 10;
/** Below the 1 MiB at which the server stops reading, so that it always reads a `kill`. */
const INPUT_WINDOW = (1 << 20) - INPUT_PIECE;

/** Bytes of one stream. */
export interface Piece {
  stream: "stdout" | "stderr";
  data: Buffer;
}

/** A message that gets a `reply`, before it has its `id`. */
type Control<Message = ClientMessageInput> = Message extends { id: number } ? Omit<Message, "id"> : never;

/** An open session. Messages change its state, and each call waits until the state has its answer. */
export class Session {
  readonly #socket: WebSocket;
  readonly #silence: Silence;
  readonly #unsubscribe: () => void;
  readonly #waiters = new Set<() => void>();
  readonly #output: Piece[] = [];
  readonly #replies = new Map<number, { error: SandboxError | undefined }>();
  #started: { command: DetachedCommand | undefined } | undefined;
  #outputEnd: { error: SandboxError | undefined } | undefined;
  #exit: ExecResult | SandboxError | undefined;
  /** Why nothing more will arrive. */
  #closed: { reason: unknown } | undefined;
  #inputClosed = false;
  #inputInFlight = 0;
  #outputToAcknowledge = 0;
  #lastId = 0;
  #holds = 0;

  /** Opens a session, sends `request` if there is one, and waits until it has started. */
  static async open(transport: Transport, call: Omit<Call, "method">, request?: object): Promise<Session> {
    const first = request && JSON.stringify(request);
    const windowed = { ...call, query: { ...call.query, window: OUTPUT_WINDOW } };
    const session = await openSocket(
      transport,
      windowed,
      (socket) => new Session(transport, socket, call.signal),
    );
    if (first) session.#socket.send(first);
    await session.#until(() => session.#started);
    return session;
  }

  private constructor(transport: Transport, socket: WebSocket, signal: AbortSignal | undefined) {
    const lose = (why: string, cause?: unknown) => {
      const message = `lost the session with the server at ${transport.endpoint.url}: ${why}`;
      this.abort(new UnreachableError(message, { outcomeUnknown: true, cause }));
    };
    this.#socket = socket;
    this.#silence = new Silence(transport.patience, () => lose(transport.silent));
    this.#unsubscribe = onAbort(signal, (reason) => {
      this.#output.length = 0;
      this.#outputEnd = undefined;
      this.abort(reason);
    });
    socket.on("ping", () => this.#silence.heard());
    socket.on("error", (error) => lose(describe(error), error));
    socket.on("close", () => lose("the connection has closed"));
    socket.on("message", (data: Buffer, binary) => {
      if (this.#closed) return;
      this.#silence.heard();
      try {
        if (binary) this.#takeOutput(data);
        else this.#take(JSON.parse(data.toString()));
      } catch {
        lose("it sent a message that cannot be read");
      }
      this.#changed();
    });
  }

  /** The detached command that it is attached to. */
  get command(): DetachedCommand | undefined {
    return this.#started?.command;
  }

  /** The next piece of output, or `null` at its end. What arrived before a failure comes before that. */
  async read(): Promise<Piece | null> {
    const next = await this.#until(() => this.#output.shift() ?? this.#outputEnd);
    if ("data" in next) {
      this.#acknowledge(next.data.length);
      return next;
    }
    if (next.error) throw next.error;
    return null;
  }

  /** Sends input as the window allows. Gives `false` if nothing reads it any more. */
  async write(data: Buffer): Promise<boolean> {
    for (let start = 0; start < data.length; start += INPUT_PIECE) {
      const piece = data.subarray(start, start + INPUT_PIECE);
      const isRefused = () => this.#inputClosed || this.#hasEnded;
      await this.#until(
        () => isRefused() || (!this.#closed && this.#inputInFlight + piece.length <= INPUT_WINDOW),
      );
      if (isRefused()) return false;
      this.#inputInFlight += piece.length;
      this.#socket.send(piece);
    }
    return true;
  }

  endInput(): void {
    this.#send({ type: "eof" });
  }

  /** How the command ended. */
  async result(): Promise<ExecResult> {
    const exit = await this.#until(() => this.#exit);
    if (exit instanceof Error) throw exit;
    return exit;
  }

  /** Has the server do something to the command. There is nothing to do once that has ended. */
  async control(message: Control): Promise<void> {
    if (this.#closed && this.#exit && !(this.#exit instanceof Error)) return;
    const id = ++this.#lastId;
    const { error } = await this.holding(() => {
      this.#send({ ...message, id });
      return this.#until(() => this.#replies.get(id));
    });
    this.#replies.delete(id);
    if (error) throw error;
  }

  /** Keeps the session open during `work`, even if the command ends. */
  async holding<T>(work: () => Promise<T>): Promise<T> {
    this.#holds += 1;
    try {
      return await work();
    } finally {
      this.#holds -= 1;
      this.#changed();
    }
  }

  /** Calls `listener` if the session fails or is closed before its output has ended. */
  onCutOff(listener: (reason: unknown) => void): void {
    this.#until(() => this.#outputEnd).catch(listener);
  }

  /** Closes it after what has been sent. */
  close(): void {
    if (this.#closed) return;
    this.#finish(new InvalidInputError("the session has been closed"));
    this.#socket.close(1000);
  }

  /** Closes it at once. What waits for it fails with `reason`. */
  abort(reason: unknown): void {
    this.#finish(reason);
    this.#silence.stop();
    this.#socket.terminate();
  }

  get #hasEnded(): boolean {
    return this.#exit !== undefined && this.#outputEnd !== undefined;
  }

  #finish(reason: unknown): void {
    this.#closed ??= { reason };
    this.#unsubscribe();
    this.#changed();
  }

  #take(message: ServerMessage): void {
    const error = "error" in message && message.error ? reportedError(message.error) : undefined;
    switch (message.type) {
      case "started":
        this.#started = { command: message.command ?? undefined };
        break;
      case "error":
        this.abort(error ?? reportedError(undefined));
        break;
      case "eof":
        this.#outputEnd = { error };
        break;
      case "exit":
        this.#exit =
          message.result ?? error ?? new RuntimeError("the server did not say how the command ended");
        break;
      case "input_closed":
        this.#inputClosed = true;
        break;
      case "ack":
        this.#inputInFlight -= message.bytes;
        break;
      case "reply":
        this.#replies.set(message.id, { error });
    }
  }

  #takeOutput(message: Buffer): void {
    const data = message.subarray(1);
    if (data.length === 0) return;
    if (message[0] === 1) this.#output.push({ stream: "stdout", data });
    else if (message[0] === 2) this.#output.push({ stream: "stderr", data });
    // A stream of a later server counts against the window too.
    else this.#acknowledge(data.length);
  }

  #acknowledge(bytes: number): void {
    this.#outputToAcknowledge += bytes;
    if (this.#outputToAcknowledge < OUTPUT_WINDOW / 4) return;
    this.#send({ type: "ack", bytes: this.#outputToAcknowledge });
    this.#outputToAcknowledge = 0;
  }

  #send(message: ClientMessageInput): void {
    if (!this.#closed) this.#socket.send(JSON.stringify(message));
  }

  #changed(): void {
    for (const wake of this.#waiters) wake();
    this.#waiters.clear();
    if (this.#hasEnded && this.#holds === 0) this.close();
  }

  /** Waits until `find` gives something, and fails if the session closes first. */
  async #until<T>(find: () => T | undefined | false): Promise<T> {
    for (;;) {
      const found = find();
      if (found) return found;
      if (this.#closed) throw this.#closed.reason;
      await new Promise<void>((wake) => this.#waiters.add(wake));
    }
  }
}
