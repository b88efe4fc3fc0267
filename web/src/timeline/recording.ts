/** A subtree's past, read from the database, and what it looked like at any instant. */
import { type ScaleLinear, scaleLinear } from "d3-scale";
import { UNBORN } from "../parts/appearance";
import { MOST_STORED_NODES, onceRecorded, SUBTREE, storedNodes } from "../server/lineage";
import type { TreeNode } from "../server/protocol";
import { queryAll } from "../server/rest";
import { Forest } from "../state/forest";
import type { Activity } from "../state/live";
import { plainText } from "../state/transcript";

/** Something that held for a node from a time on: a state, or a line of output. */
interface Moment {
  id: string;
  at: number;
  value: string;
}

/** Longer silences are cut short, or a burst of forks would be a sliver beside an idle hour. */
const LONGEST_SILENCE_S = 2;
const SHARE_OF_A_SILENCE = 0.05;
const MOST_MOMENTS = 50_000;
const PLAYED_GLOW_S = 0.25;

const STATES = `
  SELECT node_id AS id, occurred_at AS at, state AS value FROM events
  WHERE node_id IN (${SUBTREE}) AND kind = 'node_changed' ORDER BY sequence`;

/** The end of each sandbox's last chunk in each of forty slices of the time over which it printed. */
const LINES = `
  WITH printing AS (
    SELECT sandbox_id, min(written_at) AS first, max(written_at) - min(written_at) + 0.001 AS length
    FROM output WHERE sandbox_id IN (${SUBTREE}) GROUP BY sandbox_id)
  SELECT sandbox_id AS id, written_at AS at, substr(text, -200) AS value, max(sequence) AS latest
  FROM printing JOIN output USING (sandbox_id) WHERE trim(text, char(10, 13, 32)) <> ''
  GROUP BY sandbox_id, CAST(40 * (written_at - first) / length AS INTEGER) ORDER BY latest`;

function byNode(moments: Moment[]): Map<string, Moment[]> {
  const groups = new Map<string, Moment[]>();
  for (const moment of moments) groups.get(moment.id)?.push(moment) ?? groups.set(moment.id, [moment]);
  return groups;
}

function lastLineOf(text: string): string {
  return (
    plainText(text)
      .trimEnd()
      .split(/[\r\n]/)
      .at(-1) ?? ""
  );
}

function lastUntil(moments: Moment[] | undefined, time: number): Moment | undefined {
  return moments?.filter(({ at }) => at <= time).at(-1);
}

export class Recording {
  readonly forest: Forest;
  readonly start: number;
  readonly end: number;
  /** From Unix seconds to the seconds of the replay, which skips silences. */
  readonly scale: ScaleLinear<number, number>;
  readonly length: number;
  /** Where on the replay's clock a silence was shortened. */
  readonly skips: number[] = [];
  private readonly states: Map<string, Moment[]>;
  private readonly lines: Map<string, Moment[]>;

  static async load(rootId: string): Promise<Recording> {
    const nodes = await onceRecorded(rootId, () =>
      storedNodes(SUBTREE, rootId).then((all) => all.length > 0 && all),
    );
    const [states, lines] = await Promise.all([
      queryAll<Moment>(STATES, MOST_MOMENTS, rootId),
      // A tree can have printed more than can be sifted in a query's time. It is still worth replaying.
      queryAll<Moment>(LINES, MOST_MOMENTS, rootId).catch(() => undefined),
    ]);
    const whole = nodes.length < MOST_STORED_NODES && states.length < MOST_MOMENTS;
    return new Recording(nodes, states, lines ?? [], whole && (lines?.length ?? MOST_MOMENTS) < MOST_MOMENTS);
  }

  private constructor(
    nodes: TreeNode[],
    states: Moment[],
    lines: Moment[],
    readonly complete: boolean,
  ) {
    this.forest = new Forest(nodes);
    this.states = byNode(states);
    this.lines = byNode(
      lines.map((line) => ({ ...line, value: lastLineOf(line.value) })).filter(({ value }) => value),
    );

    const grown = nodes.length > 1 ? nodes.filter((node) => node.kind !== "template") : nodes;
    const lifetimes = grown.flatMap((node) => [node.created_at, node.ended_at ?? node.created_at]);
    const times = [...new Set([...lifetimes, ...[...states, ...lines].map(({ at }) => at)])].sort(
      (a, b) => a - b,
    );
    this.start = times[0] ?? 0;
    const gaps = times.map((time, index) => time - (times[index - 1] ?? time));
    const busy = gaps.filter((gap) => gap <= LONGEST_SILENCE_S).reduce((sum, gap) => sum + gap, 0);
    const brief = Math.min(LONGEST_SILENCE_S, Math.max(0.01, SHARE_OF_A_SILENCE * busy));
    // A margin after the last event, so that it can be seen.
    this.end = (times.at(-1) ?? 0) + brief;
    times.push(this.end);

    let played = 0;
    const positions = [...gaps, brief].map((gap) => {
      if (gap > LONGEST_SILENCE_S) this.skips.push(played + brief / 2);
      played += gap > LONGEST_SILENCE_S ? brief : gap;
      return played;
    });
    this.length = played;
    this.scale = scaleLinear(times, positions).clamp(true);
  }

  /** The spans in which a sandbox was paused. */
  pausesOf(node: TreeNode): [from: number, to: number][] {
    const states = this.states.get(node.id) ?? [];
    return states.flatMap(({ at, value }, index) =>
      value === "paused" ? [[at, states[index + 1]?.at ?? node.ended_at ?? this.end]] : [],
    );
  }

  /** Nodes of the future are kept, unborn, so that nothing moves as the replay goes on. */
  forestAt(time: number): Forest {
    return new Forest(Array.from(this.forest.nodes.values(), (node) => this.nodeAt(node, time)));
  }

  activityAt(time: number, playing: boolean): Map<string, Activity> {
    const activity = new Map<string, Activity>();
    for (const [id, lines] of this.lines) {
      const printed = lastUntil(lines, time);
      if (!printed) continue;

      const fresh = playing && time - printed.at < PLAYED_GLOW_S;
      activity.set(id, { line: printed.value, at: fresh ? performance.now() : -Infinity });
    }
    return activity;
  }

  /** The database keeps only the last metadata. A score most likely came with the first update after output. */
  private scoredAt({ id }: TreeNode): number {
    const printedAt = this.lines.get(id)?.[0]?.at ?? 0;
    return this.states.get(id)?.find(({ at, value }) => value === "running" && at >= printedAt)?.at ?? 0;
  }

  private nodeAt(node: TreeNode, time: number): TreeNode {
    if (time < node.created_at) return { ...node, state: UNBORN };
    if (node.kind !== "sandbox" || time >= (node.ended_at ?? this.end)) return node;
    const state = lastUntil(this.states.get(node.id), time)?.value === "paused" ? "paused" : "running";

    const { score, passed, ...rest } = node.metadata ?? {};
    const judged = time >= this.scoredAt(node);
    return { ...node, state, ended_at: null, end_reason: null, metadata: judged ? node.metadata : rest };
  }
}
