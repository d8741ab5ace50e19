/** Sandboxes, servers and folders that last as long as one test. */

import assert from "node:assert/strict";
import { type ChildProcess, spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import type { TestContext } from "node:test";
import { Client, type Sandbox, type Spec } from "sandbox-driver";

export function required(variable: string): string {
  const value = process.env[variable];
  assert.ok(value, `${variable} is not set`);
  return value;
}

export const image = required("SANDBOX_TEST_IMAGE");
export const client = new Client();

export function unique(prefix: string): string {
  return `${prefix}-${randomBytes(4).toString("hex")}`;
}

export async function running(t: TestContext, spec: Spec = {}): Promise<Sandbox> {
  const box = await client.run({ image, ...spec });
  t.after(() => box.delete({ volumes: true }));
  return box;
}

export function folder(t: TestContext): string {
  const path = mkdtempSync(join(tmpdir(), "sandbox-test-"));
  t.after(() => rmSync(path, { recursive: true }));
  return path;
}

/** Sets or removes variables while `work` runs. */
export function withEnv<T>(variables: Record<string, string | undefined>, work: () => T): T {
  const before = process.env;
  const entries = Object.entries({ ...before, ...variables }).filter(([, value]) => value !== undefined);
  process.env = Object.fromEntries(entries);
  try {
    return work();
  } finally {
    process.env = before;
  }
}

export interface Server {
  url: string;
  process: ChildProcess;
  kill(): Promise<void>;
}

/** Starts a server in front of the one that the tests were given. */
export async function serve(t: TestContext, ...options: string[]): Promise<Server> {
  const child = spawn(required("SANDBOXCTL"), ["--json", "serve", ...options], {
    stdio: ["ignore", "pipe", "pipe"],
  });
  let complaints = "";
  child.stderr.on("data", (text) => (complaints += text));
  const closed = once(child, "close");
  const kill = async () => {
    child.kill("SIGKILL");
    await closed;
  };
  t.after(kill);
  for await (const line of createInterface(child.stdout))
    return { url: JSON.parse(line).url, process: child, kill };
  await closed;
  assert.fail(`the server did not start: ${complaints}`);
}

export async function collect<T>(items: AsyncIterable<T>): Promise<T[]> {
  const all: T[] = [];
  for await (const item of items) all.push(item);
  return all;
}

/** The items up to the first that `test` accepts, and that one. The iterator stays open. */
export async function until<T>(items: AsyncIterator<T>, test: (item: T) => unknown): Promise<T[]> {
  const seen: T[] = [];
  for (;;) {
    const { done, value } = await items.next();
    assert.ok(!done, `the stream ended after ${JSON.stringify(seen)}`);
    seen.push(value);
    if (test(value)) return seen;
  }
}

export async function textOf(output: AsyncIterable<{ text: string }>): Promise<string> {
  return (await collect(output)).map(({ text }) => text).join("");
}

/** A promise, and the function that fulfils it. */
export function gate<T = void>(): { passed: Promise<T>; open: (value: T) => void } {
  let open: (value: T) => void = () => {};
  const passed = new Promise<T>((resolve) => (open = resolve));
  return { passed, open };
}
