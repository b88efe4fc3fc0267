/** All about the selected node. */
import { isAlive, lookOf, titleOf } from "../parts/appearance";
import { count } from "../parts/format";
import { Glyph, Hint, IconButton, Score } from "../parts/marks";
import type { TreeNode } from "../server/protocol";
import { canAct, forest } from "../state/live";
import { amend, go, hrefTo, listOf, route, toggled } from "../state/route";
import { Actions } from "./actions";
import { Commands } from "./commands";
import { Details, Summary } from "./facts";
import { Files } from "./files";
import { Output } from "./output";
import { TerminalTab } from "./terminal";

const isSandbox = (node: TreeNode) => node.kind === "sandbox";
const OUTPUT = { name: "", label: "Output", Tab: Output, fits: (node: TreeNode) => node.kind !== "template" };
const DETAILS = { name: "details", label: "Details", Tab: Details, fits: () => true };
const TABS = [
  OUTPUT,
  { name: "commands", label: "Commands", Tab: Commands, fits: isSandbox },
  {
    name: "terminal",
    label: "Terminal",
    Tab: TerminalTab,
    fits: (node: TreeNode) => canAct.value && isAlive(node),
  },
  { name: "files", label: "Files", Tab: Files, fits: isSandbox },
  DETAILS,
];

function Tabs({ node }: { node: TreeNode }) {
  const tabs = TABS.filter(({ fits }) => fits(node));
  const current = tabs.find(({ name }) => name === route.value.tab) ?? tabs[0] ?? DETAILS;
  return (
    <>
      <nav class="tabs" aria-label="About this node">
        {tabs.map((tab) => (
          <a key={tab.name} href={hrefTo({ tab: tab.name })} aria-current={tab === current && "page"}>
            {tab.label}
          </a>
        ))}
      </nav>
      <section class="tab" aria-label={current.label}>
        <current.Tab node={node} />
      </section>
    </>
  );
}

export function PinButton({ id }: { id: string }) {
  const { pins } = route.value;
  const pinned = listOf(pins).includes(id);
  return (
    <IconButton
      icon="pin"
      label="Pin to compare"
      pressed={pinned}
      onClick={() => amend({ pins: toggled(pins, id) })}
    />
  );
}

export function NodePanel({ id }: { id: string }) {
  const node = forest.value.get(id);
  const forks = node ? forest.value.forksOf(node).length : 0;
  return (
    <aside class="panel" aria-label="Selected node">
      <header>
        {node && <Glyph look={lookOf(node)} />}
        <h2 title={node && titleOf(node)}>{node ? titleOf(node) : id}</h2>
        {node && <Score node={node} />}
        <span class="spacer" />
        {forks > 0 && <a href={hrefTo({ view: "compare", of: id })}>Compare {count(forks, "fork")}</a>}
        {node?.kind === "sandbox" && <PinButton id={id} />}
        <IconButton icon="close" label="Close" onClick={() => go({ node: "", file: "" })} />
      </header>
      {node ? (
        <>
          <Summary node={node} />
          {canAct.value && <Actions node={node} />}
          <Tabs node={node} />
        </>
      ) : (
        <Hint>There is no such node in the lineage.</Hint>
      )}
    </aside>
  );
}
