/** A node's figures: a few that are always in view, and the rest. */
import type { ComponentChildren } from "preact";
import { asText, clock, count, duration, size, span } from "../parts/format";
import { useLoaded, useTick } from "../parts/hooks";
import { NodeLink } from "../parts/marks";
import type { TreeNode, Usage } from "../server/protocol";
import { query, request } from "../server/rest";
import { forest } from "../state/live";
import { hrefTo } from "../state/route";

type Fact = [name: string, value: ComponentChildren];

const USAGE_POLL_MS = 3000;

function Facts({ facts, look }: { facts: Fact[]; look: string }) {
  return (
    <dl class={look}>
      {facts
        .filter(([, value]) => value)
        .map(([name, value]) => (
          <div key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </div>
        ))}
    </dl>
  );
}

function useUsage(node: TreeNode): Usage | undefined {
  const running = node.state === "running";
  const tick = useTick(running && USAGE_POLL_MS);
  const load = async () => (running ? request<Usage>(`sandboxes/${node.id}/usage`) : undefined);
  return useLoaded(load, [node.id, running, tick]).value;
}

function Memory({ usage }: { usage: Usage | undefined }) {
  const [own, shared] = [usage?.private_bytes ?? 0, usage?.shared_bytes ?? 0];
  return (
    <figure class="memory" aria-label="Memory">
      <div class="meter">
        <span style={{ width: `${(100 * own) / Math.max(1, own + shared)}%` }} />
      </div>
      <figcaption>
        <span title="Memory that only this sandbox has">
          <strong>{usage ? size(own) : "…"}</strong> private
        </span>
        <span title="Memory that it has in common with its snapshot and other sandboxes">
          <strong>{usage ? size(shared) : "…"}</strong> shared
        </span>
      </figcaption>
    </figure>
  );
}

export function Summary({ node }: { node: TreeNode }) {
  const usage = useUsage(node);
  const pauseMs = node.pause_ms ?? forest.value.parentOf(node)?.pause_ms;
  const source = forest.value.sourceOf(node);
  const facts: Fact[] = [
    ["State", node.state],
    ["From", source && <NodeLink node={source} />],
    ["Forked in", node.fork_ms && duration(node.fork_ms)],
    ["Source paused", pauseMs && source?.kind === "sandbox" && duration(pauseMs)],
  ];
  return (
    <div class="summary">
      <Facts facts={facts} look="figures" />
      {node.state === "running" && <Memory usage={usage} />}
      {node.kind === "sandbox" && node.ended_at !== null && (
        <p class={node.state === "failed" ? "ending bad" : "ending"}>
          Ended after {span(node.created_at, node.ended_at)}: {node.end_reason}
        </p>
      )}
    </div>
  );
}

export function Details({ node }: { node: TreeNode }) {
  const usage = useUsage(node);
  const parent = forest.value.parentOf(node);
  const sizes = useLoaded(
    () => query<Record<string, number>>("SELECT memory_bytes, stored_bytes FROM nodes WHERE id = ?", node.id),
    [node.id],
  ).value?.[0];
  const facts: Fact[] = [
    ["ID", <code key="id">{node.id}</code>],
    ["Kind", node.kind],
    ["Parent", parent && <NodeLink node={parent} />],
    ["Created", clock(node.created_at)],
    ["Ended", node.ended_at && clock(node.ended_at)],
    ["Processes", usage && count(usage.processes, "process", "processes")],
    ["Processor time", usage && duration(usage.cpu_ms)],
    ["Own files", usage && size(usage.disk_bytes)],
    ["Memory captured", sizes?.memory_bytes && size(sizes.memory_bytes)],
    ["Newly stored", sizes?.stored_bytes && size(sizes.stored_bytes)],
    [
      "History",
      <a key="history" href={hrefTo({ view: "timeline", root: node.id, t: "" })}>
        Replay from here
      </a>,
    ],
  ];
  const metadata = Object.entries(node.metadata ?? {}).map(
    ([name, value]): Fact => [name, asText(value) || " "],
  );
  return (
    <div class="scroll padded">
      <Facts facts={facts} look="facts" />
      {metadata.length > 0 && <h3>Metadata</h3>}
      <Facts facts={metadata} look="facts metadata" />
    </div>
  );
}
