/** Sandboxes whose status says whether they are alive, why they ended, and what brings them back. */

/// <reference lib="esnext.disposable" preserve="true" />
/// <reference types="node" preserve="true" />

export { Client, type GcOptions, type ListOptions } from "./client.js";
export type {
  Command,
  Commands,
  ContainerOptions,
  DetachOptions,
  ExecOptions,
  SpawnOptions,
} from "./commands.js";
export type { ClientOptions } from "./endpoint.js";
export {
  AlreadyExistsError,
  CommandNotFoundError,
  ConflictError,
  ConnectionRefusedError,
  type ErrorDetails,
  ImageNotFoundError,
  InvalidInputError,
  IsADirectoryError,
  NotFoundError,
  PathNotFoundError,
  PermissionDeniedError,
  RegistryError,
  RuntimeError,
  SandboxError,
  StartFailedError,
  StoreError,
  TimeoutError,
  UnreachableError,
  UnsupportedError,
  WrongPhaseError,
} from "./errors.js";
export type { FileOptions, Files, LinkOptions, ReadOptions, RemoveOptions, WriteOptions } from "./files.js";
export type { Images, PullOptions, PullProgress } from "./images.js";
export type { LogOptions } from "./logs.js";
export type { ExecOutput, Output } from "./output.js";
export { Process } from "./process.js";
export {
  type DeleteOptions,
  type KillOptions,
  type LabelOptions,
  type RecoverOptions,
  type RenewOptions,
  type ReplaceOptions,
  Sandbox,
  type StopOptions,
} from "./sandbox.js";
export type * as api from "./schema.js";
export type {
  Condition,
  ContainerStatus,
  Deleted,
  DetachedCommand,
  DriverInfo,
  ErrorKind,
  ExecResult,
  Exit,
  FileInfo,
  ImageInfo,
  ImageSummary,
  Leftover,
  Phase,
  Remedy,
  Stats,
  Status,
  VolumeInfo,
} from "./schema.js";
export type { Spec, SpecContainer, SpecFile } from "./spec.js";
export type { ByteSource, Bytes, CallOptions, Duration } from "./values.js";
export type { WaitOptions } from "./wait.js";
export type { WatchEvent, WatchOptions } from "./watch.js";
