// make-user.js FOLDER TARBALL
//
// Makes FOLDER a project that depends on the tarball, with each `ts` block of the documents as a file in
// `examples`. The tarball's dependencies come from this package's own, so that no registry is needed.

import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const DOCUMENTS = { readme: "../../README.md", manual: "../../docs/typescript.md", package: "README.md" };

const [folder, tarball] = process.argv.slice(2);
const own = (path) => fileURLToPath(new URL(`../${path}`, import.meta.url));
const readJson = (path) => JSON.parse(readFileSync(own(path), "utf8"));
const writeJson = (path, json) => writeFileSync(join(folder, path), JSON.stringify(json));

const names = [...Object.keys(readJson("package.json").dependencies), "@types/node", "undici-types"];
const dependencies = Object.fromEntries(names.map((name) => [name, `file:${own(`node_modules/${name}`)}`]));
writeJson("package.json", {
  type: "module",
  dependencies: { ...dependencies, "sandbox-driver": `file:${tarball}` },
});

const { paths: _, ...compilerOptions } = readJson("tsconfig.json").compilerOptions;
writeJson("tsconfig.json", {
  compilerOptions: { ...compilerOptions, noEmit: false, rootDir: ".", outDir: "built" },
  include: ["test", "examples"],
});

mkdirSync(join(folder, "examples"));
for (const [name, path] of Object.entries(DOCUMENTS)) {
  const blocks = [...readFileSync(own(path), "utf8").matchAll(/^```ts\r?\n(.*?)^```/gms)];
  if (blocks.length === 0) throw new Error(`${own(path)} has no \`\`\`ts block`);
  for (const [index, [, code]] of blocks.entries()) {
    writeFileSync(join(folder, "examples", `${name}-${index + 1}.ts`), code);
  }
}
