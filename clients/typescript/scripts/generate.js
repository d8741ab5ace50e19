// Writes src/schema.ts from the OpenAPI document. With --check it fails if that file is stale.
//
// What is sent is named `…Input`, and its words are closed, so that a typing slip does not compile. What is
// received has open words, so that code which compiles also allows for those of a later server.

import { readFileSync, writeFileSync } from "node:fs";
import { compile } from "json-schema-to-typescript";

const SENT = [
  "ClientMessage",
  "Credentials",
  "ExecRequest",
  "GcOptions",
  "KillOptions",
  "LabelOptions",
  "RecoverOptions",
  "RenewOptions",
  "SandboxSpec",
  "StopOptions",
];
const RECEIVED = [
  "Deleted",
  "DetachedCommand",
  "DriverInfo",
  "Error",
  "ExecReply",
  "FileInfo",
  "ImageInfo",
  "ImageSummary",
  "Leftover",
  "LogEvent",
  "PullEvent",
  "SandboxSpec",
  "ServerMessage",
  "Stats",
  "Status",
  "VolumeInfo",
];
/** Names that would hide one of JavaScript's own. */
const RENAMED = { Error: "ErrorJson" };
const BANNER = "// Generated from schema/openapi.json by `npm run generate`. Do not edit.\n";

const document = new URL("../../../schema/openapi.json", import.meta.url);
const target = new URL("../src/schema.ts", import.meta.url);
const { schemas } = JSON.parse(readFileSync(document, "utf8")).components;
const types = new Map();

/** The name of a component's type in one direction. It is added, with all that it refers to. */
function include(component, sent) {
  const base = component.replace(/Input$/, "");
  const name = sent ? `${base}Input` : (RENAMED[base] ?? base);
  if (!types.has(name)) {
    const schema = (sent && schemas[name]) || schemas[component];
    if (!schema) throw new Error(`schema/openapi.json has no schema ${component}`);
    types.set(name, undefined);
    types.set(name, convert(schema, sent));
  }
  return name;
}

function convert(original, sent) {
  if (typeof original !== "object") return original;
  const { title: _title, default: _default, ...schema } = flattened(inlined(original));
  const { description } = schema;
  if (schema.$ref) return { description, tsType: include(schema.$ref.split("/").at(-1), sent) };
  const words = wordsOf(schema);
  if (words && !("const" in schema)) {
    const union = [...words.map((word) => JSON.stringify(word)), ...(sent ? [] : ["(string & {})"])];
    return { description, tsType: union.join(" | ") };
  }
  for (const key of ["items", "additionalProperties"]) {
    if (schema[key]) schema[key] = convert(schema[key], sent);
  }
  for (const key of ["oneOf", "anyOf", "allOf"]) {
    if (schema[key]) schema[key] = schema[key].map((member) => convert(member, sent));
  }
  if (schema.properties) {
    const entries = Object.entries(schema.properties).map(([key, value]) => [key, convert(value, sent)]);
    schema.properties = Object.fromEntries(entries);
  }
  return schema;
}

/** Gives a variant that adds its tag to another schema the fields of that one. */
function inlined(schema) {
  if (!schema.$ref || !schema.properties) return schema;
  const { $ref, ...own } = schema;
  const { properties, required = [] } = schemas[$ref.split("/").at(-1)];
  return {
    ...own,
    properties: { ...own.properties, ...properties },
    required: [...own.required, ...required],
  };
}

/** The words of a schema that is a choice of words. A member for any other text adds none. */
function wordsOf(schema) {
  if (typeof schema.const === "string") return [schema.const];
  if (schema.enum) return schema.enum.every((word) => typeof word === "string") ? schema.enum : undefined;
  const members = (schema.oneOf ?? schema.anyOf)?.map(
    (member) => wordsOf(member) ?? (member.type === "string" && []),
  );
  return members?.every(Boolean) && members.flat().length > 0 ? members.flat() : undefined;
}

/**
 * Merges an object's variants into it, such as the causes of an exit. Their tag becomes one word, and their
 * other fields optional. TypeScript cannot narrow a union that has a member for any other tag.
 */
function flattened({ ...schema }) {
  const variants = schema.properties && (schema.oneOf ?? schema.anyOf);
  if (!variants) return schema;
  const fields = variants.map((variant) => inlined(variant).properties);
  const tag = Object.keys(fields[0]).find((key) => fields.every((field) => key in field));
  const properties = Object.assign({}, schema.properties, ...fields, {
    [tag]: { oneOf: fields.map((field) => field[tag]) },
  });
  return {
    ...schema,
    oneOf: undefined,
    anyOf: undefined,
    properties,
    required: [...(schema.required ?? []), tag],
  };
}

for (const component of SENT) include(component, true);
for (const component of RECEIVED) include(component, false);

const parts = [BANNER];
for (const name of [...types.keys()].sort()) {
  const options = {
    additionalProperties: false,
    bannerComment: "",
    ignoreMinAndMaxItems: true,
    style: { printWidth: 110 },
  };
  parts.push(await compile(JSON.parse(JSON.stringify(types.get(name))), name, options));
}
// A comment of one line takes one line.
const text = parts.join("\n").replace(/\/\*\*\n +\* (.*)\n +\*\//g, "/** $1 */");

if (!process.argv.includes("--check")) {
  writeFileSync(target, text);
} else if (readFileSync(target, "utf8") !== text) {
  console.error("src/schema.ts is stale: run `npm run generate` in clients/typescript");
  process.exitCode = 1;
}
