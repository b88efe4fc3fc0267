/** The tree as screen readers and the keyboard meet it. The canvas only shows it. */
import { useMemo } from "preact/hooks";
import { lookOf, scoreOf, titleOf, UNBORN } from "../parts/appearance";
import type { TreeNode } from "../server/protocol";
import type { Forest } from "../state/forest";
import type { Layout, Placed } from "./layout";

export function itemId(nodeId: string): string {
  return `node-${nodeId}`;
}

function levelsOf(layout: Layout): Map<string | null, number> {
  const levels = new Map<string | null, number>();
  for (const { node } of layout.nodes.values()) levels.set(node.id, (levels.get(node.parent_id) ?? 0) + 1);
  return levels;
}

/** Where an arrow key, Home or End leads. Up and down stay in one generation. */
export function stepFrom(from: TreeNode | undefined, key: string, forest: Forest, layout: Layout) {
  const nodes = Array.from(layout.nodes.values(), ({ node }) => node).filter(({ state }) => state !== UNBORN);
  if (key === "End") return nodes.at(-1);
  if (key === "Home" || !from) return nodes[0];
  if (key === "ArrowLeft") return forest.parentOf(from);
  if (key === "ArrowRight") return nodes.find((node) => node.parent_id === from.id);
  const levels = levelsOf(layout);
  const generation = nodes.filter((node) => levels.get(node.id) === levels.get(from.id));
  return generation[generation.indexOf(from) + (key === "ArrowDown" ? 1 : -1)];
}

function describe({ node, fold }: Placed): string {
  const score = scoreOf(node);
  const facts = [titleOf(node), lookOf(node), score && `score ${score}`, fold && `one of ${fold.heading}`];
  return facts.filter(Boolean).join(", ");
}

export function Outline({ layout, selectedId }: { layout: Layout; selectedId: string | undefined }) {
  return useMemo(() => {
    const levels = levelsOf(layout);
    const folds = new Map(layout.folds.map((fold) => [fold.id, fold]));
    const born = [...layout.nodes.values()].filter(({ node }) => node.state !== UNBORN);
    return (
      <div class="outline" role="none">
        {born.map((placed) => (
          // biome-ignore lint/a11y/useFocusableInteractive: the tree keeps the focus, and names its active item
          <div
            key={placed.node.id}
            id={itemId(placed.node.id)}
            role="treeitem"
            aria-level={levels.get(placed.node.id)}
            aria-selected={placed.node.id === selectedId}
            aria-expanded={folds.get(placed.node.id)?.open}
            data-look={lookOf(placed.node)}
          >
            {describe(placed)}
          </div>
        ))}
      </div>
    );
  }, [layout, selectedId]);
}
