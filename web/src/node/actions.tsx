/** The buttons that change a node. What cannot be undone asks first. */
import { useState } from "preact/hooks";
import { isAlive, titleOf } from "../parts/appearance";
import { ask } from "../parts/dialog";
import { clock, count } from "../parts/format";
import { call, connection } from "../server/connection";
import type { TreeNode } from "../server/protocol";
import { forest } from "../state/live";
import { announce, report } from "../state/notices";

/** Runs an action, which gives the words that say it is done. */
type Act = (action: () => Promise<string>) => void;

const MOST_CHILDREN = 1000;

async function fork(node: TreeNode, n: number): Promise<string> {
  const children = await (node.kind === "sandbox"
    ? call("sandbox.fork", { sandbox_id: node.id, n })
    : call("sandbox.create", { snapshot_tag: node.name ?? node.id, n }));
  const failed = children.filter((child) => child.error);
  if (failed.length > 0) throw new Error(`${failed.length} of ${n} forks failed: ${failed[0]?.error}`);
  return `Started ${count(n, "fork")}`;
}

function askToSnapshot(node: TreeNode, act: Act): void {
  const snapshot = (tag: string) =>
    call("sandbox.branch", { sandbox_id: node.id, ...(tag && { tag }) }).then(() => "Snapshot saved");
  ask(
    "Take a snapshot",
    <>
      <p>Saves its memory, processes and files, to fork from or roll back to. The sandbox runs on.</p>
      <input name="tag" aria-label="Name" placeholder="Name (optional)" autocomplete="off" />
    </>,
    { label: "Snapshot", run: (fields) => act(() => snapshot(String(fields.get("tag")).trim())) },
  );
}

function askToRollBack(node: TreeNode, snapshots: TreeNode[], act: Act): void {
  const rollBack = (snapshot_tag: string) =>
    call("sandbox.rollback", { sandbox_id: node.id, snapshot_tag }).then(() => "Rolled back");
  ask(
    "Roll back",
    <>
      <p>The snapshot's memory, processes and files replace those that the sandbox has now.</p>
      <select name="snapshot" aria-label="Snapshot">
        {[...snapshots].reverse().map((snapshot) => (
          <option key={snapshot.id} value={snapshot.id}>
            {titleOf(snapshot)}, {clock(snapshot.created_at)}
          </option>
        ))}
      </select>
    </>,
    { label: "Roll back", run: (fields) => act(() => rollBack(String(fields.get("snapshot")))) },
  );
}

function askToKill(node: TreeNode, subtree: boolean, living: number, act: Act): void {
  const kill = () => call("sandbox.kill", { sandbox_id: node.id, subtree }).then(() => "Killed");
  ask(
    subtree ? `Kill ${count(living, "sandbox", "sandboxes")}?` : "Kill this sandbox?",
    <p>{subtree ? "Their" : "Its"} memory and files are lost. Snapshots, output and the lineage stay.</p>,
    { label: "Kill", danger: true, run: () => act(kill) },
  );
}

export function Actions({ node }: { node: TreeNode }) {
  const [busy, setBusy] = useState(false);
  const act: Act = (action) => {
    if (busy) return;
    setBusy(true);
    action()
      .then(announce, report)
      .finally(() => setBusy(false));
  };

  function onFork(event: SubmitEvent): void {
    event.preventDefault();
    const n = Number(new FormData(event.target as HTMLFormElement).get("n"));
    act(() => fork(node, n));
  }

  const running = node.state === "running";
  const snapshots = forest.value.childrenOf(node).filter((child) => child.state === "ready");
  const living = forest.value.walk([node]).filter(isAlive).length;
  const [method, verb, done] = running
    ? (["sandbox.pause", "Pause", "Paused"] as const)
    : (["sandbox.resume", "Resume", "Resumed"] as const);
  const buttons: [label: string, offered: boolean, onClick: () => void][] = [
    ["Snapshot", running, () => askToSnapshot(node, act)],
    [verb, isAlive(node), () => act(() => call(method, { sandbox_id: node.id }).then(() => done))],
    ["Roll back", isAlive(node) && snapshots.length > 0, () => askToRollBack(node, snapshots, act)],
    ["Kill", isAlive(node), () => askToKill(node, false, 1, act)],
    ["Kill subtree", living > Number(isAlive(node)), () => askToKill(node, true, living, act)],
  ];
  return (
    <fieldset class="actions" aria-label="Actions" aria-busy={busy} disabled={connection.value !== "live"}>
      {(running || node.state === "ready") && (
        <form onSubmit={onFork}>
          <button type="submit" class="primary">
            Fork
          </button>
          <input
            name="n"
            type="number"
            aria-label="Number of forks"
            min={1}
            max={MOST_CHILDREN}
            defaultValue="3"
            required
          />
        </form>
      )}
      {buttons
        .filter(([, offered]) => offered)
        .map(([label, , onClick], index) => (
          <button
            key={index}
            type="button"
            class={label.startsWith("Kill") ? "danger" : ""}
            onClick={onClick}
          >
            {label}
          </button>
        ))}
    </fieldset>
  );
}
