/** HTTP to one server: connections, the login, and the rules for a reply that is lost or is not the server's. */

import http from "node:http";
import https from "node:https";
import { type ClientOptions, type Endpoint, findEndpoint, findToken } from "./endpoint.js";
import { InvalidInputError } from "./errors.js";
import { type Call, Exchange } from "./exchange.js";
import { Silence } from "./silence.js";
import { milliseconds } from "./values.js";

/** Below the time after which servers and proxies commonly close an idle connection. */
const IDLE_CONNECTION_MS = 4000;

/** Makes calls to one server. An idle connection keeps no process alive. */
export class Transport {
  readonly endpoint: Endpoint;
  /** How long the server may be silent, in milliseconds. */
  readonly patience: number;
  readonly #token: string | undefined;
  readonly #agent: http.Agent;
  #probing: Promise<boolean> | undefined;

  constructor(options: ClientOptions) {
    const { url: _url, token: _token, caFile: _caFile, silenceTimeout = "30s", ...unknown } = options;
    for (const key of Object.keys(unknown)) throw new InvalidInputError(`a client has no option ${key}`);
    this.endpoint = findEndpoint(options);
    this.#token = findToken(options);
    this.patience = milliseconds("silenceTimeout", silenceTimeout);
    if (this.patience === 0) throw new InvalidInputError("the silenceTimeout must be above 0");
    const { Agent } = this.endpoint.secure ? https : http;
    this.#agent = new Agent({ keepAlive: true, keepAliveMsecs: 10_000, timeout: IDLE_CONNECTION_MS });
  }

  /** A call that gives JSON. */
  async json<T>(call: Call): Promise<T> {
    return (await (await this.open(call, "application/json")).json()) as T;
  }

  /** A call that gives nothing. */
  async empty(call: Call): Promise<void> {
    await (await this.open(call, null)).bytes();
  }

  /** Makes a call, and waits for the head of a reply of that type, or with `null` for one with no body. */
  async open(call: Call, type: string | null): Promise<Exchange> {
    for (;;) {
      const exchange = new Exchange(this, call);
      try {
        await exchange.accept(type);
        return exchange;
      } catch (error) {
        // The server may close an idle connection just as it is used again. Each try uses one of those up.
        if (!(call.method === "GET" && exchange.metStaleConnection)) throw error;
      }
    }
  }

  /** The header that logs in. */
  login(): Record<string, string> {
    return this.#token === undefined ? {} : { authorization: `Bearer ${this.#token}` };
  }

  /** Begins a request. The path goes as it is, since a URL parser would resolve its dots. */
  request(method: string, path: string, headers: http.OutgoingHttpHeaders): http.ClientRequest {
    const { secure, prefix, connection } = this.endpoint;
    const options = { ...connection, agent: this.#agent, method, path: prefix + path, headers };
    return (secure ? https : http).request(options);
  }

  /** Guards a call that may take any time, for as long as the server answers on another connection. */
  guard(onSilent: () => void): Silence {
    return new Silence(this.patience, onSilent, () => {
      this.#probing ??= this.#probe().finally(() => {
        this.#probing = undefined;
      });
      return this.#probing;
    });
  }

  /** Words for a server that has been silent for too long. */
  get silent(): string {
    return `it has shown no sign of life for ${this.patience / 1000} s`;
  }

  #probe(): Promise<boolean> {
    return new Promise((resolve) => {
      const request = this.request("GET", "/health", {});
      const timer = setTimeout(() => request.destroy(), this.patience).unref();
      request.on("socket", (socket) => socket.unref());
      // A gateway error is a proxy that speaks for a server which it cannot reach.
      request.on("response", (response) => resolve(![502, 504].includes(response.resume().statusCode ?? 0)));
      request.on("error", () => resolve(false));
      request.on("close", () => clearTimeout(timer));
      request.end();
    });
  }
}
