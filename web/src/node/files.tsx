/** The files that a sandbox has changed since its parent, and how. */
import { useState } from "preact/hooks";
import { count, size } from "../parts/format";
import { useLoaded } from "../parts/hooks";
import { Failure, Hint, IconButton } from "../parts/marks";
import type { FileChange, FileDiff, TreeNode } from "../server/protocol";
import { request } from "../server/rest";
import { hrefTo, route } from "../state/route";

const MOST_DIFF_LINES = 5000;
const LINE_LOOKS: Record<string, string> = { "+": "added", "-": "deleted", "@": "hunk" };

function Diff({ id, path, round }: { id: string; path: string; round: number }) {
  const url = `sandboxes/${id}/diff?path=${encodeURIComponent(path)}`;
  const { value, failure } = useLoaded(() => request<FileDiff>(url), [url, round]);
  if (!value) return <Failure text={failure} />;
  const all = value.diff?.replace(/\n$/, "").split("\n") ?? [];
  const start = all.findIndex((line) => line.startsWith("@@"));
  const lines = start < 0 ? [] : all.slice(start);
  return (
    <div class="diff">
      {lines.slice(0, MOST_DIFF_LINES).map((line, index) => (
        <div key={index} class={`line ${LINE_LOOKS[line.charAt(0)] ?? ""}`}>
          {line}
        </div>
      ))}
      {(value.truncated || lines.length > MOST_DIFF_LINES) && <Hint>Too long to show whole.</Hint>}
      {lines.length === 0 && !value.truncated && (
        <Hint>{value.binary ? "Not a text file." : "No text differs."}</Hint>
      )}
    </div>
  );
}

function Changes({ node }: { node: TreeNode }) {
  const [round, setRound] = useState(0);
  const load = () => request<{ changes: FileChange[]; truncated: boolean }>(`sandboxes/${node.id}/diff`);
  const { value, failure } = useLoaded(load, [node.id, node.state, round]);
  const { file } = route.value;
  return (
    <div class="scroll">
      <header class="caption">
        {value &&
          `${value.truncated ? "The first " : ""}${count(value.changes.length, "change")} since its parent`}
        <span class="spacer" />
        <IconButton icon="refresh" label="Look again" onClick={() => setRound(round + 1)} />
      </header>
      <Failure text={failure} />
      <ul class="files">
        {value?.changes.map(({ path, change, type, size: bytes }) => (
          <li key={path}>
            <a href={hrefTo({ file: path === file ? "" : path })} aria-expanded={path === file}>
              <span class={`change ${change}`}>{change}</span>
              <code>{path}</code>
              <small>{type !== "file" ? type : change !== "deleted" && size(bytes ?? 0)}</small>
            </a>
            {path === file && <Diff id={node.id} path={path} round={round} />}
          </li>
        ))}
      </ul>
    </div>
  );
}

export function Files({ node }: { node: TreeNode }) {
  return node.ended_at === null ? <Changes node={node} /> : <Hint>Its files went when it ended.</Hint>;
}
