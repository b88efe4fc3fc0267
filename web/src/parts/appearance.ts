/** How a node looks. Every look has its own shape, so that colour is never the only sign. */
import type { TreeNode } from "../server/protocol";
import { inherits } from "../state/forest";
import { count } from "./format";

/** Each fits a square of 16 about the origin. */
export const SHAPES = {
  template: "M0-7.5 6.5-3.75V3.75L0 7.5-6.5 3.75V-3.75Z",
  snapshot: "M0-6.5 6.5 0 0 6.5-6.5 0Z",
  running: "M-5.2 0a5.2 5.2 0 1 0 10.4 0a5.2 5.2 0 1 0-10.4 0Z",
  paused: "M-4.8-5h3.6v10h-3.6ZM1.2-5h3.6v10h-3.6Z",
  ended: "M-4.4-4.4h8.8v8.8h-8.8Z",
  failed: "M0-6 6.4 5H-6.4Z",
} as const;

export type Look = keyof typeof SHAPES;
export const LOOKS = Object.keys(SHAPES) as Look[];

/** The state, in a replay, of a node that does not exist yet. */
export const UNBORN = "unborn";

const SHORT_ID_LENGTH = 7;
const TITLE_KEYS = ["name", "label", "title", "patch"];

export function lookOf(node: TreeNode): Look {
  if (node.state === "failed" || node.state === "paused") return node.state;
  if (node.kind !== "sandbox") return node.kind;
  return node.ended_at === null ? "running" : "ended";
}

export function isAlive(node: TreeNode): boolean {
  return node.kind === "sandbox" && node.ended_at === null;
}

export function titleOf(node: TreeNode): string {
  const given = [node.name, ...TITLE_KEYS.map((key) => !inherits(node, key) && node.metadata?.[key])];
  const title = given.find((each): each is string => typeof each === "string" && each.trim() !== "");
  return title ?? node.id.slice(0, SHORT_ID_LENGTH);
}

/** E2B's metadata holds only strings, so a score may be the text of a number. */
export function scoreOf(node: TreeNode): string | undefined {
  const score = node.metadata?.score;
  const value = typeof score === "string" && score.trim() ? Number(score) : score;
  return typeof value === "number" && Number.isFinite(value) ? `${Number(value.toPrecision(3))}` : undefined;
}

export function hasPassed(node: TreeNode): boolean {
  return node.metadata?.passed === true || node.metadata?.passed === "true";
}

export function countLooks(nodes: Iterable<TreeNode>): [Look, number][] {
  const counts = new Map<Look, number>(LOOKS.map((look) => [look, 0]));
  for (const node of nodes) counts.set(lookOf(node), (counts.get(lookOf(node)) ?? 0) + 1);
  return [...counts].filter(([, number]) => number > 0);
}

export function describeLook([look, number]: [Look, number]): string {
  return count(number, look, look === "template" || look === "snapshot" ? `${look}s` : look);
}

/** For example "100 forks: 97 running, 3 failed". */
export function describeForks(forks: TreeNode[]): string {
  return `${count(forks.length, "fork")}: ${countLooks(forks).map(describeLook).join(", ")}`;
}
