/** Replays a tree from the database: the tree as it was above, and its lifetimes below. */
import { useEffect, useMemo, useState } from "preact/hooks";
import { countLooks, describeLook, titleOf, UNBORN } from "../parts/appearance";
import { clock, count, span } from "../parts/format";
import { useLoaded } from "../parts/hooks";
import { Failure, Hint, IconButton, NodeLink } from "../parts/marks";
import type { TreeNode } from "../server/protocol";
import { query } from "../server/rest";
import { forest as liveForest } from "../state/live";
import { amend, go, route } from "../state/route";
import { Diagram } from "../tree/diagram";
import { Lanes } from "./lanes";
import { Recording } from "./recording";

type Root = TreeNode & { size: number };

const TICKS = [0, 0.25, 0.5, 0.75, 1];
const STEPS = 500;
/** However long it took, a replay lasts between these many seconds. */
const PLAY_S = { least: 6, most: 30 };

/** The latest sandboxes that were started from a template and have branched, then the templates in use. */
const ROOTS = `
  SELECT id, kind, name, metadata, created_at, 1 + (SELECT count(*) FROM ancestry WHERE ancestor_id = id) AS size
  FROM (
    SELECT * FROM nodes AS root
    WHERE depth <= 1 AND EXISTS (SELECT 1 FROM nodes WHERE parent_id = root.id)
    ORDER BY depth, created_at DESC LIMIT 100)
  ORDER BY depth DESC, created_at DESC`;

async function loadRoots(): Promise<Root[]> {
  const rows = await query<Omit<Root, "metadata"> & { metadata: string }>(ROOTS);
  return rows.map((row) => ({ ...row, metadata: JSON.parse(row.metadata) }));
}

/** The time in the address is in seconds since the start. Without one, the replay is at its end. */
function timeIn(recording: Recording): number {
  const offset = Number(route.value.t ?? Number.NaN);
  return Number.isNaN(offset)
    ? recording.end
    : Math.min(recording.end, recording.start + Math.max(0, offset));
}

function seek(recording: Recording, position: number): void {
  const offset = recording.scale.invert(position) - recording.start;
  amend({ t: position >= recording.length ? "" : offset.toFixed(4) });
}

function usePlayback(recording: Recording) {
  const [playing, setPlaying] = useState(false);
  useEffect(() => {
    if (!playing) return;
    const { length } = recording;
    const rate = length / Math.max(PLAY_S.least, Math.min(PLAY_S.most, length));
    const from = route.value.t ? recording.scale(timeIn(recording)) : 0;
    const began = performance.now();
    let frame = requestAnimationFrame(function step() {
      const position = from + (rate * (performance.now() - began)) / 1000;
      seek(recording, position);
      if (position < length) frame = requestAnimationFrame(step);
      else setPlaying(false);
    });
    return () => cancelAnimationFrame(frame);
  }, [playing, recording]);
  return [playing, setPlaying] as const;
}

function Replay({ recording }: { recording: Recording }) {
  const [playing, setPlaying] = usePlayback(recording);

  const time = timeIn(recording);
  const position = recording.scale(time);
  const forest = useMemo(() => recording.forestAt(time), [recording, time]);
  const activity = useMemo(() => recording.activityAt(time, playing), [recording, time, playing]);

  const born = [...forest.nodes.values()].filter((node) => node.kind === "sandbox" && node.state !== UNBORN);
  const selected = recording.forest.get(route.value.node);

  function onScrub(step: number): void {
    setPlaying(false);
    seek(recording, step === STEPS ? recording.length : (recording.length * step) / STEPS);
  }

  return (
    <>
      <section class="stage">
        <Diagram forest={forest} activity={activity} />
        <p class="census">
          {countLooks(born).map(describeLook).join(", ")}
          {selected && <NodeLink node={selected} />}
        </p>
      </section>
      <section class="transport" aria-label="Replay">
        <div class="player">
          <IconButton
            icon={playing ? "pause" : "play"}
            label={playing ? "Pause" : "Play"}
            onClick={() => setPlaying(!playing)}
          />
          <time title={clock(time)}>{span(recording.start, time)}</time>
        </div>
        <div class="scrubber">
          <div class="ticks" aria-hidden="true">
            {TICKS.map((share) => (
              <span key={share}>
                {span(recording.start, recording.scale.invert(share * recording.length))}
              </span>
            ))}
          </div>
          <input
            type="range"
            aria-label="Time"
            aria-valuetext={span(recording.start, time)}
            max={STEPS}
            value={Math.round((STEPS * position) / recording.length)}
            onInput={(event) => onScrub(event.currentTarget.valueAsNumber)}
          />
        </div>
      </section>
      <Lanes recording={recording} position={position} />
    </>
  );
}

function Loader({ rootId, round }: { rootId: string; round: number }) {
  const { value, failure } = useLoaded(() => Recording.load(rootId), [rootId, round]);
  return (
    <>
      <Failure text={failure} />
      {value?.complete === false && (
        <p class="banner">This tree is too large to replay whole. Try a branch of it.</p>
      )}
      {value ? <Replay recording={value} /> : !failure && <Hint>Reading the lineage…</Hint>}
    </>
  );
}

export function TimelineView() {
  const [round, setRound] = useState(0);
  const { value: roots, failure } = useLoaded(loadRoots, [round]);
  const tree = liveForest.value;
  const around = tree
    .pathFrom(tree.get(route.value.node))
    .find((node) => roots?.some(({ id }) => id === node.id));
  const rootId = route.value.root ?? around?.id ?? roots?.[0]?.id;
  // The address must name the tree, or a link would show whichever is the newest when it is opened.
  useEffect(() => void (rootId && amend({ root: rootId })), [rootId]);
  return (
    <div class="timeline">
      <header class="heading">
        <h2>Replay</h2>
        {rootId && (
          <select
            aria-label="Tree"
            value={rootId}
            onChange={(event) => go({ root: event.currentTarget.value, t: "" })}
          >
            {!roots?.some(({ id }) => id === rootId) && <option value={rootId}>From {rootId}</option>}
            {roots?.map((root) => (
              <option key={root.id} value={root.id}>
                {root.kind === "template"
                  ? `All from ${root.name}`
                  : `${titleOf(root)}, ${clock(root.created_at)}`}{" "}
                ({count(root.size, "node")})
              </option>
            ))}
          </select>
        )}
        <IconButton icon="refresh" label="Read the database again" onClick={() => setRound(round + 1)} />
      </header>
      <Failure text={failure} />
      {rootId ? (
        <Loader key={rootId} rootId={rootId} round={round} />
      ) : (
        roots && <Hint>Nothing has run yet.</Hint>
      )}
    </div>
  );
}
