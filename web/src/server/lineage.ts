/** Nodes as the database has them. It reaches further back than the live tree, and lags it by a moment. */
import type { TreeNode } from "./protocol";
import { query, queryAll } from "./rest";

const RECORDING_POLL_MS = 60;
const RECORDING_POLLS = 50;
export const MOST_STORED_NODES = 20_000;

/** The IDs of node ?1 and of all above it, or below it. */
export const PATH = "SELECT ?1 UNION ALL SELECT ancestor_id FROM ancestry WHERE descendant_id = ?1";
export const SUBTREE = "SELECT ?1 UNION ALL SELECT descendant_id FROM ancestry WHERE ancestor_id = ?1";

/** Parents come first. `ids` is a query that selects IDs, given `id` as ?1. */
export async function storedNodes(ids: string, id: string): Promise<TreeNode[]> {
  const rows = await queryAll<Omit<TreeNode, "metadata"> & { metadata: string }>(
    `SELECT id, kind, parent_id, name, state, created_at, ended_at, end_reason, metadata, fork_ms, pause_ms
     FROM nodes WHERE id IN (${ids}) ORDER BY depth, created_at, id`,
    MOST_STORED_NODES,
    id,
  );
  return rows.map((row) => ({ ...row, metadata: JSON.parse(row.metadata) }));
}

/** Events are written in order, so whatever came before a node is in the database once the node is. */
export async function untilRecorded(id: string): Promise<void> {
  for (let poll = 0; poll < RECORDING_POLLS; poll++) {
    if ((await query("SELECT 1 FROM nodes WHERE id = ?", id)).length > 0) return;
    await new Promise((resolve) => setTimeout(resolve, RECORDING_POLL_MS));
  }
  throw new Error(`${id} is not in the lineage`);
}
