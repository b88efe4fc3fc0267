/** What travels over /v1/ws. */

export interface TreeNode {
  id: string;
  kind: "template" | "sandbox" | "snapshot";
  parent_id: string | null;
  root_id: string;
  depth: number;
  name: string | null;
  state: string;
  created_at: string | number;
  ended_at: string | number | null;
  end_reason: string | null;
  metadata: Record<string, unknown> | null;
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
