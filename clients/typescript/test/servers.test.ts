import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, type TestContext, test } from "node:test";
import { setImmediate } from "node:timers/promises";
import { Client, NotFoundError, PermissionDeniedError, type WatchEvent } from "sandbox-driver";
import { client, collect, folder, image, running, serve, textOf, unique, until, withEnv } from "./support.js";

const token = "first-0123456789abcdef0123456789abcdef";
const isSynced = ({ event }: WatchEvent) => event === "synced";

function tokenFile(t: TestContext, content: string): string {
  const path = join(folder(t), "tokens");
  writeFileSync(path, content, { mode: 0o600 });
  return path;
}

/** A signal stops each thread in its own time. One that ends meanwhile has no file. */
function isStopped(pid: number | undefined): boolean {
  const state = (thread: string) => readFileSync(`/proc/${pid}/task/${thread}/stat`, "utf8");
  const threads = readdirSync(`/proc/${pid}/task`);
  try {
    return threads.every((thread) => state(thread).includes(") T "));
  } catch {
    return false;
  }
}

describe("a server of the test's own", { concurrency: 2 }, () => {
  test("is reached over TLS only with its authority", async (t) => {
    const here = folder(t);
    const [cert, key] = [join(here, "cert.pem"), join(here, "key.pem")];
    const request =
      "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1";
    execFileSync("openssl", [...request.split(" "), "-keyout", key, "-out", cert], { stdio: "pipe" });
    const options = ["--token-file", tokenFile(t, token), "--tls-cert", cert, "--tls-key", key];
    const [{ url }, made] = await Promise.all([serve(t, "--listen", "127.0.0.1:0", ...options), running(t)]);
    assert.match(url, /^https:/);
    const box = withEnv({ SANDBOX_CA_FILE: cert }, () => new Client({ url, token })).sandbox(made);
    assert.equal((await box.exec("echo call")).stdout, "call\n");
    assert.equal(await textOf(await box.spawn("echo session")), "session\n");
    const wary = new Client({ url, token }).sandbox(made);
    const refused = { kind: "unreachable", outcomeUnknown: false, message: /certificate/ };
    await assert.rejects(wary.stop(), refused);
    await assert.rejects(wary.spawn("true"), refused);
  });

  test("keeps tenants apart, and refuses a wrong token", async (t) => {
    const other = token.replace("first", "other");
    const { url } = await serve(
      t,
      "--listen",
      "127.0.0.1:0",
      "--token-file",
      tokenFile(t, `${token} ann\n${other} bob\n`),
    );
    await using box = await new Client({ url, token }).create({ image });
    await assert.rejects(new Client({ url, token: other }).status(box.name), NotFoundError);
    const stranger = new Client({ url, token: "wrong" });
    await assert.rejects(stranger.list(), PermissionDeniedError);
    await assert.rejects(stranger.watch().next(), PermissionDeniedError);
    await assert.rejects(stranger.sandbox(box).spawn("true"), PermissionDeniedError);
  });

  test("that is killed loses the calls in flight, and a watch catches up with the next", async (t) => {
    const socket = `unix://${join(folder(t), "s")}`;
    const labels = { team: unique("team") };
    const made = () => running(t, { labels });
    const [first, killed, deleted, relabelled] = await Promise.all([
      serve(t, "--listen", socket),
      made(),
      made(),
      made(),
    ]);
    const front = new Client({ url: first.url, token: "" });
    const events = front.watch({ selector: `team=${labels.team}` });
    t.after(() => events.return());
    await until(events, isSynced);

    const box = front.sandbox(killed);
    await box.exec(["mkfifo", "/arrived"]);
    const process = await box.spawn(["sleep", "3600"]);
    const lost = { kind: "unreachable", outcomeUnknown: true };
    const inFlight = [
      assert.rejects(box.exec("echo > /arrived; sleep 3600"), lost),
      assert.rejects(collect(process), lost),
    ];
    await killed.exec(["cat", "/arrived"]);
    await first.kill();
    await Promise.all(inFlight);
    await until(events, ({ event }) => event === "blind");
    await assert.rejects(box.status(), { kind: "unreachable", outcomeUnknown: false });

    await Promise.all([
      killed.kill().then(() => killed.waitExit()),
      deleted.delete(),
      relabelled.label({ remove: ["team"] }),
    ]);
    await serve(t, "--listen", socket);
    const changes = (await until(events, isSynced)).flatMap((event) => {
      if (event.status) return `${event.status.exit?.cause} ${event.status.id}`;
      return "id" in event ? `${event.event} ${event.id}` : [];
    });
    assert.deepEqual(
      new Set(changes),
      new Set([`requested ${killed.id}`, `deleted ${deleted.id}`, `unselected ${relabelled.id}`]),
    );
  });

  test("that is frozen holds no call for ever", async (t) => {
    const server = await serve(t, "--listen", `unix://${join(folder(t), "s")}`);
    await using made = await client.create({ image });
    server.process.kill("SIGSTOP");
    while (!isStopped(server.process.pid)) await setImmediate();
    const box = new Client({ url: server.url, token: "", silenceTimeout: 200 }).sandbox(made);
    const silent = { kind: "unreachable", message: /no sign of life/ };
    await Promise.all([
      assert.rejects(box.stop(), { ...silent, outcomeUnknown: true }),
      assert.rejects(box.files.write("/a", Buffer.alloc(8 << 20)), { ...silent, outcomeUnknown: true }),
      assert.rejects(box.status(), { ...silent, outcomeUnknown: false }),
      assert.rejects(box.spawn("true"), { ...silent, outcomeUnknown: false }),
      assert.rejects(box.watch().next(), silent),
    ]);
  });
});
