/** A spec as a caller writes it, and reading the files of this machine that it names. */

import { isUtf8 } from "node:buffer";
import { createReadStream } from "node:fs";
import { buffer } from "node:stream/consumers";
import { describe, InvalidInputError, isObject } from "./errors.js";
import type { ContainerSpecInput, FileInput, SandboxSpecInput } from "./schema.js";
import { type Bytes, toBuffer } from "./values.js";

/** A file that is in place before the first start. It has a `content` or a `source`. */
export interface SpecFile extends Omit<FileInput, "content" | "source"> {
  content?: Bytes | number[] | null;
  /** A file of this machine, which the client reads. */
  source?: string | null;
}

/** The keys of a container that the client resolves. */
interface Local {
  /** Files of `KEY=value` lines on this machine. A later file wins, and `env` wins over all. */
  env_files?: string[];
  /** Files that are in place before the first start. */
  files?: SpecFile[];
}

/** One of a spec's `containers`. */
export interface SpecContainer extends Omit<ContainerSpecInput, keyof Local>, Local {}

/** What a sandbox runs: one container written flat, from `image` on, or several in `containers`. */
export interface Spec extends Omit<SandboxSpecInput, keyof Local | "name" | "containers">, Local {
  /** Letters, digits, `_`, `.` and `-`, starting with a letter or digit. The default is a random one. */
  name?: string | undefined;
  /** The workloads, if there are several. */
  containers?: SpecContainer[] | null;
}

const SPEC_BYTES = 4 << 20;

/** The spec as the server takes it. The caller's own is not changed. */
export async function resolveSpec(spec: Spec, signal: AbortSignal | undefined): Promise<Spec> {
  if (!isObject(spec as unknown)) throw new InvalidInputError("a spec must be an object, like { image: … }");
  const read = limitedReader(signal);
  const resolved = await resolveContainer(spec, read);
  if (spec.containers) {
    resolved.containers = [];
    for (const container of list("containers", spec.containers)) {
      resolved.containers.push(await resolveContainer(container, read));
    }
  }
  return resolved;
}

type Read = (path: string) => Promise<Buffer>;

async function resolveContainer<T extends Spec | SpecContainer>(container: T, read: Read): Promise<T> {
  const { env_files, ...rest } = container;
  const resolved = rest as T;
  if (env_files) {
    const variables: [string, string][][] = [];
    for (const path of list("env_files", env_files)) variables.push(parseEnvFile(path, await read(path)));
    const own = Object.entries(container.env ?? {}).filter(([, value]) => value !== undefined);
    resolved.env = Object.fromEntries([...variables.flat(), ...own]);
  }
  if (container.files) {
    resolved.files = [];
    for (const file of list("files", container.files)) resolved.files.push(await resolveFile(file, read));
  }
  return resolved;
}

async function resolveFile({ source, ...file }: SpecFile, read: Read): Promise<SpecFile> {
  if (source != null && file.content != null) {
    throw new InvalidInputError(`the file ${file.target} has both a content and a source`);
  }
  const content = source == null ? file.content : await read(source);
  if (!(content instanceof Uint8Array)) return file;
  if (content.length > SPEC_BYTES) throw tooLarge(file.target);
  return { ...file, content: isUtf8(content) ? toBuffer(content).toString() : Array.from(content) };
}

/**
 * Reads an env file as Docker does: a value is all that follows the `=`, and a bare name takes this
 * process's value. An error names the line and never its text.
 */
function parseEnvFile(path: string, bytes: Buffer): [string, string][] {
  if (!isUtf8(bytes)) throw new InvalidInputError(`${path}: it is not UTF-8 text`);
  const variables: [string, string][] = [];
  for (const [index, written] of bytes
    .toString()
    .split(/\r\n|\n|\r/)
    .entries()) {
    // This takes a BOM too.
    const line = written.trimStart();
    if (line === "" || line.startsWith("#")) continue;
    const equals = line.indexOf("=");
    const key = equals < 0 ? line.trimEnd() : line.slice(0, equals);
    if (key === "" || /\s/.test(key)) {
      throw new InvalidInputError(`${path}: line ${index + 1}: expected KEY=value, with no space in the key`);
    }
    const value = equals < 0 ? process.env[key] : line.slice(equals + 1);
    if (typeof value === "string") variables.push([key, value]);
  }
  return variables;
}

/** Reads files until they have used up a spec's room, so that an endless one is an error. */
function limitedReader(signal: AbortSignal | undefined): Read {
  let room = SPEC_BYTES;
  return async (path) => {
    let bytes: Buffer;
    try {
      bytes = await buffer(createReadStream(path, { end: room, signal }));
    } catch (cause) {
      signal?.throwIfAborted();
      throw new InvalidInputError(`cannot read ${path}: ${describe(cause)}`, { cause });
    }
    room -= bytes.length;
    if (room < 0) throw tooLarge(path);
    return bytes;
  };
}

function tooLarge(what: string): Error {
  return new InvalidInputError(`with ${what}, the spec is larger than the limit of ${SPEC_BYTES >> 20} MiB`);
}

function list<T>(key: string, items: T[]): T[] {
  if (Array.isArray(items) && items.every((item) => item != null)) return items;
  throw new InvalidInputError(`the spec's ${key} must be a list, with no empty item`);
}
