import assert from "node:assert/strict";
import { once } from "node:events";
import type { ServerResponse } from "node:http";
import { describe, type TestContext, test } from "node:test";
import { type ClientOptions, NotFoundError, PermissionDeniedError, type WatchEvent } from "sandbox-driver";
import { json, mock, send, statusEvent } from "./mock.js";
import { collect, gate, until } from "./support.js";

const synced = { event: "synced" };
const isSynced = ({ event }: WatchEvent) => event === "synced";

function brief(event: WatchEvent): string {
  if (event.event === "status") return `${event.status.name} ${event.status.id} @${event.status.revision}`;
  return "id" in event ? `${event.event} ${event.name} ${event.id}` : event.event;
}

/** A server that answers each request with the next step. */
function script(t: TestContext, steps: ((response: ServerResponse) => void)[], options?: ClientOptions) {
  return mock(
    t,
    ({ url }, response) => (url === "/health" ? json(response, {}) : steps.shift()?.(response)),
    options,
  );
}

describe("a watch", { concurrency: true }, () => {
  test("says once that it is blind, and then gives only what has changed", async (t) => {
    const before = ["same", "changed", "gone", "reborn"].map((name) => statusEvent(name, name, 5));
    const after = [
      statusEvent("same", "same", 5),
      statusEvent("changed", "changed", 6),
      statusEvent("reborn", "new", 1),
    ];
    const { client } = await script(t, [
      (response) => send(response, ...before, { event: "novel" }, synced).end(),
      (response) => response.writeHead(404).end(),
      (response) => send(response, ...after.slice(0, 1)).end(),
      (response) => send(response, ...after, synced),
    ]);
    const events = client.watch();
    assert.equal((await until(events, isSynced)).length, 5);
    const expected = [
      "blind",
      "changed changed @6",
      "deleted reborn reborn",
      "reborn new @1",
      "deleted gone gone",
      "synced",
    ];
    assert.deepEqual((await until(events, isSynced)).map(brief), expected);
    await events.return();
  });

  test("gives a change that keeps its revision, also after a lost connection", async (t) => {
    const [running, unknown] = [statusEvent("web", "1", 5), statusEvent("web", "1", 5, { phase: "unknown" })];
    const { client } = await script(t, [
      (response) => send(response, running, unknown).end(),
      (response) => send(response, running, synced),
    ]);
    const events = client.watch();
    const seen = (await until(events, isSynced)).map((event) => event.status?.phase ?? event.event);
    await events.return();
    assert.deepEqual(seen, ["running", "unknown", "blind", "running", "synced"]);
  });

  test("under a selector asks whether a missing sandbox is gone, and never guesses", async (t) => {
    const { client } = await script(t, [
      (response) => send(response, statusEvent("a", "1", 1), statusEvent("b", "2", 1), synced).end(),
      (response) => send(response, synced),
      (response) => json(response, { id: "1" }),
      (response) => response.writeHead(404).end(),
      (response) => send(response, synced),
      (response) => json(response, { error: { kind: "not_found", message: "no b" } }, 404),
    ]);
    const events = client.watch({ selector: "team=a" });
    await until(events, isSynced);
    assert.deepEqual((await until(events, isSynced)).map(brief), [
      "blind",
      "unselected a 1",
      "deleted b 2",
      "synced",
    ]);
    await events.return();
  });

  test("is blind while the server's own is, and takes nothing for deleted after that", async (t) => {
    const error = { event: "error", error: { kind: "store", message: "no disk" } };
    const { client } = await script(t, [
      (response) => send(response, statusEvent("a", "1", 1), synced, error, error, synced),
    ]);
    const events = client.watch();
    await until(events, isSynced);
    const [blind, ...rest] = await until(events, isSynced);
    assert.deepEqual([blind?.event === "blind" && blind.error.kind, rest], ["store", [synced]]);
    await events.return();
  });

  test("takes silence for a lost connection, and ends when it is refused", async (t) => {
    const { client } = await script(
      t,
      [(response) => send(response, synced), (response) => response.writeHead(401).end()],
      { silenceTimeout: 300 },
    );
    const events = client.watch();
    const blind = (await until(events, ({ event }) => event === "blind")).at(-1);
    assert.match(blind?.event === "blind" ? blind.error.message : "", /no sign of life/);
    await assert.rejects(events.next(), PermissionDeniedError);
  });

  test("closes its connection when it is left or aborted", async (t) => {
    const closings: Promise<unknown>[] = [];
    const { client } = await mock(t, (_, response) => closings.push(once(send(response, synced), "close")));
    for await (const _ of client.watch()) break;
    const stop = new AbortController();
    const events = client.watch({ signal: stop.signal });
    await events.next();
    const waiting = events.next();
    stop.abort(new RangeError("enough"));
    await assert.rejects(waiting, RangeError);
    assert.equal((await Promise.all(closings)).length, 2);
  });

  test("can be aborted while it is blind", async (t) => {
    const { client, requests } = await mock(t, (_, response) => send(response, synced).end());
    const stop = new AbortController();
    const events = client.watch({ signal: stop.signal });
    await until(events, ({ event }) => event === "blind");
    stop.abort(new RangeError("enough"));
    await assert.rejects(events.next(), RangeError);
    assert.equal(requests.length, 1);
  });

  test("of a handle ends when its sandbox is deleted", async (t) => {
    const deleted = { event: "deleted", name: "web", id: "1" };
    const { box } = await mock(t, (_, response) =>
      send(response, statusEvent("web", "1", 1), synced, deleted, statusEvent("web", "2", 1)),
    );
    assert.deepEqual((await collect(box.watch())).map(brief), ["web 1 @1", "synced", "deleted web 1"]);
    await assert.rejects(
      box.waitFor(() => false),
      NotFoundError,
    );
  });
});

describe("waiting", () => {
  test("for readiness fails at once only if nothing will bring the sandbox back", async (t) => {
    const exited = (cause: string, code: number) => ({ phase: "exited", exit: { cause, code } });
    const cases: [object, boolean][] = [
      [{ restart: "never", ...exited("exited", 1) }, false],
      [{ restart: "never", ...exited("exited", 1), operation: { kind: "restart" } }, true],
      [{ restart: "on-interruption", ...exited("exited", 1) }, false],
      [{ restart: "on-interruption", ...exited("host_restart", 137) }, true],
      [{ restart: "on-interruption", phase: "stopped" }, false],
      [{ restart: "on-interruption", phase: "stopped", backoff: {} }, true],
      [{ restart: "on-failure", ...exited("oom_killed", 137) }, true],
      [{ restart: "on-failure", ...exited("exited", 0) }, false],
      [{ restart: "on-failure", ...exited("external_request", 137) }, false],
      [{ restart: "on-failure", phase: "gone" }, false],
      [{ restart: "always", phase: "gone" }, true],
      [{ restart: "always", ...exited("requested", 137) }, false],
      [{ restart: "always", phase: "stopped", desired: "stopped" }, false],
      [{ restart: "on-tuesdays", ...exited("exited", 1) }, true],
      [{ restart: "never", phase: "unknown" }, true],
    ];
    for (const [status, comesBack] of cases) {
      const events = [
        statusEvent("web", "1", 1, { desired: "running", ...status }),
        statusEvent("web", "1", 2, { ready: true }),
      ];
      const { box } = await mock(t, (_, response) => send(response, ...events));
      const outcome = await box.waitReady().then(
        () => "ready",
        (error) => error.kind,
      );
      assert.equal(outcome, comesBack ? "ready" : "wrong_phase", JSON.stringify(status));
    }
  });

  test("for an exit finds it in the history if several runs have passed unseen", async (t) => {
    const { box } = await script(t, [
      (response) =>
        send(
          response,
          statusEvent("web", "1", 1, { run: 2 }),
          statusEvent("web", "1", 9, { run: 4, last_exit: { run: 3 } }),
        ),
      (response) => json(response, [{ run: 1 }, { run: 2, cause: "oom_killed" }, { run: 3 }]),
      (response) => json(response, { id: "1" }),
    ]);
    assert.equal((await box.waitExit()).cause, "oom_killed");
  });

  test("that times out says what it last saw, and that it was blind", async (t) => {
    const retried = gate();
    const { box } = await script(t, [
      (response) =>
        send(
          response,
          statusEvent("web", "1", 1, { conditions: [{ message: "its probe fails" }] }),
          synced,
        ).end(),
      () => retried.open(),
    ]);
    const timers = t.mock.method(globalThis, "setTimeout");
    const waiting = box.waitReady({ timeout: "1h30m" });
    await retried.passed;
    const giveUp = timers.mock.calls.find((call) => call.arguments[1] === 5_400_000)?.arguments[0];
    assert.ok(giveUp);
    giveUp();
    await assert.rejects(waiting, {
      name: "TimeoutError",
      message: /it is running; its probe fails; the watch fails: .*cut off/,
    });
  });
});
