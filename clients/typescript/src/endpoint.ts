/** Where the server is, and how to log in to it. */

import { readFileSync } from "node:fs";
import type { RequestOptions } from "node:https";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { describe, InvalidInputError } from "./errors.js";
import type { Duration } from "./values.js";

/** The settings of a client. */
export interface ClientOptions {
  /**
   * `http://HOST:PORT`, `https://HOST:PORT` or `http+unix:///path`. The default is `SANDBOX_RUNTIME` if
   * that is one of these, or else `server.sock` in the state folder.
   */
  url?: string | URL | undefined;
  /** The bearer token. The default is `SANDBOX_TOKEN`. */
  token?: string | undefined;
  /** A PEM file of the authorities to trust, in place of Node's. The default is `SANDBOX_CA_FILE`. */
  caFile?: string | undefined;
  /**
   * How long the server may show no sign of life before a call fails. It does not limit how long a call
   * takes. The default is 30 s. An idle stream shows one every 5 s, so keep it well above that.
   */
  silenceTimeout?: Duration | undefined;
}

/** A server's address. It holds no secret. */
export interface Endpoint {
  url: string;
  secure: boolean;
  /** What goes before each route, with no slash at its end. */
  prefix: string;
  connection: Pick<RequestOptions, "host" | "port" | "socketPath" | "ca">;
}

const SCHEMES = /^(https?|http\+unix):\/\//i;
/** The room in Linux's `sockaddr_un`. Node cuts a longer path short, and would reach another socket. */
const SOCKET_PATH_BYTES = 107;

/** Finds the server. No error quotes the URL, which may have a password in it. */
export function findEndpoint(options: ClientOptions): Endpoint {
  const inherited = process.env.SANDBOX_RUNTIME ?? "";
  if (options.url === undefined && !SCHEMES.test(inherited)) {
    return socketEndpoint(resolve(stateFolder(), "server.sock"));
  }
  const text = String(options.url ?? inherited);
  const refuse = (why: string) =>
    new InvalidInputError(`${options.url === undefined ? "SANDBOX_RUNTIME" : "the url"} ${why}`);
  if (!SCHEMES.test(text)) throw refuse("must start with http://, https:// or http+unix://");
  if (!URL.canParse(text)) throw refuse("is not a valid URL");
  const url = new URL(text);
  if (url.username || url.password) throw refuse("has a login in it: use `token` or SANDBOX_TOKEN");
  if (url.search || url.hash) throw refuse("must have no query and no fragment");
  if (url.protocol === "http+unix:") {
    const path = decoded(url.pathname);
    if (url.host || !path || path === "/" || path.includes("\0")) {
      throw refuse("must be http+unix:///PATH, with an absolute, percent-encoded path");
    }
    return socketEndpoint(path);
  }
  const secure = url.protocol === "https:";
  const prefix = url.pathname.replace(/\/+$/, "");
  const caFile = options.caFile ?? process.env.SANDBOX_CA_FILE;
  const connection = {
    host: url.hostname.replace(/^\[|\]$/g, ""),
    port: Number(url.port || (secure ? 443 : 80)),
    ...(secure && caFile ? { ca: readAuthorities(caFile) } : {}),
  };
  return { url: url.origin + prefix, secure, prefix, connection };
}

/** The token, if there is one. */
export function findToken(options: ClientOptions): string | undefined {
  const token = (options.token ?? process.env.SANDBOX_TOKEN ?? "").trim();
  if (/[^\x21-\x7e]/.test(token)) {
    throw new InvalidInputError("the token must be printable ASCII with no space in it");
  }
  return token || undefined;
}

function stateFolder(): string {
  const { SANDBOX_STATE, XDG_STATE_HOME } = process.env;
  return SANDBOX_STATE || join(XDG_STATE_HOME || join(homedir(), ".local/state"), "sandbox-driver");
}

function socketEndpoint(socketPath: string): Endpoint {
  if (Buffer.byteLength(socketPath) > SOCKET_PATH_BYTES) {
    throw new InvalidInputError(`the socket's path ${socketPath} is longer than ${SOCKET_PATH_BYTES} bytes`);
  }
  const url = `http+unix://${socketPath.split("/").map(encodeURIComponent).join("/")}`;
  return { url, secure: false, prefix: "", connection: { socketPath } };
}

function decoded(path: string): string | undefined {
  try {
    return decodeURIComponent(path);
  } catch {
    return undefined;
  }
}

function readAuthorities(path: string): string {
  let text: string;
  try {
    text = readFileSync(path, "utf8");
  } catch (cause) {
    throw new InvalidInputError(`cannot read the CA file ${path}: ${describe(cause)}`, { cause });
  }
  if (!text.includes("CERTIFICATE-----")) {
    throw new InvalidInputError(`the CA file ${path} has no PEM certificate in it`);
  }
  return text;
}
