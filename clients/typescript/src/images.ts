/** The runtime's images. */

import { reportedError } from "./errors.js";
import { EventStream } from "./events.js";
import type { CredentialsInput, ImageInfo, ImageSummary, PullEvent } from "./schema.js";
import type { Transport } from "./transport.js";
import { type ByteSource, type CallOptions, checkSource, wireOptions } from "./values.js";

/** How far one layer of a pull has come. */
export type PullProgress = Extract<PullEvent, { event: "progress" }>;

/** Options of `pull`. */
export interface PullOptions extends CallOptions {
  /** The login. The default is the server's for that registry. */
  credentials?: CredentialsInput | undefined;
  /** Is told of each step. */
  onProgress?: ((progress: PullProgress) => void) | undefined;
}

/** The images that the server's runtime has. */
export class Images {
  readonly #transport: Transport;

  /** Use `Client.images`. */
  constructor(transport: Transport) {
    this.#transport = transport;
  }

  /** Every image, whoever brought it. */
  async list({ signal }: CallOptions = {}): Promise<ImageSummary[]> {
    return this.#transport.json({ method: "GET", path: "/v1/images", signal });
  }

  /** Describes an image. */
  async inspect(name: string, { signal }: CallOptions = {}): Promise<ImageInfo> {
    return this.#transport.json({ method: "GET", path: "/v1/image", query: { name }, signal });
  }

  /** Removes an image's name, and the image with its last. */
  async remove(name: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#transport.empty({ method: "DELETE", path: "/v1/image", query: { name }, signal });
  }

  /** Pulls an image. Containers that were made under its name keep the image that they have. */
  async pull(image: string, { onProgress, ...options }: PullOptions = {}): Promise<ImageInfo> {
    const json = { ...wireOptions(options), image };
    const call = { method: "POST", path: "/v1/images/pull", json, signal: options.signal } as const;
    if (!onProgress) return this.#transport.json(call);
    const events = await EventStream.open<PullEvent>(this.#transport, { ...call, query: { progress: true } });
    for await (const event of events) {
      if (event.event === "progress") onProgress(event);
      if (event.event === "pulled") return event.image;
      if (event.event === "error") throw reportedError(event.error);
    }
    throw events.cutOff("the pull");
  }

  /** Loads the images of a `docker save` or OCI archive, plain or compressed, and gives their names. */
  async load(archive: ByteSource, { signal }: CallOptions = {}): Promise<string[]> {
    const body = checkSource("the archive", archive);
    return this.#transport.json({ method: "POST", path: "/v1/images/load", body, signal });
  }
}
