/** A handle on one sandbox. */

import type { Duplex } from "node:stream";
import {
  type Command,
  Commands,
  type ContainerOptions,
  type ExecOptions,
  exec,
  type SpawnOptions,
  spawn,
} from "./commands.js";
import { Connection } from "./connection.js";
import { ConflictError, InvalidInputError, isSuperseded } from "./errors.js";
import { EventStream } from "./events.js";
import { Files } from "./files.js";
import { type LogOptions, readLog } from "./logs.js";
import type { ExecOutput, Output } from "./output.js";
import type { Process } from "./process.js";
import type * as api from "./schema.js";
import { Session } from "./session.js";
import { resolveSpec, type Spec } from "./spec.js";
import { Target } from "./target.js";
import type { Transport } from "./transport.js";
import { type CallOptions, type Duration, type Options, wireOptions } from "./values.js";
import { type WaitOptions, waitExit, waitFor, waitReady } from "./wait.js";
import { type WatchEvent, watch } from "./watch.js";

/** Options of `stop` and `restart`. */
export type StopOptions = Options<api.StopOptionsInput>;
/** Options of `kill`. Their `signal` is the `AbortSignal`, as everywhere. */
export type KillOptions = Options<api.KillOptionsInput, "signal">;
/** Options of `recover`. */
export type RecoverOptions = Options<api.RecoverOptionsInput>;
/** Options of `label`. */
export type LabelOptions = Options<api.LabelOptionsInput>;
/** Options of `renew`. */
export type RenewOptions = Options<api.RenewOptionsInput>;

/** Options of `replace`. */
export interface ReplaceOptions extends StopOptions {
  /** How long the new containers get to become ready. The default is 60 s. */
  ready_timeout?: Duration | undefined;
}

/** Options of `delete`. */
export interface DeleteOptions extends CallOptions {
  /** The grace period for what is still alive. The default is none. */
  grace?: Duration | undefined;
  /** Also remove its images' volumes and its named volumes, unless another sandbox uses them. */
  volumes?: boolean | undefined;
}

/**
 * One sandbox, by its id. A call never reaches a later sandbox of the same name, and fails with a
 * `ConflictError` if it finds one. Leaving an `await using` block deletes the sandbox.
 */
export class Sandbox implements AsyncDisposable {
  readonly name: string;
  readonly id: string;
  /** Its files, and archives of them. */
  readonly files: Files;
  /** Its detached commands. */
  readonly commands: Commands;
  readonly #target: Target;
  readonly #transport: Transport;

  /** Use `Client.run`, `create`, `get` or `sandbox`. */
  constructor(transport: Transport, { name, id }: { name: string; id: string }) {
    if (typeof id !== "string" || id === "") throw new InvalidInputError("a handle needs its sandbox's id");
    this.name = name;
    this.id = id;
    this.#transport = transport;
    this.#target = new Target(transport, name, id);
    this.files = new Files(this.#target);
    this.commands = new Commands(this.#target);
  }

  /** The status now. An unreachable runtime is a phase or a condition here, and no error. */
  async status({ signal }: CallOptions = {}): Promise<api.Status> {
    const status = await this.#transport.json<api.Status>({ method: "GET", path: this.#target.path, signal });
    if (status.id === this.id) return status;
    throw new ConflictError(`${this.name} is the sandbox ${status.id}, not ${this.id}`, { permanent: true });
  }

  /** Its status, then `synced`, then each change. It reconnects by itself, and ends after `deleted`. */
  async *watch({ signal }: CallOptions = {}): AsyncGenerator<WatchEvent, void, undefined> {
    const { name, id } = this;
    let found = false;
    for await (const event of watch(this.#transport, { name, signal })) {
      if (event.event === "status" && event.status.id !== id) continue;
      if (event.event === "deleted" && event.id !== id) continue;
      found ||= event.event === "status";
      if (event.event === "deleted" || (event.event === "synced" && !found)) break;
      yield event;
    }
    yield { event: "deleted", name, id };
  }

  /** Waits for a status that `test` accepts. Fails with `NotFoundError` if the sandbox is deleted first. */
  waitFor(test: (status: api.Status) => unknown, options: WaitOptions = {}): Promise<api.Status> {
    return waitFor(this, test, options);
  }

  /** Waits until it is ready. Fails with `WrongPhaseError` if it has ended and nothing will bring it back. */
  waitReady(options: WaitOptions = {}): Promise<api.Status> {
    return waitReady(this, options);
  }

  /** Waits for the end of the current run, or of the first if it has never been started. */
  waitExit(options: WaitOptions = {}): Promise<api.Exit> {
    return waitExit(this, options);
  }

  /** The ends of its runs, oldest first. */
  history(options: CallOptions = {}): Promise<api.Exit[]> {
    return this.#read("/history", options);
  }

  /** The spec that it runs. */
  spec(options: CallOptions = {}): Promise<api.SandboxSpec> {
    return this.#read("/spec", options);
  }

  /** What its live workloads use, or one container. */
  async stats(options: ContainerOptions = {}): Promise<api.Stats> {
    return this.#transport.json(this.#target.call("GET", "/stats", options));
  }

  /** What a container has written, in all its runs. It fails rather than end early. */
  async *logs(options: LogOptions = {}): AsyncGenerator<Output, void, undefined> {
    const { signal } = options;
    const call = {
      method: "GET",
      path: `${this.#target.path}/logs`,
      query: wireOptions(options),
      signal,
    } as const;
    const events = await EventStream.open<api.LogEvent>(this.#transport, call);
    try {
      // As in `#read`.
      await this.status({ signal });
      yield* readLog(events);
    } finally {
      events.close();
    }
  }

  /** Runs a command to its end, and gives up to 16 MiB of each stream. Only `timeout` ends it early. */
  exec(command: Command, options: ExecOptions = {}): Promise<ExecOutput> {
    return exec(this.#target, command, options);
  }

  /** Starts a command, to stream its input and output, give it a terminal or signal it. */
  spawn(command: Command, options: SpawnOptions = {}): Promise<Process> {
    return spawn(this.#target, command, options);
  }

  /** Connects to a TCP port on its loopback, whatever its network. Each direction ends apart from the other. */
  async dial(port: number, options: ContainerOptions = {}): Promise<Duplex> {
    if (!Number.isInteger(port) || port < 1 || port > 0xffff) {
      throw new InvalidInputError(`the port must be a whole number from 1 to 65535, not ${port}`);
    }
    const call = this.#target.call("GET", `/ports/${port}`, options);
    return new Connection(await Session.open(this.#transport, call));
  }

  /** Starts the next run. A live sandbox keeps its run, and a paused one resumes. */
  start(options: CallOptions = {}): Promise<api.Status> {
    return this.#post("/start", options);
  }

  /** Ends the run: the stop signal, then SIGKILL after the grace period. */
  stop(options: StopOptions = {}): Promise<api.Status> {
    return this.#post("/stop", options);
  }

  /** Stops it if it is alive, and starts the next run. */
  restart(options: StopOptions = {}): Promise<api.Status> {
    return this.#post("/restart", options);
  }

  /** Sends a signal, without waiting for other operations. After SIGKILL, the default, it waits for the death. */
  kill(signal?: api.SignalInput, options: KillOptions = {}): Promise<api.Status> {
    return this.#post("/kill", options, { signal });
  }

  /** Freezes the workloads. */
  pause(options: CallOptions = {}): Promise<api.Status> {
    return this.#post("/pause", options);
  }

  /** Thaws the workloads. */
  resume(options: CallOptions = {}): Promise<api.Status> {
    return this.#post("/resume", options);
  }

  /** Brings it to `running` from any phase, with its id and volumes. */
  recover(options: RecoverOptions = {}): Promise<api.Status> {
    return this.#post("/recover", options);
  }

  /** Sets and removes labels in one step. */
  label(options: LabelOptions): Promise<api.Status> {
    return this.#post("/label", options);
  }

  /** Sets its deadline to a `ttl` from now, and counts as use of it. */
  renew(options: RenewOptions = {}): Promise<api.Status> {
    return this.#post("/renew", options);
  }

  /** Makes an image of a container's root file system, and gives it the name `image`. */
  snapshot(image: string, options: ContainerOptions = {}): Promise<api.ImageInfo> {
    return this.#post("/snapshot", options, { image });
  }

  /** Moves it to new containers. Unless they become ready, the old ones come back and the call fails. */
  async replace(spec: Spec, options: ReplaceOptions = {}): Promise<api.Status> {
    const json = { ...(await resolveSpec(spec, options.signal)), name: spec.name ?? this.name };
    return this.#transport.json({ ...this.#target.call("PUT", "", options), json });
  }

  /** Ends it and removes it. Gives `null` if it was gone already, even if another has its name by now. */
  async delete(options: DeleteOptions = {}): Promise<api.Deleted | null> {
    try {
      return await this.#transport.json(this.#target.call("DELETE", "", options));
    } catch (error) {
      if (isSuperseded(error)) return null;
      throw error;
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.delete();
  }

  async #post<T>(route: string, options: CallOptions, fields?: object): Promise<T> {
    return this.#transport.json(this.#target.call("POST", route, options, fields));
  }

  /** For a route with no `if_id`. An id never comes back, so if the name has it afterwards, it had it then. */
  async #read<T>(route: string, { signal }: CallOptions): Promise<T> {
    const answer = await this.#transport.json<T>({ method: "GET", path: this.#target.path + route, signal });
    await this.status({ signal });
    return answer;
  }
}
