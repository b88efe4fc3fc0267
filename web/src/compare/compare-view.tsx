/** Pinned sandboxes side by side, and all the forks of one node at once. */
import { Commands } from "../node/commands";
import { Files } from "../node/files";
import { Output } from "../node/output";
import { describeForks, titleOf } from "../parts/appearance";
import { count } from "../parts/format";
import { Hint } from "../parts/marks";
import type { TreeNode } from "../server/protocol";
import { canAct, forest } from "../state/live";
import { go, hrefTo, listOf, route } from "../state/route";
import { RunEverywhere } from "./run-everywhere";
import { TileHeader, Wall } from "./wall";

const OUTPUT = { name: "", label: "Output", Aspect: Output };
const ASPECTS = [
  OUTPUT,
  { name: "commands", label: "Commands", Aspect: Commands },
  { name: "files", label: "Files", Aspect: Files },
];

/** The node that the address names; or the selection, or its source; or whichever has the most forks. */
function chooseParent(parents: TreeNode[]): TreeNode | undefined {
  const tree = forest.value;
  const selected = tree.get(route.value.node);
  const wished = [tree.get(route.value.of), selected, selected && tree.sourceOf(selected)];
  const largest = [...parents].reverse().sort((a, b) => tree.forksOf(b).length - tree.forksOf(a).length)[0];
  return wished.find((node) => node && tree.forksOf(node).length > 0) ?? largest;
}

function Pinned({ nodes }: { nodes: TreeNode[] }) {
  const current = ASPECTS.find(({ name }) => name === route.value.tab) ?? OUTPUT;
  return (
    <section aria-label="Pinned">
      <header class="heading">
        <h2>Pinned</h2>
        <nav class="segments" aria-label="What to compare">
          {ASPECTS.map((aspect) => (
            <a
              key={aspect.name}
              href={hrefTo({ tab: aspect.name })}
              aria-current={aspect === current && "page"}
            >
              {aspect.label}
            </a>
          ))}
        </nav>
        <span class="spacer" />
        <a href={hrefTo({ pins: "" })}>Unpin all</a>
      </header>
      <div class="pinned">
        {nodes.map((node) => (
          <article key={node.id} class="tile" aria-label={titleOf(node)}>
            <TileHeader node={node} />
            <current.Aspect node={node} />
          </article>
        ))}
      </div>
    </section>
  );
}

function Forks({ parent, parents }: { parent: TreeNode; parents: TreeNode[] }) {
  const forks = forest.value.forksOf(parent);
  return (
    <section aria-label="Forks">
      <header class="heading">
        <h2>Forks of</h2>
        <select
          aria-label="Parent"
          value={parent.id}
          onChange={(event) => go({ of: event.currentTarget.value })}
        >
          {[...new Set([...parents, parent])].map((node) => (
            <option key={node.id} value={node.id}>
              {titleOf(node)}
              {node !== parent && ` (${count(forest.value.forksOf(node).length, "fork")})`}
            </option>
          ))}
        </select>
        <p>{describeForks(forks)}</p>
      </header>
      {canAct.value && <RunEverywhere key={parent.id} forks={forks} />}
      <Wall nodes={forks} />
    </section>
  );
}

export function CompareView() {
  const tree = forest.value;
  const parents = tree.walk().filter((node) => node.kind !== "snapshot" && tree.forksOf(node).length > 0);
  const parent = chooseParent(parents);
  const pinned = listOf(route.value.pins).flatMap((id) => tree.get(id) ?? []);
  return (
    <div class="compare scroll">
      {pinned.length > 0 && <Pinned nodes={pinned} />}
      {parent ? (
        <Forks parent={parent} parents={parents} />
      ) : (
        <Hint>Fork a sandbox, and its forks line up here.</Hint>
      )}
    </div>
  );
}
