/** The routes of one sandbox. */

import type { Call } from "./exchange.js";
import type { Transport } from "./transport.js";
import { type CallOptions, segment, wireOptions } from "./values.js";

/** The path of the sandbox that has this name. */
export function sandboxPath(name: string): string {
  return `/v1/sandboxes/${segment("a sandbox's name", name)}`;
}

/** Makes calls that reach the sandbox with this id, and never a later one of its name. */
export class Target {
  readonly transport: Transport;
  readonly path: string;
  readonly #id: string;

  constructor(transport: Transport, name: string, id: string) {
    this.transport = transport;
    this.path = sandboxPath(name);
    this.#id = id;
  }

  /** The options as the server takes them, with `fields` and the id. */
  options(options: CallOptions, fields: object = {}): Record<string, unknown> {
    return { ...wireOptions(options), ...fields, if_id: this.#id };
  }

  /** A call of a route below the sandbox. A `POST` has its options in the body, and others in the query. */
  call(method: Call["method"], route: string, options: CallOptions, fields: object = {}): Call {
    const place = method === "POST" ? "json" : "query";
    return {
      method,
      path: this.path + route,
      [place]: this.options(options, fields),
      signal: options.signal,
    };
  }
}
