/** Server-sent events, each with one JSON object. */

import { createParser } from "eventsource-parser";
import { isObject } from "./errors.js";
import type { Call, Exchange } from "./exchange.js";
import { Silence } from "./silence.js";
import type { Transport } from "./transport.js";

/** An open stream. Leaving its iteration closes it. Events from a later server come too, outside the type. */
export class EventStream<Event> implements AsyncIterable<Event> {
  readonly #transport: Transport;
  readonly #exchange: Exchange;
  readonly #signal: AbortSignal | undefined;

  private constructor(transport: Transport, exchange: Exchange, signal: AbortSignal | undefined) {
    this.#transport = transport;
    this.#exchange = exchange;
    this.#signal = signal;
  }

  static async open<Event>(transport: Transport, call: Call): Promise<EventStream<Event>> {
    const exchange = await transport.open(call, "text/event-stream");
    exchange.unguard();
    return new EventStream(transport, exchange, call.signal);
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<Event, void, undefined> {
    const exchange = this.#exchange;
    const arrived: string[] = [];
    const parser = createParser({ onEvent: ({ data }) => arrived.push(data) });
    const decoder = new TextDecoder();
    const listen = () =>
      new Silence(this.#transport.patience, () => exchange.interrupt(exchange.lost(this.#transport.silent)));
    let silence = listen();
    try {
      for await (const piece of exchange.pieces()) {
        // The time that the consumer takes is not the server's silence.
        silence.stop();
        parser.feed(decoder.decode(piece, { stream: true }));
        for (const data of arrived.splice(0)) {
          this.#signal?.throwIfAborted();
          const event = exchange.parse(data);
          if (isObject(event)) yield event as Event;
        }
        silence = listen();
      }
    } finally {
      silence.stop();
    }
  }

  /** The error for a stream that ended before its last event. */
  cutOff(what: string): Error {
    return this.#exchange.lost(`${what} was cut off`);
  }

  close(): void {
    this.#exchange.close();
  }
}
