/**
 * Lays a forest out from left to right, each subtree in a horizontal band of its own. Many childless
 * siblings share a fold: a grid of their shapes under a count or, once opened, a grid of their cards.
 */
import { countLooks, describeForks, type Look, titleOf, UNBORN } from "../parts/appearance";
import type { TreeNode } from "../server/protocol";
import type { Forest } from "../state/forest";

export interface Box {
  x: number;
  y: number;
  width: number;
  height: number;
}

export interface Placed extends Box {
  node: TreeNode;
  form: "card" | "pill" | "point" | "cell";
  fold?: Fold;
}

export interface Fold extends Box {
  /** The members' parent. */
  id: string;
  open: boolean;
  heading: string;
  /** The part of the members that has each look. */
  shares: [Look, number][];
}

export interface Link {
  from: Box;
  to: Box;
  /** The ID of the node or fold that it leads to. */
  id: string;
}

export interface Layout {
  nodes: Map<string, Placed>;
  folds: Fold[];
  links: Link[];
  width: number;
  height: number;
}

export const FOLD_HEADING = 32;
const CARD = { width: 172, height: 46 };
const PILL_HEIGHT = 28;
const POINT = 16;
const CELL = 17;
const GAP = { across: 40, beforePoint: 12, afterPoint: 24, down: 10, betweenTrees: 10 };
const FOLD = { fewest: 9, padding: 10, columns: 20, gap: 8 };

function shapeOf(node: TreeNode): Pick<Placed, "form" | "width" | "height"> {
  if (node.kind === "sandbox") return { form: "card", ...CARD };
  if (!node.name) return { form: "point", width: POINT, height: POINT };
  return { form: "pill", width: Math.min(CARD.width, 44 + 6.6 * titleOf(node).length), height: PILL_HEIGHT };
}

/** A point sits on the link between two generations, and takes little room of its own. */
function gapBetween(parent: Placed, child: TreeNode | undefined): number {
  if (parent.form === "point") return GAP.afterPoint;
  return child && shapeOf(child).form === "point" ? GAP.beforePoint : GAP.across;
}

function middleOf(box: Box): number {
  return box.y + box.height / 2;
}

class Planner {
  readonly layout: Layout = { nodes: new Map(), folds: [], links: [], width: 0, height: 0 };

  constructor(
    private readonly forest: Forest,
    private readonly isOpen: (foldId: string) => boolean,
  ) {}

  /** Places a tree below everything placed so far. A lineage may be too deep for recursion. */
  placeTree(root: TreeNode): void {
    const stack = [this.enter(root, 0)];
    for (let top = stack.at(-1); top; top = stack.at(-1)) {
      const next = top.waiting.pop();
      const childX = top.placed.x + top.placed.width + gapBetween(top.placed, next);
      if (next) {
        const child = this.enter(next, childX);
        top.links.push({ from: top.placed, to: child.placed, id: next.id });
        stack.push(child);
        continue;
      }
      if (top.folded.length > 0) {
        const fold = this.placeFold(top.placed.node.id, top.folded, childX);
        top.links.push({ from: top.placed, to: fold, id: `fold ${fold.id}` });
      }
      this.settle(top.placed, top.links, top.bandTop);
      stack.pop();
    }
    this.layout.height += GAP.betweenTrees;
  }

  private enter(node: TreeNode, x: number) {
    const placed: Placed = { node, x, y: 0, ...shapeOf(node) };
    this.layout.nodes.set(node.id, placed);
    const children = this.forest.childrenOf(node);
    const isLeaf = (child: TreeNode) =>
      child.kind === "sandbox" && this.forest.childrenOf(child).length === 0;
    const leaves = children.filter(isLeaf);
    const folded = leaves.length >= FOLD.fewest ? leaves : [];
    const waiting = children.filter((child) => folded.length === 0 || !isLeaf(child)).reverse();
    return { placed, folded, waiting, links: [] as Link[], bandTop: this.layout.height };
  }

  /** Centres a node on its children, within its band. */
  private settle(placed: Placed, links: Link[], bandTop: number): void {
    const [first, last] = [links[0], links.at(-1)];
    const middle = first && last ? (middleOf(first.to) + middleOf(last.to)) / 2 : 0;
    placed.y = Math.max(bandTop, middle - placed.height / 2);
    this.claim(placed);
    for (const link of links) this.layout.links.push(link);
  }

  private placeFold(id: string, members: TreeNode[], x: number): Fold {
    const open = this.isOpen(id);
    const size = open ? CARD : { width: CELL, height: CELL };
    const gap = open ? FOLD.gap : 0;
    const columns = open
      ? Math.max(2, Math.round(Math.sqrt(members.length / 3)))
      : Math.max(FOLD.columns, 10 * Math.round(Math.sqrt(2 * members.length) / 10));
    const rows = Math.ceil(members.length / columns);
    const born = members.filter((node) => node.state !== UNBORN);
    const fold: Fold = {
      id,
      open,
      heading: born.length > 0 ? describeForks(born) : "",
      shares: countLooks(born).map(([look, number]) => [look, number / members.length]),
      x,
      y: this.layout.height,
      width: columns * (size.width + gap) - gap + 2 * FOLD.padding,
      height: rows * (size.height + gap) - gap + FOLD_HEADING + FOLD.padding,
    };
    members.forEach((node, index) => {
      this.layout.nodes.set(node.id, {
        node,
        fold,
        form: open ? "card" : "cell",
        x: x + FOLD.padding + (index % columns) * (size.width + gap),
        y: fold.y + FOLD_HEADING + Math.floor(index / columns) * (size.height + gap),
        ...size,
      });
    });
    this.layout.folds.push(fold);
    this.claim(fold);
    return fold;
  }

  private claim(box: Box): void {
    this.layout.width = Math.max(this.layout.width, box.x + box.width);
    this.layout.height = Math.max(this.layout.height, box.y + box.height + GAP.down);
  }
}

/** `nodes` is in reading order: each node, then what hangs from it, from the top down. */
export function layOut(forest: Forest, isOpen: (foldId: string) => boolean): Layout {
  const planner = new Planner(forest, isOpen);
  for (const root of forest.roots) planner.placeTree(root);
  planner.layout.height = Math.max(0, planner.layout.height - GAP.down - GAP.betweenTrees);
  return planner.layout;
}
