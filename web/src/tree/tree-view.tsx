/** The live tree, its search, and the panel of the selected node. */
import { useMemo } from "preact/hooks";
import { NodePanel } from "../node/panel";
import { LOOKS, lookOf } from "../parts/appearance";
import { asText, count } from "../parts/format";
import { Glyph, Icon } from "../parts/marks";
import type { TreeNode } from "../server/protocol";
import { DemoButton, Welcome } from "../shell/welcome";
import { activity, forest } from "../state/live";
import { amend, go, route } from "../state/route";
import { Diagram } from "./diagram";

function searchableText(node: TreeNode): string {
  const metadata = Object.entries(node.metadata ?? {}).map(([name, value]) => `${name}=${asText(value)}`);
  const line = activity.value.get(node.id)?.line;
  return [node.id, node.name, lookOf(node), node.end_reason, line, ...metadata].join("\n").toLowerCase();
}

function search(text: string | undefined): Set<string> | undefined {
  const words = text?.toLowerCase().match(/\S+/g);
  if (!words) return undefined;
  const found = forest.value.walk().filter((node) => {
    const searchable = searchableText(node);
    return words.every((word) => searchable.includes(word));
  });
  return new Set(found.map((node) => node.id));
}

function Search({ matches }: { matches: Set<string> | undefined }) {
  const ids = [...(matches ?? [])];
  const position = ids.indexOf(route.value.node ?? "");

  function onKeyDown({ key, shiftKey }: KeyboardEvent): void {
    if (key !== "Enter" || ids.length === 0) return;
    go({ node: ids.at(shiftKey ? Math.max(0, position) - 1 : (position + 1) % ids.length), file: "" });
  }

  return (
    <label class="search">
      <Icon name="search" />
      <input
        id="search"
        type="search"
        aria-label="Search the tree"
        placeholder="Search nodes"
        autocomplete="off"
        value={route.value.q ?? ""}
        onInput={(event) => amend({ q: event.currentTarget.value })}
        onKeyDown={onKeyDown}
      />
      <span aria-live="polite">
        {!matches && <kbd>/</kbd>}
        {matches &&
          (position < 0 ? count(ids.length, "match", "matches") : `${position + 1} of ${ids.length}`)}
      </span>
    </label>
  );
}

function LiveDiagram() {
  const { q } = route.value;
  const matches = useMemo(() => search(q), [q, forest.value, activity.value]);
  return (
    <section class="stage">
      <Search matches={matches} />
      <div class="controls upper">
        <DemoButton />
      </div>
      <Diagram forest={forest.value} activity={activity.value} matches={matches} />
      <ul class="legend" aria-label="Legend">
        {LOOKS.map((look) => (
          <li key={look}>
            <Glyph look={look} />
            {look}
          </li>
        ))}
      </ul>
    </section>
  );
}

export function TreeView() {
  const { node } = route.value;
  const empty = forest.value.nodes.size === forest.value.roots.length;
  return (
    <div class="tree-view">
      {empty ? <Welcome /> : <LiveDiagram />}
      {node && <NodePanel key={node} id={node} />}
    </div>
  );
}
