/** Nodes as the database has them. It reaches further back than the live tree, and lags it by a moment. */
import type { TreeNode } from "./protocol";
import { queryAll } from "./rest";

const RECORDING_POLL_MS = 60;
const RECORDING_POLLS = 8;
export const MOST_STORED_NODES = 20_000;

/** The IDs of node ?1 and of all above it, or below it. */
export const PATH = "SELECT ?1 UNION ALL SELECT ancestor_id FROM ancestry WHERE descendant_id = ?1";
export const SUBTREE = "SELECT ?1 UNION ALL SELECT descendant_id FROM ancestry WHERE ancestor_id = ?1";

/** Parents come first. `ids` is a query that selects IDs, given `id` as ?1. */
export async function storedNodes(ids: string, id: string): Promise<TreeNode[]> {
  const rows = await queryAll<Omit<TreeNode, "metadata"> & { metadata: string }>(
    `SELECT id, kind, parent_id, name, state, created_at, ended_at, end_reason, metadata, fork_ms, pause_ms
     FROM nodes WHERE id IN (${ids})
     ORDER BY depth, (SELECT min(sequence) FROM events WHERE node_id = nodes.id), created_at, id`,
    MOST_STORED_NODES,
    id,
  );
  return rows.map((row) => ({ ...row, metadata: JSON.parse(row.metadata) }));
}

/** Repeats a read until it finds a node. Events are written in order, so all before that node is there too. */
export async function onceRecorded<Found>(id: string, read: () => Promise<Found | false>): Promise<Found> {
  for (let poll = 1; poll <= RECORDING_POLLS; poll++) {
    const found = await read();
    if (found) return found;
    await new Promise((resolve) => setTimeout(resolve, poll * RECORDING_POLL_MS));
  }
  throw new Error(`${id} is not in the lineage`);
}
