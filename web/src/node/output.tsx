/** What a node inherited from the sandboxes before it, then what it has printed itself. */
import { useLayoutEffect, useRef } from "preact/hooks";
import { useLoaded } from "../parts/hooks";
import { Lines } from "../parts/lines";
import { Failure, Hint, NodeLink } from "../parts/marks";
import { onceRecorded, PATH } from "../server/lineage";
import type { TreeNode } from "../server/protocol";
import { runSql } from "../server/rest";
import { forest } from "../state/live";
import { useOutput } from "../state/output";
import { Transcript } from "../state/transcript";

type Chunk = [sandboxId: string, stream: string, hex: string, truncated: number];

const INHERITED_CHUNKS = 500;
const STICKY_DISTANCE = 24;

/**
 * A row that shows ?1 to be recorded. Then, latest first, what each sandbox above it had printed when the
 * snapshot that leads to it was taken.
 */
const INHERITED = `
  SELECT id, NULL, NULL, NULL, ${Number.MAX_SAFE_INTEGER} AS position FROM nodes WHERE id = ?1
  UNION ALL
  SELECT output.sandbox_id, stream, hex(text), truncated, output.sequence
  FROM nodes AS snapshot
  JOIN events AS taken ON taken.node_id = snapshot.id AND taken.kind = 'node_added'
  JOIN output ON output.sandbox_id = snapshot.parent_id AND output.sequence < taken.sequence
  WHERE snapshot.kind = 'snapshot' AND snapshot.id IN (${PATH})
  ORDER BY position DESC LIMIT ${1 + INHERITED_CHUNKS}`;

async function loadInherited(id: string): Promise<Map<string, Transcript>> {
  const { rows: found, truncated: cut } = await onceRecorded(id, () =>
    runSql(INHERITED, [id]).then((result) => result.rows.length > 0 && result),
  );
  const rows = found.slice(1);
  const transcripts = new Map<string, Transcript>();
  for (const [sandboxId, stream, hex, truncated] of (rows as Chunk[]).reverse()) {
    const transcript = transcripts.get(sandboxId) ?? new Transcript();
    if (transcripts.size === 0) transcript.trimmed = cut || rows.length === INHERITED_CHUNKS;
    transcripts.set(sandboxId, transcript);
    if (truncated) transcript.markGap();
    else
      transcript.write(
        stream,
        Uint8Array.from(hex.match(/../g) ?? [], (byte) => Number.parseInt(byte, 16)),
      );
  }
  return transcripts;
}

function Text({ transcript }: { transcript: Transcript }) {
  return (
    <>
      {transcript.trimmed && <div class="line gap">earlier output is in the SQL view “output”</div>}
      <Lines lines={transcript.lines} />
    </>
  );
}

export function Output({ node }: { node: TreeNode }) {
  const own = useOutput(node.kind === "sandbox" ? node.id : undefined);
  const inherited = useLoaded(() => loadInherited(node.id), [node.id]);
  const log = useRef<HTMLDivElement>(null);
  const scrolledTo = useRef(0);

  // Follows the end, unless the reader has scrolled away from where it last was.
  useLayoutEffect(() => {
    const element = log.current as HTMLElement;
    const end = element.scrollHeight - element.clientHeight;
    if (element.scrollTop >= Math.min(end, scrolledTo.current) - STICKY_DISTANCE) element.scrollTop = end;
    scrolledTo.current = end;
  });

  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard must be able to scroll it
    <div ref={log} class="log scroll" tabIndex={0}>
      <Failure text={own.failure || inherited.failure} />
      {[...(inherited.value ?? [])].map(([id, transcript]) => {
        const source = forest.value.get(id);
        return (
          <section key={id} class="inherited">
            <h3>Inherited from {source ? <NodeLink node={source} /> : id}</h3>
            <Text transcript={transcript} />
          </section>
        );
      })}
      {node.kind === "sandbox" && (
        <section class="own">
          {Boolean(inherited.value?.size) && <h3>Since the fork</h3>}
          {own.transcript?.lines.length ? <Text transcript={own.transcript} /> : <Hint>No output.</Hint>}
        </section>
      )}
      {node.kind !== "sandbox" && inherited.value?.size === 0 && <Hint>Nothing was printed before it.</Hint>}
    </div>
  );
}
