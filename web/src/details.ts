/** The facts about the selected node. */
import { titleOf } from "./appearance";
import { create, element } from "./dom";
import type { TreeNode } from "./protocol";

type Fact = [name: string, value: string | Node | null];

let shown: TreeNode | undefined;

function timeOf(seconds: number | null): string | null {
  return seconds === null ? null : new Date(1000 * seconds).toLocaleString();
}

function durationOf(ms: number | null | undefined): string | null {
  return ms ? `${ms.toFixed(1)} ms` : null;
}

function linkTo(id: string): HTMLAnchorElement {
  const link = create("a", id);
  link.href = `#${new URLSearchParams({ node: id })}`;
  return link;
}

function factsOf(node: TreeNode): Fact[] {
  return [
    ["ID", node.name ? node.id : null],
    ["State", `${node.state} ${node.kind}`],
    ["Parent", node.parent_id && linkTo(node.parent_id)],
    ["Created", timeOf(node.created_at)],
    ["Forked in", durationOf(node.fork_ms)],
    ["Source paused", durationOf(node.pause_ms)],
    ["Ended", timeOf(node.ended_at)],
    ["Reason", node.end_reason],
    ...Object.entries(node.metadata ?? {}).map(
      ([name, value]): Fact => [name, typeof value === "string" ? value : JSON.stringify(value)],
    ),
  ];
}

export function showDetails(node: TreeNode | undefined): void {
  // Redrawing would drop the reader's text selection.
  if (node === shown) return;
  shown = node;
  element("hint").hidden = node !== undefined;
  element("details").hidden = node === undefined;
  if (!node) return;

  element("title").textContent = titleOf(node);
  element("facts").replaceChildren(
    ...factsOf(node).flatMap(([name, value]) => (value ? [create("dt", name), create("dd", value)] : [])),
  );
}
