/** The client of one server. */

import { randomBytes } from "node:crypto";
import type { ClientOptions } from "./endpoint.js";
import { describe, InvalidInputError, isObject, SandboxError } from "./errors.js";
import { Images } from "./images.js";
import { type DeleteOptions, Sandbox } from "./sandbox.js";
import type { Deleted, DriverInfo, GcOptionsInput, Leftover, Status, VolumeInfo } from "./schema.js";
import { resolveSpec, type Spec } from "./spec.js";
import { sandboxPath } from "./target.js";
import { Transport } from "./transport.js";
import { abandonable, type CallOptions, type Options, segment, wireOptions } from "./values.js";
import { type WatchEvent, type WatchOptions, watch } from "./watch.js";

/** Options of `list`. */
export interface ListOptions extends CallOptions {
  /** Only the sandboxes whose labels match, in Kubernetes' syntax. */
  selector?: string | undefined;
}

/** Options of `gc`. */
export type GcOptions = Options<GcOptionsInput>;

/** Talks to a server that `sandboxctl serve` runs. It connects on first use, and needs no closing. */
export class Client {
  /** Where the server is. */
  readonly url: string;
  /** The runtime's images. */
  readonly images: Images;
  readonly #transport: Transport;

  constructor(options: ClientOptions = {}) {
    if (!isObject(options as unknown) || options instanceof URL) {
      throw new InvalidInputError("a client's options must be an object, like { url: … }");
    }
    this.#transport = new Transport(options);
    this.url = this.#transport.endpoint.url;
    this.images = new Images(this.#transport);
  }

  /** Creates and starts a sandbox. If its command cannot start, the sandbox is deleted again. */
  run(spec: Spec, { signal }: CallOptions = {}): Promise<Sandbox> {
    return this.#make(spec, true, signal);
  }

  /** Pulls images as the spec says, makes a sandbox's containers and starts nothing. */
  create(spec: Spec, { signal }: CallOptions = {}): Promise<Sandbox> {
    return this.#make(spec, false, signal);
  }

  /**
   * Runs a sandbox for as long as `use` takes, and then deletes it. If `use` and the deletion both fail,
   * an `AggregateError` has the two errors.
   */
  async withSandbox<T>(
    spec: Spec,
    use: (box: Sandbox) => T | Promise<T>,
    options: CallOptions = {},
  ): Promise<T> {
    const box = await this.run(spec, options);
    let result: T;
    try {
      result = await use(box);
    } catch (error) {
      await box.delete().catch((left) => {
        throw new AggregateError([error, left], `${describe(error)}; and ${box.name} may be left behind`);
      });
      throw error;
    }
    await box.delete();
    return result;
  }

  /** A handle on the sandbox that has this name now. */
  async get(name: string, options: CallOptions = {}): Promise<Sandbox> {
    return this.sandbox(await this.status(name, options));
  }

  /** A handle from a status, or from a name and an id that were kept. It asks the server nothing. */
  sandbox(identity: { name: string; id: string }): Sandbox {
    return new Sandbox(this.#transport, identity);
  }

  /** The status of the sandbox that has this name now. */
  async status(name: string, { signal }: CallOptions = {}): Promise<Status> {
    return this.#transport.json({ method: "GET", path: sandboxPath(name), signal });
  }

  /** The status of every sandbox, by name. */
  async list(options: ListOptions = {}): Promise<Status[]> {
    const query = wireOptions(options);
    return this.#transport.json({ method: "GET", path: "/v1/sandboxes", query, signal: options.signal });
  }

  /**
   * Every sandbox's status, then `synced`, then each change. After a lost connection it gives `blind`,
   * reconnects, gives what has changed and then `synced`. It fails if it cannot begin, or is refused later.
   */
  watch(options: WatchOptions = {}): AsyncGenerator<WatchEvent, void, undefined> {
    return watch(this.#transport, options);
  }

  /** Deletes whichever sandbox has this name. Gives `null` if there was none. */
  async delete(name: string, options: DeleteOptions = {}): Promise<Deleted | null> {
    const query = wireOptions(options);
    return this.#transport.json({ method: "DELETE", path: sandboxPath(name), query, signal: options.signal });
  }

  /**
   * Deletes each sandbox that the selector selects now, and never a later one of the same name. A failure
   * does not keep it from the others, and the first is thrown.
   */
  async deleteSelected(selector: string, options: DeleteOptions = {}): Promise<Deleted[]> {
    if (typeof selector !== "string" || selector.trim() === "") {
      throw new InvalidInputError("the selector is empty, and would select every sandbox");
    }
    const deleted: Deleted[] = [];
    const failures: unknown[] = [];
    for (const status of await this.list({ selector, signal: options.signal })) {
      try {
        const gone = await this.sandbox(status).delete(options);
        if (gone) deleted.push(gone);
      } catch (error) {
        failures.push(error);
      }
    }
    if (failures.length > 0) throw failures[0];
    return deleted;
  }

  /** The runtime's version, and what the server can do and know there. */
  async info({ signal }: CallOptions = {}): Promise<DriverInfo> {
    return this.#transport.json({ method: "GET", path: "/v1/info", signal });
  }

  /** Succeeds if the server answers. That says nothing about its runtime, or about the token. */
  async health({ signal }: CallOptions = {}): Promise<void> {
    await this.#transport.json({ method: "GET", path: "/health", signal });
  }

  /** The server's metrics, as Prometheus' text. */
  async metrics({ signal }: CallOptions = {}): Promise<string> {
    const exchange = await this.#transport.open({ method: "GET", path: "/metrics", signal }, "text/plain");
    return (await exchange.bytes()).toString();
  }

  /** Describes a named volume, or gives `null` if there is none. */
  async volume(name: string, { signal }: CallOptions = {}): Promise<VolumeInfo | null> {
    const path = `/v1/volumes/${segment("a volume's name", name)}`;
    return this.#transport.json({ method: "GET", path, signal });
  }

  /** Removes the containers that interrupted operations left behind, and lists them. */
  async gc(options: GcOptions = {}): Promise<Leftover[]> {
    const json = wireOptions(options);
    return this.#transport.json({ method: "POST", path: "/v1/gc", json, signal: options.signal });
  }

  /** Rebuilds the records of sandboxes from their containers, after the server's state folder was lost. */
  async adopt({ signal }: CallOptions = {}): Promise<Status[]> {
    return this.#transport.json({ method: "POST", path: "/v1/adopt", signal });
  }

  /** The server finishes a call whose caller has hung up. So an abort leaves it running, and undoes it. */
  async #make(spec: Spec, start: boolean, signal: AbortSignal | undefined): Promise<Sandbox> {
    const resolved = await resolveSpec(spec, signal);
    signal?.throwIfAborted();
    const making = this.#submit(resolved, start);
    return abandonable(making, signal, async () => (await making).delete());
  }

  async #submit(spec: Spec, start: boolean): Promise<Sandbox> {
    const name = spec.name ?? `sandbox-${randomBytes(8).toString("hex")}`;
    const call = {
      method: "POST",
      path: "/v1/sandboxes",
      query: { start },
      json: { ...spec, name },
    } as const;
    try {
      return this.sandbox(await this.#transport.json(call));
    } catch (error) {
      // The sandbox may exist. The caller cannot look for it under a name that it has never seen.
      if (name !== spec.name && error instanceof SandboxError && (error.outcomeUnknown || error.retryable)) {
        const deleted = await this.delete(name).catch(() => null);
        if (!deleted && error.outcomeUnknown) error.message += `; ${name} may be left behind`;
      }
      throw error;
    }
  }
}
