/** JSON-RPC 2.0 over a WebSocket that reconnects by itself. Subscriptions end with each socket. */
import type { Methods, Notifications } from "./protocol";

export type ConnectionState = "live" | "reconnecting" | "refused";

interface Message {
  id?: number;
  result?: unknown;
  error?: { message: string };
  method?: string;
  params?: unknown;
}

interface PendingCall {
  resolve(result: unknown): void;
  reject(reason: Error): void;
}

const FIRST_RETRY_MS = 250;
const SLOWEST_RETRY_MS = 4000;

export class Connection {
  private socket: WebSocket | undefined;
  private lastId = 0;
  private retryMs = FIRST_RETRY_MS;
  private readonly pending = new Map<number, PendingCall>();
  private readonly listeners = new Map<string, (params: unknown) => void>();

  constructor(
    private readonly key: string,
    private readonly onState: (state: ConnectionState) => void,
  ) {}

  open(): void {
    const scheme = location.protocol === "https:" ? "wss" : "ws";
    const socket = new WebSocket(`${scheme}://${location.host}/v1/ws?key=${encodeURIComponent(this.key)}`);
    socket.onopen = () => {
      this.socket = socket;
      this.retryMs = FIRST_RETRY_MS;
      this.onState("live");
    };
    socket.onmessage = (event: MessageEvent<string>) => this.receive(JSON.parse(event.data));
    socket.onclose = () => void this.recover();
  }

  call<M extends keyof Methods>(method: M, params: Methods[M]["params"]): Promise<Methods[M]["result"]> {
    return new Promise((resolve, reject) => {
      if (!this.socket) throw new Error("not connected");
      const id = ++this.lastId;
      this.pending.set(id, { resolve, reject });
      this.socket.send(JSON.stringify({ jsonrpc: "2.0", id, method, params }));
    });
  }

  on<N extends keyof Notifications>(method: N, listener: (params: Notifications[N]) => void): void {
    this.listeners.set(method, listener as (params: unknown) => void);
  }

  private receive(message: Message): void {
    if (message.method) {
      this.listeners.get(message.method)?.(message.params);
    } else if (message.id !== undefined) {
      const call = this.pending.get(message.id);
      this.pending.delete(message.id);
      if (message.error) call?.reject(new Error(message.error.message));
      else call?.resolve(message.result);
    }
  }

  private async recover(): Promise<void> {
    this.socket = undefined;
    for (const call of this.pending.values()) call.reject(new Error("connection lost"));
    this.pending.clear();

    this.onState("reconnecting");
    if (await this.keyIsRefused()) return this.onState("refused");
    setTimeout(() => this.open(), this.retryMs);
    this.retryMs = Math.min(2 * this.retryMs, SLOWEST_RETRY_MS);
  }

  /** Browsers hide why a handshake failed, so ask over HTTP. */
  private async keyIsRefused(): Promise<boolean> {
    try {
      const reply = await fetch("/v1/sandboxes", {
        headers: { Authorization: `Bearer ${this.key}` },
        signal: AbortSignal.timeout(SLOWEST_RETRY_MS),
      });
      return reply.status === 401;
    } catch {
      return false;
    }
  }
}
