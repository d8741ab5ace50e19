import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { createReadStream } from "node:fs";
import { Readable } from "node:stream";
import { buffer, text } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { after, before, describe, test } from "node:test";
import { inspect } from "node:util";
import {
  CommandNotFoundError,
  ConnectionRefusedError,
  InvalidInputError,
  type Sandbox,
} from "sandbox-driver";
import { client, collect, image, textOf } from "./support.js";

let box: Sandbox;
before(async () => {
  box = await client.run({ image });
});
after(() => box.delete());

/** Starts a server in the sandbox for one connection, and waits until it listens. */
async function listen(port: number, script: string): Promise<void> {
  await box.commands.start(["nc", "-l", "-p", String(port), "-e", "sh", "-c", script]);
  await box.exec(`until netstat -ltn | grep -q ':${port} '; do :; done`);
}

describe("exec", () => {
  test("gives both streams and the code, with its options applied", async () => {
    const options = { env: { WORD: "a b" }, workdir: "/tmp", user: "1000" };
    const output = await box.exec('echo "$WORD" $PWD $(id -u); echo é >&2; exit 3', options);
    const ending = { code: 3, signal: null, timed_out: false, truncated: false };
    assert.deepEqual(output, { ...ending, stdout: "a b /tmp 1000\n", stderr: "é\n" });
    assert.deepEqual(output.stderr_bytes, Buffer.from("é\n"));
    assert.equal((await box.exec(["echo", "$HOME; x"])).stdout, "$HOME; x\n");
  });

  // A stream goes through a session, and bytes in one request.
  for (const [way, wrap] of Object.entries({
    bytes: (bytes: Buffer) => bytes,
    "a stream": (bytes: Buffer) => Readable.from([bytes]),
  })) {
    test(`gives the same results with ${way} as input`, async () => {
      const input = Buffer.from([0xef, 0xbb, 0xbf, 0xff, 0, 0x61]);
      const output = await box.exec("cat; kill -9 $$", { input: wrap(input) });
      const ending = { code: 137, signal: 9, timed_out: false, truncated: false };
      assert.deepEqual(output, { ...ending, stdout: "\ufeff\ufffd\0a", stderr: "" });
      assert.deepEqual(output.stdout_bytes, input);
      assert.equal((await box.exec(["sleep", "3600"], { input: wrap(input), timeout: 50 })).timed_out, true);
      const failure = {
        name: "StartFailedError",
        subject: "program",
        reason: "not_found",
        outcomeUnknown: false,
      };
      await assert.rejects(box.exec(["absent"], { input: wrap(input) }), failure);
    });
  }

  test("takes input past the limit on JSON, and cuts output at 16 MiB", async () => {
    const input = randomBytes(33 << 20);
    const output = await box.exec("tee /proc/self/fd/2 | md5sum", { input });
    assert.equal(output.stdout, `${createHash("md5").update(input).digest("hex")}  -\n`);
    assert.ok(output.truncated && output.stderr_bytes.equals(input.subarray(0, 16 << 20)));
  });

  test("stops reading endless input when the command ends", async () => {
    const input = new Readable({ read: () => input.push("y\n".repeat(4096)) });
    const closed = new Promise((done) => input.on("close", done));
    assert.equal((await box.exec(["head", "-n", "1"], { input })).stdout, "y\n");
    await closed;
  });

  test("kills the command if its input fails, and never ends that as if it were whole", async () => {
    const failure = new Error("the source broke");
    async function* input() {
      yield "part";
      throw failure;
    }
    await assert.rejects(box.exec("cat; touch /tmp/whole", { input: input() }), failure);
    await assert.rejects(box.files.stat("/tmp/whole"), { kind: "path_not_found" });
  });

  test("fails with the error of an input that breaks before the command has started", async () => {
    const input = createReadStream("/no/such/file");
    await assert.rejects(box.exec(["cat"], { input }), { code: "ENOENT" });
  });

  test("kills the command if it is aborted while its input streams", async () => {
    await box.exec(["mkfifo", "/tmp/pid"]);
    const stop = new AbortController();
    const input = new Readable({ read() {} });
    const call = box.exec("echo $$ > /tmp/pid; cat; touch /tmp/whole", { input, signal: stop.signal });
    const pid = (await box.exec(["cat", "/tmp/pid"])).stdout.trim();
    stop.abort();
    await assert.rejects(call, { name: "AbortError" });
    await box.exec(`while [ -e /proc/${pid} ]; do :; done`);
    await assert.rejects(box.files.stat("/tmp/whole"), { kind: "path_not_found" });
  });

  test("names what is wrong with its arguments", async () => {
    await assert.rejects(box.exec([]), InvalidInputError);
    await assert.rejects(box.exec(7 as never), { kind: "invalid_input", message: /list of strings/ });
    await assert.rejects(box.exec("cat", { input: 7 as never }), {
      message: /input must be text, bytes or a stream/,
    });
    await assert.rejects(box.exec("true", { timeout: -1 }), { message: /timeout must be milliseconds/ });
    await assert.rejects(box.dial(0), { message: /port must be/ });
  });
});

describe("a process", () => {
  test("answers input as it comes, and a split character arrives whole", async () => {
    const cat = await box.spawn(["cat"], { stdin: true, env: { KEY: "hunter2" } });
    assert.doesNotMatch(inspect(cat, { depth: null, showHidden: true }), /hunter2/);
    cat.stdin?.write(Buffer.from([0x61, 0xc3]));
    assert.equal((await cat.read())?.text, "a");
    cat.stdin?.end(Buffer.from([0xa9, 0xc3]));
    assert.equal(await textOf(cat), "é\ufffd");
    assert.deepEqual(await cat.wait(), { code: 0, signal: null, timed_out: false });
    await cat.kill();
  });

  test("has a terminal that can be resized", async () => {
    const shell = await box.spawn("stty size; read line; stty size", {
      stdin: true,
      tty: { columns: 80, rows: 24 },
    });
    assert.match((await shell.read())?.text ?? "", /^24 80/);
    await assert.rejects(shell.resize({ columns: -1, rows: 1 }), InvalidInputError);
    await shell.resize({ columns: 100, rows: 50 });
    shell.stdin?.write("\n");
    assert.match(await textOf(shell), /50 100/);
  });

  test("takes signals, and outlives one that does not exist", async () => {
    const sleeper = await box.spawn(["sleep", "3600"]);
    await assert.rejects(sleeper.communicate("input"), { message: /stdin: true/ });
    await assert.rejects(sleeper.signal("SIGNOTHING"), InvalidInputError);
    await sleeper.signal("SIGTERM");
    assert.equal((await sleeper.wait()).signal, 15);
  });

  test("is killed by interrupt if it ignores the signal, and so are the children of one that obeys", async () => {
    const stubborn = await box.spawn("trap '' TERM; echo ready; sleep 3600");
    await stubborn.read();
    await stubborn.interrupt("SIGTERM", 10);
    assert.equal((await stubborn.wait()).signal, 9);
    const parent = await box.spawn("setsid sh -c 'echo $$; exec sleep 3600' & wait");
    const child = (await parent.read())?.text.trim();
    await parent.interrupt("SIGTERM", "1h");
    await assert.rejects(box.files.stat(`/proc/${child}`), { kind: "path_not_found" });
  });

  test("can be killed while both directions are full, and has little buffered", async () => {
    const flood = await box.spawn(["yes"], { stdin: true });
    flood.stdin?.write(Buffer.alloc(32 << 20));
    await flood.read();
    await flood.kill();
    assert.equal((await flood.wait()).signal, 9);
    assert.ok((await textOf(flood)).length < 8 << 20);
  });

  test("loses its input and goes on when its loop is left", async () => {
    await box.exec(["mkfifo", "/tmp/left"]);
    const left = await box.spawn("echo first; cat; echo went on > /tmp/left", { stdin: true });
    for await (const _ of left) break;
    await assert.rejects(left.wait(), { message: /has been closed/ });
    assert.equal((await box.exec(["cat", "/tmp/left"])).stdout, "went on\n");
  });

  test("fails with the reason of an abort", async () => {
    const stop = new AbortController();
    const reading = collect(await box.spawn(["cat"], { stdin: true, signal: stop.signal }));
    stop.abort(new RangeError("enough"));
    await assert.rejects(reading, RangeError);
  });

  test("that is detached can be listed, followed and removed", async () => {
    const { id } = await box.commands.start("echo early; sleep 3600");
    assert.ok((await box.commands.list()).some((command) => command.id === id));
    await using job = await box.commands.attach(id);
    assert.equal(job.detached?.id, id);
    assert.equal((await job.read())?.text, "early\n");
    await box.commands.remove(id);
    assert.equal((await job.wait()).signal, 9);
    await assert.rejects(box.commands.attach(id), CommandNotFoundError);
  });
});

describe("a connection", () => {
  test("carries more than its windows both ways", async () => {
    await listen(7001, "cat");
    const sent = randomBytes(5 << 20);
    const connection = await box.dial(7001);
    const closed = once(connection, "close");
    connection.end(sent);
    assert.ok((await buffer(connection)).equals(sent));
    await closed;
  });

  test("ends each direction apart from the other", async () => {
    await listen(7002, "wc -c");
    const connection = await box.dial(7002);
    await pipeline(Readable.from(["abc", "de"]), connection);
    assert.equal(await text(connection), "5\n");
  });

  test("fails with a typed error where nothing listens", async () => {
    await assert.rejects(box.dial(7003), ConnectionRefusedError);
  });
});
