import assert from "node:assert/strict";
import { describe, test } from "node:test";
import {
  AlreadyExistsError,
  ConflictError,
  ImageNotFoundError,
  InvalidInputError,
  NotFoundError,
  StartFailedError,
  TimeoutError,
  WrongPhaseError,
} from "sandbox-driver";
import { client, collect, image, running, textOf, unique, until } from "./support.js";

describe("a sandbox's life", { concurrency: 3 }, () => {
  test("each call moves it, and its history says why each run ended", async (t) => {
    const box = await client.create({ image });
    t.after(() => box.delete());
    assert.equal((await box.status()).phase, "created");
    const firstExit = box.waitExit();
    await box.start();
    assert.equal((await box.waitReady({ timeout: "1m" })).run, 1);
    assert.equal((await box.pause()).phase, "paused");
    assert.equal((await box.resume()).phase, "running");
    assert.ok(Number((await box.stats()).pids) >= 1);
    assert.equal((await box.stop({ grace: 0, reason: "done & dusted" })).phase, "stopped");
    assert.equal((await firstExit).reason, "done & dusted");
    await assert.rejects(box.waitReady(), { name: "WrongPhaseError", message: /is stopped \(requested\)/ });
    await assert.rejects(box.exec("true"), WrongPhaseError);
    await assert.rejects(box.recover({ if_revision: 1 }), ConflictError);
    assert.equal((await box.recover()).run, 2);
    assert.equal((await box.restart({ grace: "0s" })).run, 3);
    await box.kill("SIGKILL", { reason: "enough" });
    assert.equal((await box.waitExit()).cause, "requested");
    assert.deepEqual(
      (await box.history()).map((exit) => exit.operation),
      ["stop", "restart", "kill"],
    );
  });

  test("leaving a block deletes it, and passes the block's result or error on", async () => {
    let name: string;
    {
      await using box = await client.create({ image });
      name = box.name;
      assert.equal((await client.get(name)).id, box.id);
    }
    await assert.rejects(client.status(name), NotFoundError);
    await assert.rejects(
      client.status(await client.withSandbox({ image }, (box) => box.name)),
      NotFoundError,
    );
    const failure = new Error("the block's own");
    await assert.rejects(
      client.withSandbox({ image, name }, () => Promise.reject(failure)),
      failure,
    );
    assert.equal(await client.delete(name), null);
  });

  test("a handle never reaches a later sandbox of its name", async (t) => {
    const name = unique("reused");
    const old = await client.create({ image, name });
    await assert.rejects(client.create({ image, name }), AlreadyExistsError);
    assert.equal((await client.delete(name))?.id, old.id);
    const { revision } = await (await running(t, { name })).waitReady();
    const calls = [
      () => old.status(),
      () => old.history(),
      () => old.spec(),
      () => old.stats(),
      () => collect(old.logs()),
      () => old.start(),
      () => old.stop(),
      () => old.restart(),
      () => old.kill(),
      () => old.pause(),
      () => old.resume(),
      () => old.recover(),
      () => old.label({ set: { a: "b" } }),
      () => old.renew({ ttl: "1h" }),
      () => old.replace({ image }),
      () => old.snapshot("never:made"),
      () => old.exec("true"),
      () => old.spawn("true"),
      () => old.dial(80),
      () => old.commands.start("true"),
      () => old.commands.list(),
      () => old.commands.attach("1"),
      () => old.commands.remove("1"),
      () => old.files.read("/etc/passwd"),
      () => old.files.write("/a", ""),
      () => old.files.stat("/"),
      () => old.files.list("/"),
      () => old.files.remove("/etc/passwd"),
      () => old.files.copyIn("/", ""),
      () => collect(old.files.copyOut("/etc")),
    ];
    for (const call of calls)
      await assert.rejects(call, { kind: "conflict", retryable: false }, String(call));
    await assert.rejects(old.waitExit(), NotFoundError);
    assert.deepEqual(await collect(old.watch()), [{ event: "deleted", name, id: old.id }]);
    assert.equal(await old.delete(), null);
    assert.equal((await client.status(name)).revision, revision);
  });

  test("one that cannot be made is a typed error, and leaves nothing", async () => {
    const labels = { test: unique("failed") };
    await assert.rejects(client.run({ image: "absent:1", pull: "never", labels }), ImageNotFoundError);
    await assert.rejects(client.run({ image, entrypoint: ["/absent"], labels }), StartFailedError);
    // @ts-expect-error: a key that the spec lacks
    await assert.rejects(client.run({ image, labels, memroy: "64Mi" }), {
      kind: "invalid_input",
      message: /memroy/,
    });
    // @ts-expect-error: a word that the spec lacks
    await assert.rejects(client.run({ image, labels, restart: "alwys" }), InvalidInputError);
    assert.deepEqual(await client.list({ selector: `test=${labels.test}` }), []);
  });

  test("labels and selectors pick sandboxes, and a watch follows them", async (t) => {
    const team = unique("team");
    const selector = `team in (${team}, other-${team})`;
    const [kept, doomed] = await Promise.all([
      running(t, { labels: { team } }),
      running(t, { labels: { team } }),
    ]);
    const events = client.watch({ selector });
    t.after(() => events.return());
    const first = await until(events, ({ event }) => event === "synced");
    assert.deepEqual(new Set(first.flatMap(({ status }) => status?.id ?? [])), new Set([kept.id, doomed.id]));
    assert.deepEqual((await kept.label({ set: { tier: "gold" }, remove: ["team"] })).labels, {
      tier: "gold",
    });
    const unselected = (await until(events, ({ event }) => event === "unselected")).at(-1);
    assert.deepEqual(unselected, { event: "unselected", name: kept.name, id: kept.id });
    await assert.rejects(client.deleteSelected(" "), InvalidInputError);
    assert.deepEqual(
      (await client.deleteSelected(selector)).map(({ id }) => id),
      [doomed.id],
    );
    const deleted = (await until(events, ({ event }) => event === "deleted")).at(-1);
    assert.deepEqual(deleted, { event: "deleted", name: doomed.name, id: doomed.id });
    assert.ok(Date.parse((await kept.renew({ ttl: 3_600_000 })).expires_at ?? "") > Date.now());
    await assert.rejects(kept.waitExit({ timeout: 1 }), TimeoutError);
    // @ts-expect-error: an option that the call lacks
    await assert.rejects(kept.stop({ garce: 0 }), { kind: "invalid_input", message: /garce/ });
  });

  test("replace keeps its id and volumes", async (t) => {
    const volume = unique("data");
    const box = await running(t, { volumes: [`${volume}:/data`] });
    await box.files.write("/data/kept", "kept");
    const status = await box.replace(
      { image, volumes: [`${volume}:/data`], env: { V: "2" } },
      { grace: 0, ready_timeout: "1m" },
    );
    assert.equal(status.id, box.id);
    assert.deepEqual((await box.spec()).containers[0]?.env, { V: "2" });
    assert.equal((await box.exec("cat /data/kept; echo $V")).stdout, "kept2\n");
    assert.notEqual(await client.volume(volume), null);
    await box.delete({ volumes: true });
    assert.equal(await client.volume(volume), null);
  });

  test("logs have both streams, exact bytes and times, and can be followed", async (t) => {
    // The workload stays, since its end could take the guest away before the command below is answered.
    const script = "echo one; echo two >&2; mkfifo /go; cat /go; printf '\\377\\n'; exec sleep 3600";
    const box = await running(t, { command: ["sh", "-c", script] });
    const log = box.logs({ follow: true });
    const followed = await until(log, ({ text }) => text.includes("one"));
    await box.exec("until [ -p /go ]; do :; done; echo three > /go");
    followed.push(...(await until(log, ({ data }) => data.includes(0xff))));
    await box.stop({ grace: 0 });
    followed.push(...(await collect(log)));
    const printed = followed.filter(({ stream }) => stream === "stdout").map(({ text }) => text);
    assert.equal(printed.join(""), "one\nthree\n\ufffd\n");
    const all = await collect(box.logs({ timestamps: true, since: new Date(0) }));
    for (const pieces of [followed, all]) {
      const bytes = (stream: string) =>
        Buffer.concat(pieces.filter((piece) => piece.stream === stream).map(({ data }) => data));
      assert.deepEqual(bytes("stdout"), Buffer.from("one\nthree\n\xff\n", "latin1"));
      assert.equal(bytes("stderr").toString(), "two\n");
    }
    assert.ok(all.every(({ time }) => Date.parse(time ?? "") > 0));
    assert.equal((await textOf(box.logs({ tail: 1 }))).split("\n").length, 2);
  });

  test("a snapshot is an image that can be listed, run and removed", async (t) => {
    const name = `example.test/${unique("snapshot")}:1`;
    const box = await running(t);
    await box.files.write("/note", "saved");
    const { id } = await box.snapshot(name);
    assert.equal((await client.images.inspect(name)).id, id);
    assert.ok((await client.images.list()).some(({ names }) => names.includes(name)));
    assert.equal(await client.withSandbox({ image: name }, (copy) => copy.files.readText("/note")), "saved");
    await client.images.remove(name);
    await assert.rejects(client.images.inspect(name), ImageNotFoundError);
  });

  test("the server describes itself", async () => {
    await client.health();
    assert.ok((await client.info()).capabilities.includes("guest"));
    assert.match(await client.metrics(), /^# TYPE /m);
    assert.ok((await client.gc({ dry_run: true })).every(({ removed }) => !removed));
    assert.deepEqual(await client.adopt(), []);
  });
});
