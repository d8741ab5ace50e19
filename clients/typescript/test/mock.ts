/** Servers that play a proxy, a later release or a fault. */

import { once } from "node:events";
import { createServer, type RequestListener, type Server, type ServerResponse } from "node:http";
import { createRequire } from "node:module";
import type { AddressInfo, Socket } from "node:net";
import type { TestContext } from "node:test";
import { Client, type ClientOptions, type Sandbox } from "sandbox-driver";

export interface Mock {
  url: string;
  server: Server;
  client: Client;
  /** A handle on the sandbox `web` with the id `1`. */
  box: Sandbox;
  /** The method and target of each request so far. */
  requests: string[];
}

export async function mock(
  t: TestContext,
  answer: RequestListener,
  options: ClientOptions = {},
): Promise<Mock> {
  const requests: string[] = [];
  const sockets: Socket[] = [];
  const server = createServer((request, response) => {
    requests.push(`${request.method} ${request.url}`);
    answer(request, response);
  });
  server.on("connection", (socket) => sockets.push(socket));
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  const client = new Client({ url, token: "mock-token", ...options });
  return { url, server, client, box: client.sandbox({ name: "web", id: "1" }), requests };
}

export function json(response: ServerResponse, body: unknown, status = 200): void {
  response.writeHead(status, { "content-type": "application/json" }).end(JSON.stringify(body));
}

/** Begins or continues an event stream. */
export function send(response: ServerResponse, ...events: object[]): ServerResponse {
  if (!response.headersSent) response.writeHead(200, { "content-type": "text/event-stream" });
  response.write(`: alive\n\n${events.map((event) => `data: ${JSON.stringify(event)}\n\n`).join("")}`);
  return response;
}

export function statusEvent(name: string, id: string, revision: number, more: object = {}): object {
  return { event: "status", status: { name, id, revision, phase: "running", conditions: [], ...more } };
}

/** The part of a `ws` socket that the tests use. A user of the package has no types for `ws`. */
export interface Peer {
  send(data: string | Buffer): void;
  terminate(): void;
  on(event: "message", listener: (data: Buffer, binary: boolean) => void): void;
  on(event: "close", listener: () => void): void;
}

/** A server whose sessions start at once, and are then `play`'s. */
export async function mockSessions(
  t: TestContext,
  play: (peer: Peer, say: (message: object) => void) => void,
  options: ClientOptions = {},
): Promise<Mock> {
  const { WebSocketServer } = createRequire(import.meta.url)("ws");
  const made = await mock(t, (_, response) => json(response, { status: "ok" }), options);
  new WebSocketServer({ server: made.server }).on("connection", (peer: Peer) => {
    const say = (message: object) => peer.send(JSON.stringify(message));
    say({ type: "started" });
    play(peer, say);
  });
  return made;
}
