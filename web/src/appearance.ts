/** How a node looks. Every look has its own shape, so that colour is never the only sign. */
import type { TreeNode } from "./protocol";

export const SHAPES = {
  template: "M0-9 7.8-4.5V4.5L0 9-7.8 4.5V-4.5Z",
  snapshot: "M0-7.5 7.5 0 0 7.5-7.5 0Z",
  running: "M-6.5 0a6.5 6.5 0 1 0 13 0a6.5 6.5 0 1 0-13 0Z",
  paused: "M-5.5-6h4v12h-4ZM1.5-6h4v12h-4Z",
  ended: "M-4.5-4.5h9v9h-9Z",
  failed: "M0-7 7 6H-7Z",
} as const;

export type Look = keyof typeof SHAPES;

export function lookOf(node: TreeNode): Look {
  if (node.state === "failed" || node.state === "paused") return node.state;
  if (node.kind !== "sandbox") return node.kind;
  return node.ended_at === null ? "running" : "ended";
}

export function titleOf(node: TreeNode): string {
  return node.name || node.id;
}

/** For example "97 running · 3 failed". */
export function tally(nodes: TreeNode[]): string {
  const counts = new Map<Look, number>();
  for (const look of nodes.map(lookOf)) counts.set(look, (counts.get(look) ?? 0) + 1);
  return (Object.keys(SHAPES) as Look[])
    .filter((look) => counts.has(look))
    .map((look) => {
      const plural = (look === "template" || look === "snapshot") && counts.get(look) !== 1;
      return `${counts.get(look)} ${look}${plural ? "s" : ""}`;
    })
    .join(" · ");
}
