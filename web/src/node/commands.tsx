/** A sandbox's commands: those in the database, brought up to date by the latest events. */
import { clock, span } from "../parts/format";
import { useLoaded, useTick } from "../parts/hooks";
import { Failure, Hint } from "../parts/marks";
import type { Command, TreeNode } from "../server/protocol";
import { query } from "../server/rest";
import { recentCommands } from "../state/live";

const MOST_COMMANDS = 500;
const RELOAD_MS = 2000;
const LATEST = `SELECT * FROM commands WHERE sandbox_id = ? ORDER BY id DESC LIMIT ${MOST_COMMANDS}`;

/** As it would be typed. The SDKs wrap every command in a shell, which is left out. */
function commandLine({ argv }: Command): string {
  const words: string[] = typeof argv === "string" ? JSON.parse(argv) : argv;
  if (/^(\S*\/)?(ba)?sh (-l )?-l?c$/.test(words.slice(0, -1).join(" "))) return words.at(-1) ?? "";
  return words
    .map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`))
    .join(" ");
}

function Outcome({ command: { signal, exit_code, ended_at } }: { command: Command }) {
  if (signal) return <span class="badge bad">signal {signal}</span>;
  if (exit_code !== null) return <span class={exit_code ? "badge bad" : "badge good"}>exit {exit_code}</span>;
  return <span class="badge">{ended_at === null ? "running" : "cut off"}</span>;
}

export function Commands({ node }: { node: TreeNode }) {
  const tick = useTick(node.ended_at === null && RELOAD_MS);
  const stored = useLoaded(() => query<Command>(LATEST, node.id), [node.id, node.state, tick]);
  const byId = new Map(stored.value?.map((command) => [command.id, command]));
  for (const command of recentCommands.value) {
    if (command.sandbox_id === node.id && !byId.get(command.id)?.ended_at) byId.set(command.id, command);
  }
  const commands = [...byId.values()].sort((a, b) => b.id - a.id).slice(0, MOST_COMMANDS);
  return (
    <div class="scroll">
      <Failure text={stored.failure} />
      {stored.value && commands.length === 0 && <Hint>No commands have run here.</Hint>}
      <ol class="commands">
        {commands.map((command) => (
          <li key={command.id}>
            <code>{commandLine(command)}</code>
            <Outcome command={command} />
            <small>
              {clock(command.started_at)}
              {command.inherited ? " · inherited" : ""}
            </small>
            <small>{span(command.started_at, command.ended_at ?? Date.now() / 1000)}</small>
          </li>
        ))}
      </ol>
      {commands.length === MOST_COMMANDS && <Hint>Earlier ones are in the SQL view “commands”.</Hint>}
    </div>
  );
}
