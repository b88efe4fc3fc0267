/** A console for the lineage. The address holds the query that was last run, and its parameters. */
import { useEffect, useMemo, useState } from "preact/hooks";
import { count, duration } from "../parts/format";
import { useLoaded } from "../parts/hooks";
import { Failure } from "../parts/marks";
import { runSql } from "../server/rest";
import { forest } from "../state/live";
import { go, route } from "../state/route";
import { EXAMPLES, FIRST_QUERY, parametersOf } from "./examples";
import { MOST_ROWS, Results } from "./results";

type Arguments = Record<string, string>;

const VIEWS = ["nodes", "ancestry", "commands", "output", "events"];

/** Nodes for which a ready-made query has something to show: the selection, or else parts of the newest tree. */
function suggestions(sql: string): Arguments {
  const tree = forest.peek();
  const sandboxes = [...tree.nodes.values()].filter((node) => node.kind === "sandbox");
  const chosen = tree.get(route.peek().node);
  const leaf = chosen ?? sandboxes.at(-1);
  const top = tree.pathFrom(leaf).at(-2) ?? leaf;
  const other = tree.walk(top ? [top] : []).filter((node) => node !== leaf && node.kind === "sandbox");
  const looksDown = /ancestor_id = :id\b/.test(sql);
  const id = looksDown && !(chosen && tree.childrenOf(chosen).length > 0) ? top : leaf;
  return { id: id?.id ?? "", other: other.at(-1)?.id ?? "" };
}

function argumentsFor(sql: string, given: Arguments): Arguments {
  const suggested = suggestions(sql);
  return Object.fromEntries(parametersOf(sql).map((name) => [name, given[name] ?? suggested[name] ?? ""]));
}

/** Digits are bound as a number, since SQLite holds any text to be greater than any number. */
async function timedRun(sql: string, values: Arguments) {
  const typed = Object.entries(values).map(([name, text]) => [
    name,
    /^-?\d+(\.\d+)?$/.test(text) ? +text : text,
  ]);
  const began = performance.now();
  const result = await runSql(sql, Object.fromEntries(typed));
  return { result, ms: performance.now() - began };
}

function Columns({ view }: { view: string }) {
  const [open, setOpen] = useState(view === VIEWS[0]);
  const { value } = useLoaded(
    async () => (open ? runSql(`SELECT * FROM ${view} LIMIT 0`, []) : undefined),
    [open],
  );
  return (
    <details open={open} onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>{view}</summary>
      <p>{value?.columns.join(", ")}</p>
    </details>
  );
}

export function SqlView() {
  const { sql = FIRST_QUERY, args } = route.value;
  const values = useMemo(() => argumentsFor(sql, Object.fromEntries(new URLSearchParams(args))), [sql, args]);
  const [draft, setDraft] = useState({ sql, values });
  const [round, setRound] = useState(0);
  useEffect(() => setDraft({ sql, values }), [sql, values]);
  const { value, failure } = useLoaded(() => timedRun(sql, values), [sql, values, round]);
  const table = useMemo(() => value && <Results result={value.result} />, [value]);
  const draftValues = argumentsFor(draft.sql, draft.values);

  function run(text: string, given: Arguments): void {
    go({ sql: text, args: `${new URLSearchParams(argumentsFor(text, given))}` });
    setDraft({ sql: text, values: given });
    setRound(round + 1);
  }

  function onSubmit(event: Event): void {
    event.preventDefault();
    run(draft.sql, draftValues);
  }

  const rows = value?.result.rows.length ?? 0;
  const cut = value?.result.truncated || rows > MOST_ROWS;
  return (
    <div class="sql">
      <aside class="scroll" aria-label="Ready-made queries">
        <h2>Queries</h2>
        {EXAMPLES.map((example) => (
          <button
            key={example.title}
            type="button"
            aria-current={example.sql === sql}
            onClick={() => run(example.sql, {})}
          >
            <strong>{example.title}</strong>
            <small>{example.summary}</small>
          </button>
        ))}
        <div class="schema">
          <h2>Views</h2>
          {VIEWS.map((view) => (
            <Columns key={view} view={view} />
          ))}
        </div>
      </aside>
      <form onSubmit={onSubmit}>
        <textarea
          aria-label="Query"
          spellcheck={false}
          rows={Math.max(5, Math.min(15, draft.sql.split("\n").length))}
          value={draft.sql}
          onInput={(event) => setDraft({ ...draft, sql: event.currentTarget.value })}
          onKeyDown={(event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && onSubmit(event)}
        />
        <div class="parameters">
          <button type="submit" class="primary" title="Ctrl+Enter">
            Run
          </button>
          {Object.entries(draftValues).map(([name, text]) => (
            <label key={name}>
              :{name}
              <input
                value={text}
                spellcheck={false}
                onInput={(event) =>
                  setDraft({ ...draft, values: { ...draftValues, [name]: event.currentTarget.value } })
                }
              />
            </label>
          ))}
          <span class="spacer" />
          <p aria-live="polite">
            {value &&
              `${cut ? "The first " : ""}${count(Math.min(rows, MOST_ROWS), "row")} in ${duration(value.ms)}`}
          </p>
        </div>
      </form>
      <section class="results scroll" aria-label="Results">
        <Failure text={failure} />
        {table}
      </section>
    </div>
  );
}
