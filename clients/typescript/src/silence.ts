/** Telling a server that is frozen from one that is busy. */

const TICKS = 6;

/**
 * Calls `onSilent` once nothing has been heard for `limit` milliseconds.
 *
 * It counts ticks and not time. If this process is blocked or suspended for a minute, its timers fire before
 * it reads what has arrived meanwhile, and that must cost one tick and not the connection.
 */
export class Silence {
  #missed = 0;
  readonly #timer: NodeJS.Timeout;

  /** `probe` asks for a sign of life, after each tick without one. */
  constructor(limit: number, onSilent: () => void, probe?: () => Promise<boolean>) {
    this.#timer = setInterval(() => {
      this.#missed += 1;
      if (this.#missed > TICKS) {
        this.stop();
        onSilent();
      } else {
        void probe?.().then((alive) => alive && this.heard());
      }
    }, limit / TICKS).unref();
  }

  heard(): void {
    this.#missed = 0;
  }

  stop(): void {
    clearInterval(this.#timer);
  }
}
