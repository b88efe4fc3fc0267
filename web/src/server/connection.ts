/** JSON-RPC 2.0 over a WebSocket that reconnects by itself. Subscriptions end with each socket. */
import { signal } from "@preact/signals";
import { key } from "../state/route";
import type { Methods, Notifications } from "./protocol";

interface Message {
  id?: number;
  result?: unknown;
  error?: { code: number; message: string };
  method?: string;
  params?: unknown;
}

type Listener = (params: never) => void;

const INVALID_PARAMS = -32602;
const FIRST_RETRY_MS = 250;
const SLOWEST_RETRY_MS = 4000;

export const connection = signal<"connecting" | "live" | "reconnecting" | "refused">("connecting");

const pending = new Map<number, { resolve(result: unknown): void; reject(reason: Error): void }>();
const listeners = new Map<string, Set<Listener>>();
let socket: WebSocket | undefined;
let lastId = 0;
let retryMs = FIRST_RETRY_MS;

export function connect(): void {
  if (!key) {
    connection.value = "refused";
    return;
  }
  const scheme = location.protocol === "https:" ? "wss" : "ws";
  const opening = new WebSocket(`${scheme}://${location.host}/v1/ws?key=${encodeURIComponent(key)}`);
  opening.onopen = () => {
    socket = opening;
    retryMs = FIRST_RETRY_MS;
    connection.value = "live";
  };
  opening.onmessage = (event: MessageEvent<string>) => receive(JSON.parse(event.data));
  opening.onclose = () => void recover();
}

export function call<M extends keyof Methods>(method: M, params: Methods[M][0]): Promise<Methods[M][1]> {
  return new Promise((resolve, reject) => {
    if (!socket) throw new Error("not connected");
    const id = ++lastId;
    pending.set(id, { resolve, reject });
    socket.send(JSON.stringify({ jsonrpc: "2.0", id, method, params }));
  });
}

/** For calls that can fail only because what they act on is already gone. */
export function tell<M extends keyof Methods>(method: M, params: Methods[M][0]): void {
  call(method, params).catch((error) => error.cause === INVALID_PARAMS && reportError(error));
}

/** Returns the function that stops listening. */
export function listen<N extends keyof Notifications>(
  method: N,
  listener: (params: Notifications[N]) => void,
): () => void {
  const group = listeners.get(method) ?? new Set();
  listeners.set(method, group.add(listener));
  return () => void group.delete(listener);
}

function receive(message: Message): void {
  if (message.method) {
    for (const listener of listeners.get(message.method) ?? []) listener(message.params as never);
  } else if (message.id !== undefined) {
    const waiting = pending.get(message.id);
    pending.delete(message.id);
    if (message.error) waiting?.reject(new Error(message.error.message, { cause: message.error.code }));
    else waiting?.resolve(message.result);
  }
}

async function recover(): Promise<void> {
  socket = undefined;
  for (const waiting of pending.values()) waiting.reject(new Error("the connection was lost"));
  pending.clear();

  connection.value = "reconnecting";
  if (await keyIsRefused()) {
    connection.value = "refused";
    return;
  }
  setTimeout(connect, retryMs);
  retryMs = Math.min(2 * retryMs, SLOWEST_RETRY_MS);
}

/** Browsers hide why a handshake failed, so ask over HTTP. */
async function keyIsRefused(): Promise<boolean> {
  try {
    const reply = await fetch("/v1/sandboxes", {
      headers: { Authorization: `Bearer ${encodeURIComponent(key ?? "")}` },
      signal: AbortSignal.timeout(SLOWEST_RETRY_MS),
    });
    return reply.status === 401;
  } catch {
    return false;
  }
}
