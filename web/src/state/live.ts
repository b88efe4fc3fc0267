/** The page's copy of the server's tree. A burst of events becomes one change of a signal. */
import { batch, computed, effect, signal } from "@preact/signals";
import { call, connection, listen } from "../server/connection";
import { PATH, storedNodes } from "../server/lineage";
import type { Command, Session, TreeNode } from "../server/protocol";
import { Forest } from "./forest";
import { report } from "./notices";
import { route } from "./route";

export interface Activity {
  line: string;
  /** When it was printed, on the clock of performance.now(). */
  at: number;
}

const PUBLISH_MS = 80;
const RECENT_COMMANDS = 2000;
/** The server forgets old nodes without a word, so a page that stays open has to start afresh at times. */
const NODES_BETWEEN_RELOADS = 5000;

export const session = signal<Session | undefined>(undefined);
export const canAct = computed(() => session.value?.can_act === true);
export const loaded = signal(false);
export const forest = signal(new Forest([]));
export const activity = signal<ReadonlyMap<string, Activity>>(new Map());
/** The latest events of commands, which the database may not have yet. */
export const recentCommands = signal<Command[]>([]);

let nodes = new Map<string, TreeNode>();
let lines = new Map<string, Activity>();
let commands: Command[] = [];
let reloadAtSize = Infinity;
const due = new Set<() => void>();

function soon(publish: () => void): void {
  if (due.size === 0) setTimeout(publishAll, PUBLISH_MS);
  due.add(publish);
}

function publishAll(): void {
  const publishers = [...due];
  due.clear();
  batch(() => {
    for (const publish of publishers) publish();
  });
}

function publishNodes(): void {
  forest.value = new Forest(nodes.values());
}

function publishLines(): void {
  activity.value = new Map(lines);
}

function publishCommands(): void {
  commands = commands.slice(-RECENT_COMMANDS);
  recentCommands.value = [...commands];
}

async function subscribe(): Promise<void> {
  reloadAtSize = Infinity;
  session.value = await call("session.info", {});
  const current = await call("tree.subscribe", { activity: true });
  nodes = new Map(current.nodes.map((node) => [node.id, node]));
  lines = new Map(current.nodes.map((node) => [node.id, { line: node.last_line ?? "", at: -Infinity }]));
  commands = [];
  reloadAtSize = nodes.size + NODES_BETWEEN_RELOADS;
  batch(() => {
    publishNodes();
    publishLines();
    publishCommands();
    loaded.value = true;
  });
}

function resubscribe(): void {
  subscribe().catch((error) => connection.peek() === "live" && report(error));
}

/** Brings back a node that has left the live tree, with its ancestors. */
async function recall(id: string): Promise<void> {
  const absent = (await storedNodes(PATH, id)).filter((node) => !nodes.has(node.id));
  for (const node of absent) nodes.set(node.id, node);
  if (absent.length > 0) publishNodes();
}

export function followServer(): void {
  listen("tree.node", ({ node }) => {
    nodes.set(node.id, node);
    soon(publishNodes);
    if (nodes.size > reloadAtSize) resubscribe();
  });
  listen("tree.activity", (printed) => {
    for (const { id, line } of printed.nodes) lines.set(id, { line, at: performance.now() });
    soon(publishLines);
  });
  listen("tree.command", ({ command }) => {
    commands.push(command);
    soon(publishCommands);
  });
  listen("tree.gap", resubscribe);
  connection.subscribe((state) => state === "live" && resubscribe());

  const missing = computed(() => loaded.value && !forest.value.get(route.value.node) && route.value.node);
  effect(() => {
    if (missing.value) recall(missing.value).catch(report);
  });
}
