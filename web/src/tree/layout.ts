/**
 * Lays a forest out from left to right, each node as high as there is room. Many childless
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
  from: Placed;
  to: Placed | Fold;
  /** How far from its source it turns. */
  trunk: number;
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
/** Every left edge is a multiple of this. */
const STRIP = 4;
const GAP = { across: 40, beforePoint: 16, afterPoint: 24, down: 10, betweenTrees: 20 };
const FOLD = { fewest: 9, padding: 10, columns: 20, gap: 8 };

function shapeOf(node: TreeNode): Pick<Placed, "form" | "width" | "height"> {
  if (node.kind === "sandbox") return { form: "card", ...CARD };
  if (!node.name) return { form: "point", width: POINT, height: POINT };
  return {
    form: "pill",
    width: Math.min(CARD.width, STRIP * Math.ceil((44 + 6.6 * titleOf(node).length) / STRIP)),
    height: PILL_HEIGHT,
  };
}

/** A point sits on the link between two generations, and takes little room of its own. */
function gapBetween(parent: Placed, child: Placed["form"] | "fold"): number {
  if (parent.form === "point") return GAP.afterPoint;
  return child === "point" ? GAP.beforePoint : GAP.across;
}

function trunkOf(parent: Placed): number {
  return gapBetween(parent, parent.form === "card" ? "point" : "card") / 2;
}

function middleOf(box: Box): number {
  return box.y + box.height / 2;
}

function gridOf(members: number, open: boolean) {
  const cell = open ? CARD : { width: CELL, height: CELL };
  const gap = open ? FOLD.gap : 0;
  const columns = open
    ? Math.max(2, Math.round(Math.sqrt(members / 3)))
    : Math.max(FOLD.columns, 10 * Math.round(Math.sqrt(2 * members) / 10));
  const width = columns * (cell.width + gap) - gap + 2 * FOLD.padding;
  const height = Math.ceil(members / columns) * (cell.height + gap) - gap + FOLD_HEADING + FOLD.padding;
  return { cell, gap, columns, width, height };
}

/** How far down each narrow strip of the layout is taken. */
class Skyline {
  private readonly strips: number[] = [];

  below(left: number, right: number): number {
    let y = 0;
    for (let x = left; x < right; x += STRIP) y = Math.max(y, this.strips[Math.floor(x / STRIP)] ?? 0);
    return y;
  }

  take(left: number, right: number, y: number): void {
    for (let x = left; x < right; x += STRIP)
      this.strips[Math.floor(x / STRIP)] = Math.max(y, this.below(x, x + 1));
  }
}

class Planner {
  readonly layout: Layout = { nodes: new Map(), folds: [], links: [], width: 0, height: 0 };
  private readonly skyline = new Skyline();
  private treeTop = 0;

  constructor(
    private readonly forest: Forest,
    private readonly isOpen: (foldId: string) => boolean,
  ) {}

  /** Places a tree below everything placed so far. A lineage may be too deep for recursion. */
  placeTree(root: TreeNode): void {
    const stack = [this.enter(root, 0, 0, this.treeTop)];
    for (let top = stack.at(-1); top; top = stack.at(-1)) {
      const { placed, links } = top;
      const edge = placed.x + placed.width;
      const link = (to: Placed | Fold, id: string) =>
        links.push({ from: placed, to, id, trunk: trunkOf(placed) });
      const next = top.waiting.pop();
      if (next) {
        const child = this.enter(next, edge, edge + gapBetween(placed, shapeOf(next).form), top.childrenTop);
        link(child.placed, next.id);
        stack.push(child);
        continue;
      }
      if (top.folded.length > 0) {
        link(this.placeFold(placed, top.folded, top.childrenTop), `fold ${placed.node.id}`);
      }
      const [first, last] = [links[0], links.at(-1)];
      if (first && last)
        placed.y = Math.max(placed.y, (middleOf(first.to) + middleOf(last.to) - placed.height) / 2);
      this.claim(placed, top.left, top.right);
      for (const each of links) this.layout.links.push(each);
      stack.pop();
    }
    this.treeTop = this.layout.height + GAP.betweenTrees;
  }

  /** Puts a node as high as it and its links can go. It moves down later if its children have to. */
  private enter(node: TreeNode, left: number, x: number, highest: number) {
    const children = this.forest.childrenOf(node);
    const placed: Placed = { node, x, y: 0, ...shapeOf(node) };
    const right = x + placed.width + (children.length > 0 ? trunkOf(placed) : 0);
    placed.y = Math.max(highest, this.skyline.below(left, right));
    this.layout.nodes.set(node.id, placed);

    const isLeaf = (child: TreeNode) =>
      child.kind === "sandbox" && this.forest.childrenOf(child).length === 0;
    const leaves = children.filter(isLeaf);
    const folded = leaves.length >= FOLD.fewest ? leaves : [];
    const waiting = children.filter((child) => folded.length === 0 || !isLeaf(child)).reverse();
    const heights = waiting.map((child) => shapeOf(child).height);
    if (folded.length > 0) heights.push(gridOf(folded.length, this.isOpen(node.id)).height);
    // Where the first child starts, if the node is to be midway between it and the last.
    const stacked = heights.reduce((sum, height) => sum + height + GAP.down, -GAP.down);
    const childrenTop = Math.max(this.treeTop, middleOf(placed) - stacked / 2);
    return { placed, left, right, folded, waiting, childrenTop, links: [] as Link[] };
  }

  private placeFold(parent: Placed, members: TreeNode[], highest: number): Fold {
    const { id } = parent.node;
    const open = this.isOpen(id);
    const { cell, gap, columns, width, height } = gridOf(members.length, open);
    const left = parent.x + parent.width;
    const x = left + gapBetween(parent, "fold");
    const y = Math.max(highest, this.skyline.below(left, x + width));
    const born = members.filter((node) => node.state !== UNBORN);
    const heading = born.length > 0 ? describeForks(born) : "";
    const shares = countLooks(born).map(([look, number]): [Look, number] => [look, number / members.length]);
    const fold: Fold = { id, open, heading, shares, x, y, width, height };
    members.forEach((node, index) => {
      this.layout.nodes.set(node.id, {
        node,
        fold,
        form: open ? "card" : "cell",
        x: x + FOLD.padding + (index % columns) * (cell.width + gap),
        y: y + FOLD_HEADING + Math.floor(index / columns) * (cell.height + gap),
        ...cell,
      });
    });
    this.layout.folds.push(fold);
    this.claim(fold, left, x + width);
    return fold;
  }

  private claim(box: Box, left: number, right: number): void {
    this.skyline.take(left, right, box.y + box.height + GAP.down);
    this.layout.width = Math.max(this.layout.width, box.x + box.width);
    this.layout.height = Math.max(this.layout.height, box.y + box.height);
  }
}

/** `nodes` is in reading order: each node, then what hangs from it, from the top down. */
export function layOut(forest: Forest, isOpen: (foldId: string) => boolean): Layout {
  const planner = new Planner(forest, isOpen);
  for (const root of forest.roots) planner.placeTree(root);

  return planner.layout;
}
