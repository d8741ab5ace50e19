import assert from "node:assert/strict";
import { getEventListeners, once } from "node:events";
import type { ServerResponse } from "node:http";
import { join } from "node:path";
import { buffer, json as readJson } from "node:stream/consumers";
import { describe, test } from "node:test";
import * as library from "sandbox-driver";
import { Client, type Phase, SandboxError } from "sandbox-driver";
import { json, mock, mockSessions, send } from "./mock.js";
import { collect, folder, gate, textOf } from "./support.js";

const untouched = { name: "UnreachableError", outcomeUnknown: false, retryable: true };
const unknown = { name: "UnreachableError", outcomeUnknown: true };

describe("a reply that is not the server's", () => {
  test("is unreachable, with an unknown outcome for a change", async (t) => {
    let answer: [number, string, string] = [0, "", ""];
    const { box, requests } = await mock(t, (_, response) => {
      response.writeHead(answer[0], { "content-type": answer[1], location: "/elsewhere" }).end(answer[2]);
    });
    const answers: (typeof answer)[] = [
      [404, "text/html", "<h1>Not Found</h1>"],
      [404, "application/json", '{"error": "not_found"}'],
      [502, "text/plain", ""],
      [307, "text/plain", ""],
      [200, "text/html", "<h1>Log in</h1>"],
      [200, "application/json", "{"],
    ];
    for (answer of answers) {
      for (const read of [
        () => box.status(),
        () => box.files.read("/a"),
        () => box.dial(80),
        () => box.spawn("true"),
        () => box.waitExit(),
      ]) {
        await assert.rejects(read, untouched);
      }
      await assert.rejects(box.delete(), unknown);
      await assert.rejects(box.files.write("/a", ""), unknown);
    }
    assert.ok(!requests.some((request) => request.includes("elsewhere")));
    answer = [403, "text/html", ""];
    await assert.rejects(box.stop(), { name: "PermissionDeniedError", outcomeUnknown: false });
  });
});

describe("a connection", () => {
  test("that was never made has had no effect", async (t) => {
    const box = new Client({ url: `http+unix://${join(folder(t), "absent")}` }).sandbox({
      name: "web",
      id: "1",
    });
    const absent = { ...untouched, message: /cannot reach the server at .*absent.*`sandboxctl serve`/ };
    await assert.rejects(box.delete(), absent);
    await assert.rejects(box.spawn("true"), absent);
  });

  test("that is lost when used again repeats a read, and never a change", async (t) => {
    const used = new Set<unknown>();
    const { client, requests } = await mock(t, (request, response) => {
      if (used.has(request.socket)) request.socket.destroy();
      else json(response, []);
      used.add(request.socket);
    });
    await client.list();
    assert.deepEqual(await client.list(), []);
    await assert.rejects(client.adopt(), unknown);
    assert.deepEqual(requests, [...Array(3).fill("GET /v1/sandboxes"), "POST /v1/adopt"]);
  });

  test("that breaks off gives no part of a file, a log, a pull or an archive as the whole", async (t) => {
    const { client, box } = await mock(t, ({ url = "" }, response) => {
      const type = url.includes("/file") ? "application/octet-stream" : "application/x-tar";
      if (url.endsWith("/web")) json(response, { id: "1" });
      else if (/logs|pull/.test(url)) send(response, { event: "output", stream: "stdout", text: "a" }).end();
      else response.writeHead(200, { "content-type": type }).write("part", () => response.destroy());
    });
    await assert.rejects(box.files.read("/a"), untouched);
    await assert.rejects(collect(box.files.copyOut("/a")), untouched);
    await assert.rejects(collect(box.logs()), { ...untouched, message: /log was cut off/ });
    await assert.rejects(client.images.pull("a", { onProgress() {} }), unknown);
  });

  test("is closed by an abort, and calls share one listener that goes when they end", async (t) => {
    const arrived = gate<ServerResponse>();
    const { client, box } = await mock(t, ({ method }, response) =>
      method === "GET" ? json(response, []) : arrived.open(response),
    );
    const stop = new AbortController();
    const lists = Array.from({ length: 12 }, () => client.list({ signal: stop.signal }));
    assert.equal(getEventListeners(stop.signal, "abort").length, 1);
    await Promise.all(lists);
    assert.deepEqual(getEventListeners(stop.signal, "abort"), []);
    const call = box.exec("true", { signal: stop.signal });
    const closed = once(await arrived.passed, "close");
    stop.abort(new RangeError("enough"));
    await assert.rejects(call, RangeError);
    await closed;
    await assert.rejects(client.list({ signal: stop.signal }), RangeError);
  });

  test("is closed when a log or an archive is left", async (t) => {
    const closings: Promise<unknown>[] = [];
    const { box } = await mock(t, ({ url = "" }, response) => {
      if (url.endsWith("/web")) return json(response, { id: "1" });
      closings.push(once(response, "close"));
      if (url.includes("/logs")) send(response, { event: "output", stream: "stdout", text: "a" });
      else response.writeHead(200, { "content-type": "application/x-tar" }).write("part");
    });
    for await (const _ of box.logs({ follow: true })) break;
    for await (const _ of box.files.copyOut("/a")) break;
    assert.equal((await Promise.all(closings)).length, 2);
  });
});

test("an archive's trailer says why it broke off, and must come if it was announced", async (t) => {
  let trailers = {};
  const { box } = await mock(t, (_, response) => {
    response.writeHead(200, { "content-type": "application/x-tar", trailer: "sandbox-error" }).write("part");
    response.addTrailers(trailers);
    response.end();
  });
  await assert.rejects(collect(box.files.copyOut("/a")), { ...untouched, message: /trailer/ });
  trailers = { "sandbox-error": encodeURIComponent('{"kind": "runtime", "message": "é broke"}') };
  await assert.rejects(collect(box.files.copyOut("/a")), { name: "RuntimeError", message: "é broke" });
});

test("a call outlasts any number of silences while the server answers for its health", async (t) => {
  const arrived = gate<ServerResponse>();
  let probes = 0;
  const { box } = await mock(
    t,
    async ({ url }, response) => {
      if (url !== "/health") return arrived.open(response);
      json(response, { status: "ok" });
      // A call gives up after six ticks without an answer, and each tick asks at most once.
      if (++probes === 15) json(await arrived.passed, { phase: "stopped" });
    },
    { silenceTimeout: 300 },
  );
  assert.equal((await box.stop({ grace: "1h" })).phase, "stopped");
});

describe("making a sandbox", () => {
  test("is undone after an abort", async (t) => {
    const [creating, deleting] = [gate<ServerResponse>(), gate<string | undefined>()];
    const { client } = await mock(t, ({ method, url }, response) => {
      if (method === "POST") return creating.open(response);
      json(response, null);
      deleting.open(url);
    });
    const stop = new AbortController();
    const run = client.run({ name: "web", image: "a" }, { signal: stop.signal });
    const response = await creating.passed;
    stop.abort();
    await assert.rejects(run, { name: "AbortError" });
    json(response, { name: "web", id: "7" }, 201);
    assert.equal(await deleting.passed, "/v1/sandboxes/web?if_id=7");
  });

  test("is undone after a lost reply only if nobody else can have its name", async (t) => {
    const { client, requests } = await mock(t, (request, response) =>
      request.method === "POST" ? request.socket.destroy() : json(response, null),
    );
    await assert.rejects(client.run({ name: "web", image: "a" }), unknown);
    assert.equal(requests.length, 1);
    await assert.rejects(client.run({ image: "a" }), {
      ...unknown,
      message: /sandbox-\w+ may be left behind/,
    });
    assert.match(requests[2] ?? "", /^DELETE \/v1\/sandboxes\/sandbox-\w+$/);
  });

  test("for a block that fails reports a deletion that fails too", async (t) => {
    const { client } = await mock(t, (request, response) =>
      request.method === "POST" ? json(response, { name: "web", id: "1" }, 201) : request.socket.destroy(),
    );
    const failure = new Error("the block's own");
    const error = await client
      .withSandbox({ image: "a" }, () => Promise.reject(failure))
      .catch((error) => error);
    assert.deepEqual([error.errors[0], error.errors[1].kind], [failure, "unreachable"]);
  });
});

describe("a session", () => {
  test("that falls silent or is cut off fails after the output that came", async (t) => {
    const { box } = await mockSessions(t, (peer) => peer.send(Buffer.from("\x01early")), {
      silenceTimeout: 300,
    });
    const [process, connection] = await Promise.all([box.spawn("true"), box.dial(80)]);
    await assert.rejects(buffer(connection), unknown);
    await assert.rejects(process.wait(), { ...unknown, message: /no sign of life/ });
    assert.equal((await process.read())?.text, "early");
    await assert.rejects(process.read(), unknown);
    await assert.rejects(process.kill(), unknown);
  });

  test("sends less than 1 MiB ahead, so that a kill is read, and acknowledges only what was read", async (t) => {
    let [input, acknowledged] = [0, 0];
    const { box } = await mockSessions(t, (peer, say) => {
      for (let count = 0; count < 2; count++) peer.send(Buffer.alloc(1 + (512 << 10), 1));
      peer.on("message", (data, binary) => {
        const message = binary ? {} : JSON.parse(data.toString());
        if (binary) input += data.length;
        if (message.type === "ack") acknowledged += message.bytes;
        if (message.type === "kill") say({ type: "reply", id: message.id });
      });
    });
    await using process = await box.spawn("true", { stdin: true });
    process.stdin?.write(Buffer.alloc(8 << 20));
    await process.kill();
    await process.read();
    await process.kill();
    assert.ok(input > 0 && input < 1 << 20, `${input} bytes were sent`);
    assert.equal(acknowledged, 512 << 10);
  });
});

describe("what a later server sends", () => {
  test("has a class for each kind that is known, and the base class for any other", async (t) => {
    let error = {};
    const { box } = await mock(t, (_, response) => json(response, { error }, 418));
    const classes = Object.entries(library).filter(
      ([name]) => /Error$/.test(name) && name !== "SandboxError",
    );
    assert.equal(classes.length, 18);
    for (const [name, Class] of classes) {
      const kind = name
        .replace(/Error$/, "")
        .replace(/(?<=.)[A-Z]/g, "_$&")
        .toLowerCase();
      error = { kind, message: "why" };
      await assert.rejects(
        box.stop(),
        (thrown: SandboxError) => thrown.kind === kind && thrown.constructor === Class,
      );
    }
    error = {
      kind: "constructor",
      message: "why",
      outcome_unknown: true,
      subject: "gpu",
      reason: "hot",
      more: 1,
    };
    await assert.rejects(box.stop(), SandboxError);
    await assert.rejects(box.stop(), {
      name: "SandboxError",
      kind: "constructor",
      outcomeUnknown: true,
      retryable: false,
      subject: "gpu",
      reason: "hot",
    });
  });

  test("keeps its words and fields, and its other events are passed over", async (t) => {
    const phase: Phase = "hibernating";
    let pulled: unknown;
    const { client, box } = await mock(t, async (request, response) => {
      if (request.url?.endsWith("/web")) return json(response, { id: "1", phase, gpu: 1 });
      if (request.method === "POST") pulled = await readJson(request);
      const known = [
        { event: "output", stream: "stdout", text: "a" },
        { event: "progress", layer: "l", done: 1, total: 2 },
      ];
      send(
        response,
        { event: "novel" },
        { event: "output", stream: "audit", text: "b" },
        ...known,
        { event: "pulled", image: { id: "i" } },
        { event: "end" },
      );
    });
    assert.deepEqual(await box.status(), { id: "1", phase, gpu: 1 });
    assert.equal(await textOf(box.logs()), "a");
    const steps: number[] = [];
    const credentials = { username: "me", password: "secret" };
    assert.equal(
      (await client.images.pull("a", { credentials, onProgress: ({ done }) => steps.push(done) })).id,
      "i",
    );
    assert.deepEqual([steps, pulled], [[1], { image: "a", credentials }]);
  });

  test("in a session is passed over, and output may follow the exit", async (t) => {
    const closed = gate();
    const { box } = await mockSessions(t, (peer, say) => {
      peer.on("close", closed.open);
      say({ type: "novel" });
      peer.send(Buffer.from("\x09other"));
      say({ type: "exit", result: { code: 0 } });
      peer.send(Buffer.from("\x02late"));
      say({ type: "eof" });
    });
    assert.equal(await textOf(await box.spawn("true")), "late");
    await closed.passed;
  });
});
