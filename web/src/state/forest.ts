import type { TreeNode } from "../server/protocol";

const sourceMetadata = new WeakMap<TreeNode, TreeNode["metadata"]>();

/** Whether a node of some forest has only the value that it was forked with, since forks copy metadata. */
export function inherits(node: TreeNode, key: string): boolean {
  return sourceMetadata.get(node)?.[key] === node.metadata?.[key];
}

/** An unchanging set of nodes, indexed both ways. A node whose parent is absent is a root. */
export class Forest {
  readonly nodes: ReadonlyMap<string, TreeNode>;
  readonly roots: TreeNode[] = [];
  private readonly children = new Map<string, TreeNode[]>();

  constructor(nodes: Iterable<TreeNode>) {
    this.nodes = new Map(Array.from(nodes, (node) => [node.id, node]));
    for (const node of this.nodes.values()) {
      const parent = this.parentOf(node);
      if (parent && !this.children.has(parent.id)) this.children.set(parent.id, []);
      (parent ? this.childrenOf(parent) : this.roots).push(node);
      sourceMetadata.set(node, this.sourceOf(node)?.metadata ?? null);
    }
  }

  get(id: string | null | undefined): TreeNode | undefined {
    return id ? this.nodes.get(id) : undefined;
  }

  parentOf(node: TreeNode): TreeNode | undefined {
    return this.get(node.parent_id);
  }

  childrenOf(node: TreeNode): TreeNode[] {
    return this.children.get(node.id) ?? [];
  }

  /** The sandboxes started from a node. Those of a sandbox hang from its snapshots. */
  forksOf(node: TreeNode): TreeNode[] {
    const children = this.childrenOf(node);
    return node.kind === "sandbox" ? children.flatMap((snapshot) => this.childrenOf(snapshot)) : children;
  }

  /** The sandbox that a node was forked or taken from, or else its template. */
  sourceOf(node: TreeNode): TreeNode | undefined {
    const parent = this.parentOf(node);
    return parent?.kind === "snapshot" ? (this.parentOf(parent) ?? parent) : parent;
  }

  /** The node and its ancestors, nearest first. */
  pathFrom(node: TreeNode | undefined): TreeNode[] {
    const path = [];
    for (let at = node; at; at = this.parentOf(at)) path.push(at);
    return path;
  }

  /** Depth first, and without recursion, since a lineage may be 10,000 deep. */
  walk(from: TreeNode[] = this.roots): TreeNode[] {
    const order = [];
    const stack = [...from].reverse();
    for (let node = stack.pop(); node; node = stack.pop()) {
      order.push(node);
      for (const child of [...this.childrenOf(node)].reverse()) stack.push(child);
    }
    return order;
  }
}
