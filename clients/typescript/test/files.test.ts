import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { createHash, randomBytes } from "node:crypto";
import { createReadStream, createWriteStream, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";
import { after, before, describe, test } from "node:test";
import { inspect } from "node:util";
import {
  InvalidInputError,
  IsADirectoryError,
  PathNotFoundError,
  PermissionDeniedError,
  type Sandbox,
  type Spec,
} from "sandbox-driver";
import { client, collect, folder, image, unique } from "./support.js";

let box: Sandbox;
before(async () => {
  box = await client.run({ image });
});
after(() => box.delete());

describe("files", () => {
  test("keep their bytes, their mode and any name", async () => {
    const name = "a b+c&path=%2F?#é";
    const content = randomBytes(3 << 20);
    await box.files.write(`/work/${name}`, content, { mode: 0o640 });
    assert.ok((await box.files.read(`/work/${name}`)).equals(content));
    const listed = await box.files.list("/work");
    assert.deepEqual(
      listed.map(({ name, kind, size, mode }) => [name, kind, size, mode]),
      [[name, "file", 3 << 20, 0o640]],
    );
    await assert.rejects(box.files.read(`/work/${name}`, { max_size: "1Mi" }), { reason: "too_large" });
    await assert.rejects(box.files.read(`/work/${name}`, { user: "1000" }), PermissionDeniedError);
    await assert.rejects(box.files.read("/work"), IsADirectoryError);
    await assert.rejects(box.files.remove("/work"), { subject: "path", reason: "not_empty" });
    await box.files.remove("/work", { recursive: true });
    await assert.rejects(box.files.stat("/work"), PathNotFoundError);
  });

  test("may be empty, streamed or behind a link", async () => {
    await box.files.write("/tmp/empty", "");
    assert.equal(await box.files.readText("/tmp/empty"), "");
    await box.files.write("/tmp/streamed", Readable.from(["a", "", Buffer.from("é")]));
    await box.exec(["ln", "-s", "streamed", "/tmp/link"]);
    assert.equal(await box.files.readText("/tmp/link"), "aé");
    assert.equal((await box.files.stat("/tmp/link")).target, "streamed");
    assert.equal((await box.files.stat("/tmp/link", { follow_link: true })).size, 3);
  });

  test("are not written from a stream that fails", async () => {
    const failure = new Error("the source broke");
    async function* content() {
      yield Buffer.alloc(1 << 20);
      throw failure;
    }
    await assert.rejects(box.files.write("/tmp/partial", content()), failure);
    await assert.rejects(box.files.stat("/tmp/partial"), PathNotFoundError);
  });
});

describe("archives", () => {
  test("stream in and out", async (t) => {
    const here = folder(t);
    const content = randomBytes(4 << 20);
    writeFileSync(join(here, "blob"), content);
    execFileSync("tar", ["-cf", "in.tar", "blob"], { cwd: here });
    await box.files.copyIn("/tmp", createReadStream(join(here, "in.tar")));
    await pipeline(box.files.copyOut("/tmp/blob"), createWriteStream(join(here, "out.tar")));
    assert.ok(
      execFileSync("tar", ["-xOf", "out.tar", "blob"], { cwd: here, maxBuffer: 8 << 20 }).equals(content),
    );
  });

  test("that are refused give the server's error, however much is left to send", async () => {
    const endless = new Readable({ read: () => endless.push(Buffer.alloc(64 << 10)) });
    const closed = new Promise((done) => endless.on("close", done));
    await assert.rejects(box.files.copyIn("/absent", endless), PathNotFoundError);
    await closed;
    await assert.rejects(box.files.copyIn("/absent", Buffer.alloc(24 << 20)), PathNotFoundError);
    await assert.rejects(collect(box.files.copyOut("/absent")), PathNotFoundError);
  });

  test("of images are loaded", async (t) => {
    const here = folder(t);
    const name = `example.test/${unique("loaded")}:1`;
    writeFileSync(join(here, "note"), name);
    execFileSync("tar", ["-cf", "layer.tar", "note"], { cwd: here });
    const digest = (file: string) =>
      `sha256:${createHash("sha256")
        .update(readFileSync(join(here, file)))
        .digest("hex")}`;
    const rootfs = { type: "layers", diff_ids: [digest("layer.tar")] };
    const architecture = process.arch === "x64" ? "amd64" : process.arch;
    writeFileSync(
      join(here, "config.json"),
      JSON.stringify({ architecture, os: "linux", config: { Cmd: ["/note"] }, rootfs }),
    );
    writeFileSync(
      join(here, "manifest.json"),
      JSON.stringify([{ Config: "config.json", RepoTags: [name], Layers: ["layer.tar"] }]),
    );
    execFileSync("tar", ["-cf", "image.tar", "manifest.json", "config.json", "layer.tar"], { cwd: here });
    assert.deepEqual(await client.images.load(createReadStream(join(here, "image.tar"))), [name]);
    assert.deepEqual((await client.images.inspect(name)).command, ["/note"]);
    await client.images.remove(name);
  });
});

describe("a spec's files on this machine", () => {
  test("are read by the client, and the caller's spec is not changed", async (t) => {
    const here = folder(t);
    const [first, second, binary] = [join(here, "first"), join(here, "second"), join(here, "binary")];
    writeFileSync(
      first,
      '\ufeffA=first\r\n# comment\r\n  B="quoted" # kept \rC=first\nSANDBOX_TEST_IMAGE\nNOT_SET_HERE\ntoString\n',
    );
    writeFileSync(second, "A=second=last\nC=second");
    writeFileSync(binary, Buffer.from([0xff, 0, 1]));
    const files = [
      { target: "/binary", source: binary },
      { target: "/text", content: Buffer.from("\ufeffé") },
    ];
    const spec = { containers: [{ image, env_files: [first, second], env: { C: "own" }, files }] };
    const before = inspect(spec, { depth: null });
    await using made = await client.run(spec);
    assert.equal(inspect(spec, { depth: null }), before);
    const env = { A: "second=last", B: '"quoted" # kept ', C: "own", SANDBOX_TEST_IMAGE: image };
    assert.deepEqual((await made.spec()).containers[0]?.env, env);
    assert.deepEqual(await made.files.read("/binary"), Buffer.from([0xff, 0, 1]));
    assert.equal(await made.files.readText("/text"), "\ufeffé");
  });

  test("that are wrong are named, and their text is not", async (t) => {
    const here = folder(t);
    const file = (name: string, content: string | Buffer) => {
      writeFileSync(join(here, name), content);
      return join(here, name);
    };
    const half = file("half", Buffer.alloc((2 << 20) + 1));
    const cases: [Spec, RegExp][] = [
      [{ env_files: [file("spaced", "A=1\nexport B=hunter2")] }, /spaced: line 2: expected KEY=value/],
      [{ env_files: [file("latin", Buffer.from("A=hunter2\xff", "latin1"))] }, /latin: it is not UTF-8/],
      [{ env_files: [join(here, "absent")] }, /cannot read .*absent/],
      [{ env_files: "one" as never }, /env_files must be a list/],
      [{ files: [{ target: "/a", source: here }] }, /cannot read .*EISDIR/],
      [{ files: [{ target: "/a", source: half, content: "hunter2" }] }, /both a content and a source/],
      [
        {
          files: [
            { target: "/a", source: half },
            { target: "/b", source: half },
          ],
        },
        /larger than the limit of 4 MiB/,
      ],
    ];
    for (const [spec, expected] of cases) {
      const error = await client.create({ image, ...spec }).catch((error) => error);
      assert.ok(error instanceof InvalidInputError);
      assert.match(error.message, expected);
      assert.doesNotMatch(inspect(error), /hunter2/);
    }
  });
});
