/** What travels over /v1/ws and the REST routes. Times are in Unix seconds, and `data` is base64. */

export interface TreeNode {
  id: string;
  kind: "template" | "sandbox" | "snapshot";
  parent_id: string | null;
  name: string | null;
  state: string;
  created_at: number;
  ended_at: number | null;
  end_reason: string | null;
  metadata: Record<string, unknown> | null;
  fork_ms?: number | null;
  pause_ms?: number | null;
  last_line?: string | null;
}

export interface Command {
  id: number;
  sandbox_id: string;
  /** An array in an event, and its JSON in the database. */
  argv: string[] | string;
  inherited: boolean | number;
  started_at: number;
  ended_at: number | null;
  exit_code: number | null;
  signal: number | null;
}

export interface Session {
  version: string;
  can_act: boolean;
  view_key?: string;
}

export interface ExecResult {
  stdout: string;
  stderr: string;
  exit_code: number;
  timed_out: boolean;
}

export interface SqlResult {
  columns: string[];
  rows: unknown[][];
  truncated: boolean;
}

export interface FileChange {
  path: string;
  change: "added" | "modified" | "deleted";
  type: string;
  size: number | null;
}

export interface FileDiff {
  binary: boolean;
  truncated: boolean;
  diff: string | null;
}

export interface Usage {
  private_bytes: number;
  shared_bytes: number;
  cpu_ms: number;
  disk_bytes: number;
  processes: number;
}

type Children = { id?: string; error?: string }[];
type Sandbox = { sandbox_id: string };
type Process = Sandbox & { pid: number };
type Size = { cols: number; rows: number };

/** Each method's parameters and result. */
export interface Methods {
  "session.info": [object, Session];
  "tree.subscribe": [{ activity: boolean }, { nodes: TreeNode[] }];
  "output.subscribe": [Sandbox & { after_seq?: number }, unknown];
  "output.unsubscribe": [Sandbox, unknown];
  "sandbox.create": [{ snapshot_tag: string; n: number }, Children];
  "sandbox.fork": [Sandbox & { n: number }, Children];
  "sandbox.branch": [Sandbox & { tag?: string }, unknown];
  "sandbox.pause": [Sandbox, unknown];
  "sandbox.resume": [Sandbox, unknown];
  "sandbox.rollback": [Sandbox & { snapshot_tag: string }, unknown];
  "sandbox.kill": [Sandbox & { subtree?: boolean }, unknown];
  "sandbox.exec": [Sandbox & { args: string[] }, ExecResult];
  "terminal.open": [Sandbox & Size, { pid: number }];
  "terminal.resize": [Process & Size, unknown];
  "command.attach": [Process, unknown];
  "command.input": [Process & { data: string }, unknown];
  "command.signal": [Process & { signal: number }, unknown];
}

export interface Notifications {
  "tree.node": { node: TreeNode };
  "tree.command": { command: Command };
  "tree.activity": { nodes: { id: string; line: string }[] };
  "tree.gap": object;
  "output.data": Sandbox & { seq: number; stream: string; data: string };
  "output.gap": Sandbox;
  "command.output": Process & { data: string };
  /** With an error, it is the sandbox that ended, paused or was rolled back. */
  "command.exit": Process & { error: string | null };
}

export function fromBase64(data: string): Uint8Array {
  return Uint8Array.from(atob(data), (byte) => byte.charCodeAt(0));
}

export function toBase64(bytes: Uint8Array): string {
  return btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}
