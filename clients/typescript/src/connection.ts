/** A byte stream to a port inside a sandbox. */

import { Duplex } from "node:stream";
import { RuntimeError } from "./errors.js";
import type { Session } from "./session.js";

/** Each direction ends apart from the other, as on a socket with `allowHalfOpen`. */
export class Connection extends Duplex {
  readonly #session: Session;

  constructor(session: Session) {
    super({ allowHalfOpen: true });
    this.#session = session;
    // A turn later, so that whoever awaits the connection has had the chance to listen for its errors.
    session.onCutOff((reason) => setImmediate(() => this.destroy(reason as Error)));
  }

  override _read(): void {
    this.#session.read().then(
      (piece) => this.push(piece?.data ?? null),
      (error) => this.destroy(error),
    );
  }

  override _write(data: Buffer, _: BufferEncoding, done: (error?: Error | null) => void): void {
    this.#session.write(data).then((taken) => {
      if (taken) return done();
      // An error destroys both directions, and the peer's last words may say why it has stopped reading.
      const fail = () => done(new RuntimeError("the port reads no more input"));
      if (this.readableEnded || this.readableFlowing === null) fail();
      else this.once("end", fail);
    }, done);
  }

  override _final(done: () => void): void {
    this.#session.endInput();
    done();
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this.#session.close();
    done(error);
  }
}
