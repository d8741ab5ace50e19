/** Opening a WebSocket, which fails as any other route does. */

import net from "node:net";
import tls from "node:tls";
import type { WebSocket } from "ws";
import type { Endpoint } from "./endpoint.js";
import { describe, notReached } from "./errors.js";
import { type Call, refusal } from "./exchange.js";
import type { Transport } from "./transport.js";
import { onAbort, queryString } from "./values.js";

/** Twice the largest message that the server sends. */
const MESSAGE_BYTES = 2 << 20;

/** Connects, and has `adopt` add its listeners before the first message can arrive. */
export async function openSocket<T>(
  transport: Transport,
  { path, query, signal }: Omit<Call, "method">,
  adopt: (socket: WebSocket) => T,
): Promise<T> {
  // A program that opens no session does not pay for loading it.
  const { WebSocket } = await import("ws");
  signal?.throwIfAborted();
  const { endpoint } = transport;
  const base = endpoint.connection.socketPath ? "http://localhost" : endpoint.url;
  const socket = new WebSocket(base + path + queryString(query), {
    headers: transport.login(),
    createConnection: () => connect(endpoint),
    followRedirects: false,
    perMessageDeflate: false,
    maxPayload: MESSAGE_BYTES,
  });
  const unreachable = (why: string, cause?: unknown) => notReached(endpoint.url, why, cause);
  let release = () => {};
  try {
    return await new Promise<T>((resolve, reject) => {
      const silence = transport.guard(() => reject(unreachable(transport.silent)));
      const unsubscribe = onAbort(signal, reject);
      release = () => {
        silence.stop();
        unsubscribe();
      };
      socket.on("error", (error) => reject(unreachable(describe(error), error)));
      socket.on("unexpected-response", (_, response) => refusal(endpoint.url, response, false).then(reject));
      socket.on("open", () => resolve(adopt(socket)));
    });
  } catch (error) {
    socket.terminate();
    throw error;
  } finally {
    release();
  }
}

function connect({ secure, connection: { socketPath, host, port, ca } }: Endpoint): net.Socket {
  if (socketPath) return net.connect(socketPath);
  const address = { host: String(host), port: Number(port) };
  if (!secure) return net.connect(address);
  return tls.connect({ ...address, ca, ...(net.isIP(address.host) === 0 && { servername: address.host }) });
}
