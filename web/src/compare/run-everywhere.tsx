/** Runs one command in every running fork, and groups the forks by how it ended and what it printed. */
import { useState } from "preact/hooks";
import { count } from "../parts/format";
import { Lines, linesOf } from "../parts/lines";
import { Hint, NodeLink } from "../parts/marks";
import { call } from "../server/connection";
import type { TreeNode } from "../server/protocol";
import { forest } from "../state/live";
import { messageOf } from "../state/notices";

interface Result {
  id: string;
  outcome: string;
  stdout: string;
  stderr: string;
}

const SUCCESS = "exit 0";
const AT_ONCE = 32;
const KEPT_CHARACTERS = 20_000;
const FIRST_SHOWN = { outputs: 3, forks: 12 };

async function runIn(id: string, command: string): Promise<Result> {
  try {
    const { stdout, stderr, exit_code, timed_out } = await call("sandbox.exec", {
      sandbox_id: id,
      args: ["bash", "-c", command],
    });
    const outcome = timed_out ? "timed out" : `exit ${exit_code}`;
    return { id, outcome, stdout: stdout.slice(-KEPT_CHARACTERS), stderr: stderr.slice(-KEPT_CHARACTERS) };
  } catch (error) {
    return { id, outcome: "could not run", stdout: "", stderr: messageOf(error) };
  }
}

/** The largest group comes first. */
function grouped(results: Result[], keyOf: (result: Result) => string): [string, Result[]][] {
  const groups = new Map<string, Result[]>();
  for (const result of results)
    groups.get(keyOf(result))?.push(result) ?? groups.set(keyOf(result), [result]);
  return [...groups].sort(([a, first], [b, second]) => second.length - first.length || a.localeCompare(b));
}

/** The first few of a list, and a button for the rest. */
function useFirst<Item>(items: Item[], few: number, noun: string) {
  const [all, setAll] = useState(false);
  const more = !all && items.length > few && (
    <button type="button" class="link" onClick={() => setAll(true)}>
      {count(items.length - few, `more ${noun}`)}
    </button>
  );
  return [all ? items : items.slice(0, few), more] as const;
}

function SameOutput({ results }: { results: Result[] }) {
  const nodes = results.flatMap(({ id }) => forest.value.get(id) ?? []);
  const [shown, more] = useFirst(nodes, FIRST_SHOWN.forks, "fork");
  const lines = linesOf(results[0]?.stdout ?? "", results[0]?.stderr ?? "");
  return (
    <div class="same-output">
      <div class="log">{lines.length > 0 ? <Lines lines={lines} /> : <Hint>No output.</Hint>}</div>
      <p>
        {shown.map((node) => (
          <NodeLink key={node.id} node={node} />
        ))}
        {more}
      </p>
    </div>
  );
}

function SameOutcome({ outcome, results }: { outcome: string; results: Result[] }) {
  const outputs = grouped(results, ({ stdout, stderr }) => `${stdout.length} ${stdout}${stderr}`);
  const [shown, more] = useFirst(outputs, FIRST_SHOWN.outputs, "output");
  return (
    <article class="tile outcome" aria-label={outcome}>
      <header>
        <span class={outcome === SUCCESS ? "badge good" : "badge bad"}>{outcome}</span>
        <strong>{count(results.length, "fork")}</strong>
        <span class="spacer" />
        {more}
      </header>
      {shown.map(([text, same]) => (
        <SameOutput key={text} results={same} />
      ))}
    </article>
  );
}

export function RunEverywhere({ forks }: { forks: TreeNode[] }) {
  const [results, setResults] = useState<Result[]>([]);
  const [progress, setProgress] = useState("");
  const running = forks.filter((node) => node.state === "running");

  async function onSubmit(event: SubmitEvent): Promise<void> {
    event.preventDefault();
    const command = String(new FormData(event.target as HTMLFormElement).get("command"));
    const waiting = running.entries();
    const finished: Result[] = [];
    let done = 0;
    const work = async () => {
      for (const [index, node] of waiting) {
        finished[index] = await runIn(node.id, command);
        setProgress(`${++done} of ${running.length} done`);
        setResults(finished.filter(Boolean));
      }
    };
    setResults([]);
    setProgress("Running…");
    await Promise.all(Array.from({ length: AT_ONCE }, work));
    setProgress("");
  }

  return (
    <>
      <form class="run" onSubmit={onSubmit}>
        <input
          name="command"
          aria-label="Command"
          placeholder="A command for every running fork"
          autocomplete="off"
          required
        />
        <button type="submit" class="primary" disabled={progress !== "" || running.length === 0}>
          {progress || `Run in ${count(running.length, "fork")}`}
        </button>
      </form>
      <div class="outcomes">
        {grouped(results, ({ outcome }) => outcome).map(([outcome, same]) => (
          <SameOutcome key={outcome} outcome={outcome} results={same} />
        ))}
      </div>
    </>
  );
}
