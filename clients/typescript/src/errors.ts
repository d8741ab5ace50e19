/** The errors of every call: one class for each kind. */

import type { ErrorKind, Reason, Subject } from "./schema.js";

/** What an error says besides its message. */
export interface ErrorDetails {
  outcomeUnknown?: boolean | undefined;
  /** Set where the kind alone would invite a retry that cannot succeed. */
  permanent?: boolean | undefined;
  subject?: Subject | undefined;
  reason?: Reason | undefined;
  cause?: unknown;
}

/** A failed call. A kind from a later server has this class itself. */
export class SandboxError extends Error {
  /** What went wrong. */
  readonly kind: ErrorKind;
  /** Whether the call may have taken effect. Ask for the status to find out. */
  readonly outcomeUnknown: boolean;
  /** Whether the same call may succeed later, with nobody changing anything. */
  readonly retryable: boolean;
  /** What inside the sandbox it is about. */
  readonly subject: Subject | undefined;
  /** What is the matter with the subject. */
  readonly reason: Reason | undefined;

  constructor(kind: ErrorKind, message: string, details: ErrorDetails = {}) {
    super(message, details.cause === undefined ? undefined : { cause: details.cause });
    this.name = new.target.name;
    this.kind = kind;
    this.outcomeUnknown = details.outcomeUnknown ?? false;
    this.retryable = ["unreachable", "timeout", "conflict"].includes(kind) && !details.permanent;
    this.subject = details.subject;
    this.reason = details.reason;
  }
}

type ErrorClass<Kind> = new (
  message: string,
  details?: ErrorDetails,
) => SandboxError & { readonly kind: Kind };

function ofKind<const Kind extends ErrorKind>(kind: Kind): ErrorClass<Kind> {
  return class extends SandboxError {
    declare readonly kind: Kind;

    constructor(message: string, details?: ErrorDetails) {
      super(kind, message, details);
    }
  };
}

/** There is no sandbox of that name. Only the server's own word gives this. */
export class NotFoundError extends ofKind("not_found") {}
/** The name is taken. */
export class AlreadyExistsError extends ofKind("already_exists") {}
/** A spec, URL or option is malformed or past a limit. */
export class InvalidInputError extends ofKind("invalid_input") {}
/** The server or its runtime cannot do this. */
export class UnsupportedError extends ofKind("unsupported") {}
/** The runtime does not have the image. */
export class ImageNotFoundError extends ofKind("image_not_found") {}
/** The container has no such file or folder. */
export class PathNotFoundError extends ofKind("path_not_found") {}
/** A registry refused the pull, or could not be reached. */
export class RegistryError extends ofKind("registry") {}
/** A container's command, or one of `exec`, could not be started. */
export class StartFailedError extends ofKind("start_failed") {}
/** The sandbox is in a phase where the call makes no sense. */
export class WrongPhaseError extends ofKind("wrong_phase") {}
/** Another operation holds the sandbox, or changed it first, or the name has another id. */
export class ConflictError extends ofKind("conflict") {}
/** The server or its runtime cannot be asked. This says nothing about any sandbox. */
export class UnreachableError extends ofKind("unreachable") {}
/** The token is not valid or may not do this, or a path is closed to the user. */
export class PermissionDeniedError extends ofKind("permission_denied") {}
/** The deadline passed. */
export class TimeoutError extends ofKind("timeout") {}
/** The server's state folder cannot be read or written. */
export class StoreError extends ofKind("store") {}
/** The runtime answered with an error, or with something that makes no sense. */
export class RuntimeError extends ofKind("runtime") {}
/** A path is a folder, where a file is needed. */
export class IsADirectoryError extends ofKind("is_a_directory") {}
/** Nothing in the sandbox listens on that port. */
export class ConnectionRefusedError extends ofKind("connection_refused") {}
/** The container has no detached command with that id. */
export class CommandNotFoundError extends ofKind("command_not_found") {}

const CLASSES = new Map<string, ErrorClass<ErrorKind>>(
  [
    NotFoundError,
    AlreadyExistsError,
    InvalidInputError,
    UnsupportedError,
    ImageNotFoundError,
    PathNotFoundError,
    RegistryError,
    StartFailedError,
    WrongPhaseError,
    ConflictError,
    UnreachableError,
    PermissionDeniedError,
    TimeoutError,
    StoreError,
    RuntimeError,
    IsADirectoryError,
    ConnectionRefusedError,
    CommandNotFoundError,
  ].map((Class) => [new Class("").kind, Class]),
);

/** Whether parsed JSON is an object. */
export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** The error that the server's JSON stands for, if it has the shape of one. */
export function parseError(json: unknown): SandboxError | undefined {
  if (!isObject(json) || typeof json.kind !== "string" || typeof json.message !== "string") return undefined;
  const details = {
    outcomeUnknown: json.outcome_unknown === true,
    permanent: json.permanent === true,
    subject: typeof json.subject === "string" ? json.subject : undefined,
    reason: typeof json.reason === "string" ? json.reason : undefined,
  };
  const Class = CLASSES.get(json.kind);
  return Class ? new Class(json.message, details) : new SandboxError(json.kind, json.message, details);
}

/** The error of an event, a message or a trailer, which is a failure whatever its shape. */
export function reportedError(json: unknown): SandboxError {
  const message = "the server reported an error that cannot be read";
  return parseError(json) ?? new UnreachableError(message, { outcomeUnknown: true });
}

/** Whether a call with an `if_id` found that the name is another sandbox's by now. */
export function isSuperseded(error: unknown): boolean {
  return error instanceof ConflictError && !error.retryable;
}

/** The words of anything that was thrown. A failure of every address of a host has only a code. */
export function describe(error: unknown): string {
  if (!(error instanceof Error)) return String(error);
  return error.message || ((error as NodeJS.ErrnoException).code ?? error.name);
}

/** The error for a server that no connection was made to. */
export function notReached(url: string, why: string, cause?: unknown): UnreachableError {
  const isAbsent = (cause as NodeJS.ErrnoException | undefined)?.code === "ENOENT";
  const reason = isAbsent ? "the socket does not exist. `sandboxctl serve` starts a server" : why;
  return new UnreachableError(`cannot reach the server at ${url}: ${reason}`, { cause });
}
