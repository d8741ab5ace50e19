/** Files and archives in a sandbox. */

import { unescape as percentDecode } from "node:querystring";
import { reportedError } from "./errors.js";
import type { FileInfo } from "./schema.js";
import type { Target } from "./target.js";
import { type ByteSource, type CallOptions, checkSource } from "./values.js";

/** What the calls about files take. */
export interface FileOptions extends CallOptions {
  /** The container. The default is the first workload. */
  container?: string | undefined;
  /** Act with the rights of this `USER[:GROUP]`, by name or number. */
  user?: string | undefined;
}

/** Options of `read` and `readText`. */
export interface ReadOptions extends FileOptions {
  /** Refuse a longer file: bytes, or text like `"64Mi"`. The default is 16 MiB. */
  max_size?: number | string | undefined;
}

/** Options of `write`. */
export interface WriteOptions extends FileOptions {
  /** Like `0o600`. The default is the old file's, or what the umask leaves of `0o666`. */
  mode?: number | undefined;
}

/** Options of `stat`, `copyIn` and `copyOut`. */
export interface LinkOptions extends FileOptions {
  /** Take what a link leads to, in place of the link. */
  follow_link?: boolean | undefined;
}

/** Options of `remove`. */
export interface RemoveOptions extends FileOptions {
  /** Take a folder with all that is in it. */
  recursive?: boolean | undefined;
}

const TRAILER = "sandbox-error";

/** The files of a sandbox. Paths are absolute. Only `copyIn` and `copyOut` work while it does not run. */
export class Files {
  readonly #target: Target;

  /** Use `Sandbox.files`. */
  constructor(target: Target) {
    this.#target = target;
  }

  /** The content of a regular file, or of the one that a link leads to. */
  async read(path: string, options: ReadOptions = {}): Promise<Buffer> {
    const call = this.#target.call("GET", "/file", options, { path });
    return (await this.#target.transport.open(call, "application/octet-stream")).bytes();
  }

  /** The same as text, with U+FFFD for what is not UTF-8. */
  async readText(path: string, options: ReadOptions = {}): Promise<string> {
    return (await this.read(path, options)).toString();
  }

  /** Gives a file this content in one step, and makes the folders above it. */
  async write(path: string, content: ByteSource, options: WriteOptions = {}): Promise<void> {
    const call = this.#target.call("PUT", "/file", options, { path });
    await this.#target.transport.empty({ ...call, body: checkSource("the content", content) });
  }

  /** Describes what is at a path. */
  async stat(path: string, options: LinkOptions = {}): Promise<FileInfo> {
    return this.#target.transport.json(this.#target.call("GET", "/stat", options, { path }));
  }

  /** Describes what is in a folder, by name. */
  async list(path: string, options: FileOptions = {}): Promise<FileInfo[]> {
    return this.#target.transport.json(this.#target.call("GET", "/dir", options, { path }));
  }

  /** Removes a file, a link or a folder. */
  async remove(path: string, options: RemoveOptions = {}): Promise<void> {
    await this.#target.transport.empty(this.#target.call("DELETE", "/file", options, { path }));
  }

  /** Unpacks a tar archive in a folder. It may be compressed with gzip, zstd, xz or bzip2. */
  async copyIn(folder: string, archive: ByteSource, options: LinkOptions = {}): Promise<void> {
    const call = this.#target.call("PUT", "/archive", options, { path: folder });
    const headers = { "content-type": "application/x-tar" };
    await this.#target.transport.empty({ ...call, headers, body: checkSource("the archive", archive) });
  }

  /**
   * A tar archive of a path, under the path's last name. It fails rather than end early. The workload
   * decides what is in it, so unpack it with care.
   */
  async *copyOut(path: string, options: LinkOptions = {}): AsyncGenerator<Buffer, void, undefined> {
    const call = this.#target.call("GET", "/archive", options, { path });
    const headers = { te: "trailers", connection: "keep-alive, te" };
    const exchange = await this.#target.transport.open({ ...call, headers }, "application/x-tar");
    yield* exchange.pieces();
    const verdict = exchange.response.trailers[TRAILER];
    if (verdict === undefined) {
      // A proxy that passes the request for trailers on and drops them would hide a broken archive.
      if (!exchange.response.headers.trailer?.includes(TRAILER)) return;
      throw exchange.lost("the trailer that says whether the archive is whole is missing");
    }
    const error = exchange.parse(percentDecode(verdict));
    if (error !== null) throw reportedError(error);
  }
}
