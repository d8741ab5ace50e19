import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { inspect } from "node:util";
import { Client, type ClientOptions, InvalidInputError } from "sandbox-driver";
import { json, mock } from "./mock.js";
import { folder, withEnv } from "./support.js";

test("the server is SANDBOX_RUNTIME if that is one, and else the state folder's socket", () => {
  const unset = { SANDBOX_RUNTIME: undefined, SANDBOX_STATE: undefined, XDG_STATE_HOME: undefined };
  const found = (variables: Record<string, string>) =>
    withEnv({ ...unset, ...variables }, () => new Client().url);
  assert.equal(found({ SANDBOX_RUNTIME: "https://example.test/a/b/" }), "https://example.test/a/b");
  assert.equal(found({ SANDBOX_RUNTIME: "http+unix:///a%20b/s" }), "http+unix:///a%20b/s");
  assert.equal(
    found({ SANDBOX_RUNTIME: "docker", SANDBOX_STATE: "/s", XDG_STATE_HOME: "/x" }),
    "http+unix:///s/server.sock",
  );
  assert.equal(
    found({ SANDBOX_STATE: "", XDG_STATE_HOME: "/x" }),
    "http+unix:///x/sandbox-driver/server.sock",
  );
  assert.equal(
    decodeURIComponent(found({})),
    `http+unix://${join(homedir(), ".local/state/sandbox-driver/server.sock")}`,
  );
});

test("wrong settings are refused by name, and their secrets are not repeated", (t) => {
  const notPem = join(folder(t), "ca");
  writeFileSync(notPem, "hunter2");
  const cases: [ClientOptions, RegExp][] = [
    [{ url: "http://me:hunter2@example.test" }, /has a login/],
    [{ url: "http://me:hunter2@[" }, /not a valid URL/],
    [{ url: "http://example.test/?token=hunter2" }, /no query/],
    [{ url: "docker" }, /must start with http/],
    [{ url: "http+unix://relative/path" }, /absolute/],
    [{ url: "http+unix:///%zz" }, /percent-encoded/],
    [{ url: `http+unix:///${"a".repeat(107)}` }, /longer than 107 bytes/],
    [{ token: "hunter2\nmore" }, /token must be printable/],
    [{ url: "https://example.test", caFile: `${notPem}-absent` }, /cannot read the CA file/],
    [{ url: "https://example.test", caFile: notPem }, /no PEM certificate/],
    [{ silenceTimeout: "soon" }, /silenceTimeout must be/],
    [{ silenceTimeout: "30d" }, /longer than 24 days/],
    [{ apiKey: "hunter2" } as never, /no option apiKey/],
    ["http://example.test" as never, /must be an object/],
  ];
  for (const [options, expected] of cases) {
    const check = (error: Error) =>
      error instanceof InvalidInputError &&
      expected.test(error.message) &&
      !inspect(error).includes("hunter2");
    assert.throws(() => new Client(options), check, String(expected));
  }
});

test("the token is trimmed and sent, and shows nowhere else", async (t) => {
  const logins: unknown[] = [];
  const { url } = await mock(t, (request) => {
    logins.push(request.headers.authorization);
    request.socket.end("not HTTP\r\n\r\n");
  });
  const client = withEnv({ SANDBOX_TOKEN: " hunter2\n" }, () => new Client({ url }));
  const box = client.sandbox({ name: "web", id: "1" });
  const errors = [await box.stop().catch((error) => error), await box.dial(80).catch((error) => error)];
  assert.deepEqual(logins, ["Bearer hunter2", "Bearer hunter2"]);
  const shown =
    inspect([client, box, errors], { depth: null, showHidden: true }) + JSON.stringify([client, box, errors]);
  assert.doesNotMatch(shown, /hunter2/);
});

test("a name stays one part of one route, below the URL's prefix", async (t) => {
  const { url, requests } = await mock(t, (_, response) => json(response, null));
  const client = new Client({ url: `${url}/pre%20fix/`, token: "" });
  const box = client.sandbox({ name: "web", id: "1&x" });
  for (const name of ["", ".", "..", "a/b", "a\\b", "\ud800", undefined as never]) {
    for (const call of [
      () => client.delete(name),
      () => client.volume(name),
      () => box.commands.remove(name),
      () => box.commands.attach(name),
    ]) {
      await assert.rejects(call, InvalidInputError);
    }
  }
  assert.throws(() => client.sandbox({ name: "web" } as never), /needs its sandbox's id/);
  await client.delete("a?b#c");
  await client.delete("%2e%2e");
  await assert.rejects(box.commands.attach("%2e%2e"), { kind: "unreachable" });
  assert.deepEqual(requests, [
    "DELETE /pre%20fix/v1/sandboxes/a%3Fb%23c",
    "DELETE /pre%20fix/v1/sandboxes/%252e%252e",
    "GET /pre%20fix/v1/sandboxes/web/commands/%252e%252e/attach?if_id=1%26x&window=1048576",
  ]);
});
