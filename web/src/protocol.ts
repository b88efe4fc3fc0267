/** What travels over /v1/ws. */

export interface TreeNode {
  id: string;
  kind: "template" | "sandbox" | "snapshot";
  parent_id: string | null;
  root_id: string;
  depth: number;
  name: string | null;
  state: string;
  /** Times are in Unix seconds. */
  created_at: number;
  ended_at: number | null;
  end_reason: string | null;
  metadata: Record<string, unknown> | null;
  fork_ms?: number | null;
  pause_ms?: number | null;
}

export interface Methods {
  "tree.subscribe": { params: Record<string, never>; result: { seq: number; nodes: TreeNode[] } };
  "output.subscribe": { params: { sandbox_id: string }; result: unknown };
  "output.unsubscribe": { params: { sandbox_id: string }; result: unknown };
}

export interface Notifications {
  "tree.node": { seq: number; node: TreeNode };
  "output.data": { sandbox_id: string; stream: string; data: string };
  "output.gap": { sandbox_id: string };
}
