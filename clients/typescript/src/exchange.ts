/** One request and its reply. */

import type { ClientRequest, IncomingMessage, OutgoingHttpHeaders } from "node:http";
import {
  describe,
  isObject,
  notReached,
  PermissionDeniedError,
  parseError,
  type SandboxError,
  UnreachableError,
} from "./errors.js";
import type { Silence } from "./silence.js";
import type { Transport } from "./transport.js";
import { type ByteSource, type Bytes, isBytes, onAbort, queryString, toBuffer } from "./values.js";

/** A request. Its path is encoded already. */
export interface Call {
  method: "GET" | "POST" | "PUT" | "DELETE";
  path: string;
  query?: Record<string, unknown>;
  headers?: OutgoingHttpHeaders;
  json?: unknown;
  body?: ByteSource;
  signal?: AbortSignal | undefined;
}

/** As much of a refusal as is read. */
const ERROR_BYTES = 1 << 20;

/** What a reply that is no success means. Only a body of the API's own says anything about a sandbox. */
export async function refusal(
  url: string,
  response: IncomingMessage,
  changes: boolean,
): Promise<SandboxError> {
  let json: unknown;
  try {
    const pieces: Buffer[] = [];
    let size = 0;
    for await (const piece of response) {
      size += piece.length;
      if (size > ERROR_BYTES) break;
      pieces.push(piece);
    }
    json = JSON.parse(Buffer.concat(pieces).toString());
  } catch {
    // Then only the status is left to go by.
  }
  const error = parseError(isObject(json) ? json.error : undefined);
  if (error) return error;
  const status = response.statusCode ?? 0;
  const message = `${url} answered with the HTTP status ${status}`;
  if (status === 401 || status === 403) return new PermissionDeniedError(message);
  const what =
    status >= 300 && status < 400 ? "a redirect, which is not followed" : "not as a sandbox server does";
  return new UnreachableError(`${message}: ${what}`, { outcomeUnknown: changes });
}

/** A call in flight. It ends when its body has been read or left, or with `close`. */
export class Exchange {
  /** Whether it failed on a connection that had been idle, before any reply. */
  metStaleConnection = false;
  readonly #transport: Transport;
  readonly #call: Call;
  readonly #request: ClientRequest;
  readonly #head: Promise<IncomingMessage>;
  readonly #silence: Silence;
  readonly #unsubscribe: () => void;
  #response: IncomingMessage | undefined;
  #connected = false;
  /** Why this side ended it. That wins over the socket's error which follows. */
  #interruption: { reason: unknown } | undefined;

  constructor(transport: Transport, call: Call) {
    call.signal?.throwIfAborted();
    this.#transport = transport;
    this.#call = call;
    const body = call.json === undefined ? call.body : JSON.stringify(call.json);
    const type = call.json === undefined ? "application/octet-stream" : "application/json";
    const headers = {
      ...transport.login(),
      ...(body !== undefined && { "content-type": type }),
      ...call.headers,
    };
    const request = transport.request(call.method, call.path + queryString(call.query), headers);
    this.#request = request;
    this.#head = new Promise((resolve, reject) => request.on("response", resolve).on("error", reject));
    request.on("socket", (socket) => {
      if (request.reusedSocket) this.#connected = true;
      else
        socket.once(transport.endpoint.secure ? "secureConnect" : "connect", () => (this.#connected = true));
    });
    this.#silence = transport.guard(() => this.interrupt(this.lost(transport.silent)));
    this.#unsubscribe = onAbort(call.signal, (reason) => this.interrupt(reason));
    if (body === undefined || isBytes(body)) request.end(body);
    else this.#upload(body).catch((error) => this.interrupt(error));
  }

  /** Waits for the reply's head, and fails unless it is a success of this type. */
  async accept(type: string | null): Promise<void> {
    try {
      this.#response = await this.#head;
    } catch (error) {
      this.close();
      const reset = ["ECONNRESET", "EPIPE"].includes((error as NodeJS.ErrnoException).code ?? "");
      this.metStaleConnection = reset && this.#request.reusedSocket && !this.#interruption;
      throw this.#failure(error);
    }
    const { statusCode: status, headers } = this.#response;
    const found = headers["content-type"]?.split(";")[0]?.trim().toLowerCase();
    if (type === null ? status === 204 : (status === 200 || status === 201) && found === type) return;
    const error = await refusal(this.#transport.endpoint.url, this.#response, this.#call.method !== "GET");
    this.close();
    throw this.#interruption ? this.#interruption.reason : error;
  }

  /** The reply, once it is accepted. */
  get response(): IncomingMessage {
    if (!this.#response) throw new TypeError("the reply has not been accepted");
    return this.#response;
  }

  /** The reply's body, piece by piece. */
  async *pieces(): AsyncGenerator<Buffer, void, undefined> {
    try {
      for await (const piece of this.response) {
        this.#silence.heard();
        yield piece;
      }
      if (this.#interruption) throw this.#interruption.reason;
    } catch (error) {
      throw this.#failure(error);
    } finally {
      this.close();
    }
  }

  async bytes(): Promise<Buffer> {
    const pieces: Buffer[] = [];
    for await (const piece of this.pieces()) pieces.push(piece);
    return Buffer.concat(pieces);
  }

  async json(): Promise<unknown> {
    return this.parse((await this.bytes()).toString());
  }

  /** Reads JSON of the reply. The parser's own message would quote it, and a spec has secrets. */
  parse(text: string): unknown {
    try {
      return JSON.parse(text);
    } catch {
      throw this.lost("what it sent is not JSON");
    }
  }

  /** The error for a reply that did not come whole. */
  lost(why: string, cause?: unknown): SandboxError {
    const { url } = this.#transport.endpoint;
    if (!this.#connected) return notReached(url, why, cause);
    const outcomeUnknown = this.#call.method !== "GET";
    return new UnreachableError(`lost the reply of the server at ${url}: ${why}`, { outcomeUnknown, cause });
  }

  /** Stops asking whether the server lives, for a reply that shows that by itself. */
  unguard(): void {
    this.#silence.stop();
  }

  /** Ends the call, which fails with `reason`. */
  interrupt(reason: unknown): void {
    this.#interruption ??= { reason };
    this.close();
  }

  /** Closes the connection, unless both directions are complete and it can be used again. */
  close(): void {
    this.#silence.stop();
    this.#unsubscribe();
    if (!(this.#response?.readableEnded && this.#request.writableFinished)) this.#request.destroy();
  }

  #failure(error: unknown): unknown {
    return this.#interruption ? this.#interruption.reason : this.lost(describe(error), error);
  }

  /** If the source fails, the body stays unfinished, so that the server cannot take a part for the whole. */
  async #upload(source: AsyncIterable<Bytes>): Promise<void> {
    const request = this.#request;
    let wake = () => {};
    request.on("drain", () => wake()).on("close", () => wake());
    request.flushHeaders();
    for await (const piece of source) {
      if (!request.destroyed && !request.write(toBuffer(piece)))
        await new Promise<void>((done) => (wake = done));
      if (request.destroyed) return;
    }
    request.end();
  }
}
