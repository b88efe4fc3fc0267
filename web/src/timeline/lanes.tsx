/** One lane for each sandbox: its lifetime, its pauses, and the points at which it was forked. */
import { useMemo, useRef, useState } from "preact/hooks";
import { lookOf, SHAPES, titleOf } from "../parts/appearance";
import { count, span } from "../parts/format";
import { useSize } from "../parts/hooks";
import type { TreeNode } from "../server/protocol";
import type { Recording } from "./recording";

const ROW = 22;
/** More lanes than this are squeezed to fit, unless the reader asks for their names. */
const FEW_LANES = 40;
const PADDING = 8;
const LABEL_LENGTH = 22;

interface Geometry {
  recording: Recording;
  row: number;
  xOf(time: number): number;
  yOf(node: TreeNode): number;
}

function ForkPoint({ snapshot, y, geometry }: { snapshot: TreeNode; y: number; geometry: Geometry }) {
  const { recording, row, xOf, yOf } = geometry;
  const x = xOf(snapshot.created_at);
  const children = recording.forest.childrenOf(snapshot);
  const last = children.at(-1);
  const twigs = row < 4 ? [] : children.map((child) => `M${x} ${yOf(child)}H${xOf(child.created_at)}`);
  return (
    <g>
      {last && <path class="stem" d={`M${x} ${y}V${yOf(last)}${twigs.join("")}`} />}
      <path
        class="fork-point"
        d={SHAPES.snapshot}
        transform={`translate(${x} ${y}) scale(${row < ROW ? 0.55 : 1})`}
      >
        <title>Snapshot {titleOf(snapshot)}</title>
      </path>
    </g>
  );
}

function Lane({ node, geometry }: { node: TreeNode; geometry: Geometry }) {
  const { recording, row, xOf, yOf } = geometry;
  const height = row < ROW ? Math.max(0.6, 0.7 * row) : 8;
  const bar = (from: number, to: number) => ({
    x: xOf(from),
    width: Math.max(2, xOf(to) - xOf(from)),
    y: yOf(node) - height / 2,
    height,
    rx: Math.min(3, height / 2),
  });
  const title = [...titleOf(node)];
  const ending =
    node.ended_at === null ? node.state : `${node.end_reason} after ${span(node.created_at, node.ended_at)}`;
  return (
    <a
      class="lane"
      data-id={node.id}
      data-look={lookOf(node)}
      href={`#node=${encodeURIComponent(node.id)}`}
      tabindex={row < ROW ? -1 : 0}
    >
      <title>{`${titleOf(node)}: ${ending}`}</title>
      {row === ROW && <path d={SHAPES[lookOf(node)]} transform={`translate(22 ${yOf(node)}) scale(0.8)`} />}
      {row === ROW && (
        <text x={34} y={yOf(node)}>
          {title.slice(0, LABEL_LENGTH).join("") + (title.length > LABEL_LENGTH ? "…" : "")}
        </text>
      )}
      <rect class="life" {...bar(node.created_at, node.ended_at ?? recording.end)} />
      {recording.pausesOf(node).map(([from, to]) => (
        <rect key={from} class="pause" {...bar(from, to)} />
      ))}
    </a>
  );
}

export function Lanes({ recording, position }: { recording: Recording; position: number }) {
  const [holder, track] = [useRef<HTMLDivElement>(null), useRef<HTMLDivElement>(null)];
  const [named, setNamed] = useState(false);
  const sandboxes = useMemo(
    () => recording.forest.walk().filter((node) => node.kind === "sandbox"),
    [recording],
  );
  const crowded = sandboxes.length > FEW_LANES;
  const room = useSize(holder);
  const { width } = useSize(track);
  const left = track.current?.offsetLeft ?? 0;

  const chart = useMemo(() => {
    const lanes = new Map(sandboxes.map((node, index) => [node.id, index]));
    const squeezed = (room.height - 2 * PADDING) / sandboxes.length;
    const row = crowded && !named ? Math.min(ROW / 2, squeezed) : ROW;
    const geometry: Geometry = {
      recording,
      row,
      xOf: (time) => left + (width * recording.scale(time)) / recording.length,
      yOf: (node) => PADDING + row * ((lanes.get(node.id) ?? 0) + 0.5),
    };
    return (
      width > 0 && (
        <svg
          width={room.width}
          height={Math.floor(2 * PADDING + row * sandboxes.length)}
          aria-label="Lifetimes"
        >
          {sandboxes.map((node) => (
            <Lane key={node.id} node={node} geometry={geometry} />
          ))}
          {sandboxes.flatMap((node) =>
            recording.forest
              .childrenOf(node)
              .map((snapshot) => (
                <ForkPoint key={snapshot.id} snapshot={snapshot} y={geometry.yOf(node)} geometry={geometry} />
              )),
          )}
        </svg>
      )
    );
  }, [recording, named, left, width, room.width, room.height]);

  const percent = (at: number) => `${(100 * at) / recording.length}%`;
  return (
    <div class="lanes">
      <div ref={holder} class="scroll">
        {chart}
      </div>
      {crowded && (
        <p class={named ? "crowd named" : "crowd"}>
          {!named && count(sandboxes.length, "sandbox", "sandboxes")}
          <button type="button" onClick={() => setNamed(!named)}>
            {named ? "Fit all" : "Show names"}
          </button>
        </p>
      )}
      <div ref={track} class="track">
        {recording.skips.map((at) => (
          <div key={at} class="skip" style={{ left: percent(at) }} />
        ))}
        <div class="future" style={{ left: percent(position) }} />
      </div>
    </div>
  );
}
