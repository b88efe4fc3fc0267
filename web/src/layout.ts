/**
 * Lays the forest out from left to right, each subtree in a horizontal band of its own. Many childless
 * siblings are packed into a grid, a brood, so that a hundred forks take the room of a few.
 */
import type { TreeNode } from "./protocol";

export interface Point {
  x: number;
  y: number;
}

export interface PlacedNode extends Point {
  node: TreeNode;
  inBrood: boolean;
}

export interface Brood extends Point {
  id: string;
  width: number;
  height: number;
  members: TreeNode[];
}

export interface Link {
  id: string;
  source: Point;
  target: Point;
}

export interface Layout {
  nodes: PlacedNode[];
  broods: Brood[];
  links: Link[];
  width: number;
  height: number;
}

export const CELL = 22;
const COLUMN = 132;
const ROW = 58;
const SMALLEST_BROOD = 7;
const BROOD = { minColumns: 10, padding: 8, heading: 20, margin: 7 };

class Planner {
  readonly layout: Layout = { nodes: [], broods: [], links: [], width: 0, height: 0 };

  constructor(private readonly childrenOf: Map<string | null, TreeNode[]>) {}

  /** Places a subtree below everything placed so far, and returns where its root is. */
  placeTree(node: TreeNode, x: number): Point {
    const children = this.childrenOf.get(node.id) ?? [];
    const leaves = children.filter((child) => !this.childrenOf.has(child.id));
    const packed = leaves.length >= SMALLEST_BROOD;
    const targets = children
      .filter((child) => !packed || this.childrenOf.has(child.id))
      .map((child) => ({ id: child.id, target: this.placeTree(child, x + COLUMN) }));
    if (packed) {
      const id = `brood-${node.id}`;
      targets.push({ id, target: this.placeBrood(id, leaves, x + COLUMN - CELL) });
    }

    const [first, last] = [targets[0], targets.at(-1)];
    const y = first && last ? (first.target.y + last.target.y) / 2 : this.takeBand(x + COLUMN / 2, ROW);
    const source = { x, y };
    this.layout.nodes.push({ ...source, node, inBrood: false });
    for (const link of targets) this.layout.links.push({ ...link, source });
    return source;
  }

  private placeBrood(id: string, members: TreeNode[], x: number): Point {
    const columns = Math.max(BROOD.minColumns, 10 * Math.round(Math.sqrt(members.length) / 10));
    const width = columns * CELL + 2 * BROOD.padding;
    const height = Math.ceil(members.length / columns) * CELL + 2 * BROOD.padding + BROOD.heading;
    const middle = this.takeBand(x + width, height + 2 * BROOD.margin);
    const y = middle - height / 2;

    this.layout.broods.push({ id, x, y, width, height, members });
    members.forEach((node, index) => {
      this.layout.nodes.push({
        node,
        inBrood: true,
        x: x + BROOD.padding + ((index % columns) + 0.5) * CELL,
        y: y + BROOD.padding + BROOD.heading + (Math.floor(index / columns) + 0.5) * CELL,
      });
    });
    return { x, y: middle };
  }

  /** Returns the height of the new band's middle. */
  private takeBand(right: number, height: number): number {
    this.layout.width = Math.max(this.layout.width, right);
    this.layout.height += height;
    return this.layout.height - height / 2;
  }
}

export function layOut(nodes: ReadonlyMap<string, TreeNode>): Layout {
  const childrenOf = new Map<string | null, TreeNode[]>();
  for (const node of nodes.values()) {
    const parent = node.parent_id !== null && nodes.has(node.parent_id) ? node.parent_id : null;
    const siblings = childrenOf.get(parent);
    if (siblings) siblings.push(node);
    else childrenOf.set(parent, [node]);
  }

  const planner = new Planner(childrenOf);
  for (const root of childrenOf.get(null) ?? []) planner.placeTree(root, COLUMN / 2);
  return planner.layout;
}
