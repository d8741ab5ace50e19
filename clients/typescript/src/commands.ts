/** Running commands: to their end, in a session, or detached. */

import { Readable } from "node:stream";
import { InvalidInputError } from "./errors.js";
import { type ExecOutput, fromBase64, withBytes } from "./output.js";
import { Process } from "./process.js";
import type { DetachedCommand, ExecReply, ExecRequestInput } from "./schema.js";
import { Session } from "./session.js";
import type { Target } from "./target.js";
import {
  abandonable,
  type ByteSource,
  type CallOptions,
  checkSource,
  isBytes,
  type Options,
  segment,
  toBuffer,
} from "./values.js";

/** A program and its arguments, which no shell reads, or a line for `sh -c`. */
export type Command = readonly string[] | string;

/** Options of `spawn`. */
export type SpawnOptions = Options<ExecRequestInput, "command">;

/** Options of `exec`. */
export type ExecOptions = Options<ExecRequestInput, "command" | "stdin"> & {
  /** Its input, of any size. The default is none. */
  input?: ByteSource | undefined;
};

/** Options of `Commands.start`. */
export type DetachOptions = Options<ExecRequestInput, "command" | "stdin">;

/** Options of the calls that take only a container. */
export interface ContainerOptions extends CallOptions {
  /** The container. The default is the first workload, and for `stats` every one that lives. */
  container?: string | undefined;
}

/** More input goes through a session, where it is neither encoded nor held whole by the server. */
const INLINE_INPUT_BYTES = 1 << 20;

/** Runs a command to its end. */
export async function exec(target: Target, command: Command, all: ExecOptions): Promise<ExecOutput> {
  const { input, ...options } = all;
  const fields: Record<string, unknown> = { command: words(command) };
  if (input !== undefined) {
    checkSource("the input", input);
    if (!isBytes(input) || Buffer.byteLength(input) > INLINE_INPUT_BYTES) {
      return execInSession(target, command, input, options);
    }
    fields.input_base64 = toBuffer(input).toString("base64");
  }
  const reply = await target.transport.json<ExecReply>(target.call("POST", "/exec", options, fields));
  const { stdout_base64, stderr_base64, ...text } = reply;
  return withBytes(text, fromBase64(stdout_base64), fromBase64(stderr_base64));
}

/** Closing a session ends its input as if that were whole. So once it has started, an abort kills instead. */
async function execInSession(
  target: Target,
  command: Command,
  input: ByteSource,
  { signal, ...options }: SpawnOptions,
): Promise<ExecOutput> {
  // An error from before the first read would end this process. That read still throws it.
  const stream = input instanceof Readable ? input.on("error", () => {}) : undefined;
  if (signal?.aborted) stream?.destroy();
  signal?.throwIfAborted();
  const starting = spawn(target, command, { ...options, stdin: true });
  starting.catch(() => stream?.destroy());
  const finishing = starting.then((process) => process.communicate(input));
  return abandonable(finishing, signal, async () => (await starting).kill());
}

/** Starts a command in a session. */
export async function spawn(target: Target, command: Command, options: SpawnOptions): Promise<Process> {
  const request = target.options(options, { command: words(command) });
  const call = { path: `${target.path}/spawn`, signal: options.signal };
  return new Process(await Session.open(target.transport, call, request), options.stdin === true);
}

function words(command: Command): readonly string[] {
  if (typeof command === "string") return ["sh", "-c", command];
  if (Array.isArray(command) && command.every((word) => typeof word === "string")) return command;
  throw new InvalidInputError("a command must be a list of strings, or one string for the shell");
}

/** The detached commands of a sandbox. They go on apart from this client, and any client can find them. */
export class Commands {
  readonly #target: Target;

  /** Use `Sandbox.commands`. */
  constructor(target: Target) {
    this.#target = target;
  }

  /** Starts one, with no input. */
  async start(command: Command, options: DetachOptions = {}): Promise<DetachedCommand> {
    const call = this.#target.call("POST", "/commands", options, { command: words(command) });
    return this.#target.transport.json(call);
  }

  /** Those of a container, oldest first. */
  async list(options: ContainerOptions = {}): Promise<DetachedCommand[]> {
    return this.#target.transport.json(this.#target.call("GET", "/commands", options));
  }

  /** Finds one, to wait for it, signal it or follow it. Each stream begins with the last 1 MiB that it wrote. */
  async attach(id: string, options: ContainerOptions = {}): Promise<Process> {
    const call = this.#target.call("GET", `${route(id)}/attach`, options);
    return new Process(await Session.open(this.#target.transport, call), false);
  }

  /** Kills one with its children, and forgets it. */
  async remove(id: string, options: ContainerOptions = {}): Promise<void> {
    await this.#target.transport.empty(this.#target.call("DELETE", route(id), options));
  }
}

function route(id: string): string {
  return `/commands/${segment("a command's id", id)}`;
}
