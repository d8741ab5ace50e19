import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { copyFileSync, readdirSync, readFileSync } from "node:fs";
import { describe, test } from "node:test";
import { promisify } from "node:util";

const node = (...words: string[]) => promisify(execFile)(process.execPath, words);

// Each must also end by itself, which shows that an idle client keeps no process alive.
describe("the documents' examples", { concurrency: 3 }, () => {
  for (const file of readdirSync("examples")) {
    test(`${file} prints what its comments say`, async () => {
      const source = readFileSync(`examples/${file}`, "utf8");
      // The first of each document runs as it stands, as plain JavaScript.
      const program = `built/examples/${file.replace(/ts$/, "js")}`;
      if (file.endsWith("-1.ts")) copyFileSync(`examples/${file}`, program);
      const { stdout, stderr } = await node(program);
      assert.equal(stderr, "");
      assert.notEqual(stdout, "");
      for (const [, promised = ""] of source.matchAll(/console\.log\(.*; \/\/ (?:… )?(.*)$/gm)) {
        assert.ok(stdout.includes(promised), `${JSON.stringify(stdout)} lacks ${promised}`);
      }
    });
  }
});
