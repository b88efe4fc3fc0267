/** Keeps a copy of the server's tree, and redraws the page from it at most once a frame. */
import { offersKey, selectedId, selectNode, takeKey } from "./address";
import { tally } from "./appearance";
import { Connection, type ConnectionState } from "./connection";
import { showDetails } from "./details";
import { element } from "./dom";
import { OutputView } from "./output-view";
import type { TreeNode } from "./protocol";
import { drawLegend, TreeView } from "./tree-view";

const STATE_LABELS: Record<ConnectionState, string> = {
  live: "Live",
  reconnecting: "Reconnecting",
  refused: "Signed out",
};

const key = takeKey();
const connection = new Connection(key ?? "", showConnection);
const tree = new TreeView(element<SVGSVGElement>("tree"), selectNode);
const output = new OutputView(connection);
let nodes = new Map<string, TreeNode>();
let drawPending = false;

function draw(): void {
  drawPending = false;
  const all = [...nodes.values()];
  const selected = nodes.get(selectedId() ?? "");
  const onlyTemplates = all.every((node) => node.kind === "template");
  element("empty").hidden = !onlyTemplates || !element("signed-out").hidden;
  element("totals").textContent = tally(all);
  tree.draw(nodes, selectedId());
  showDetails(selected);
  output.follow(selected?.kind === "sandbox" ? selected.id : undefined);
}

function drawSoon(): void {
  if (!drawPending) requestAnimationFrame(draw);
  drawPending = true;
}

async function subscribe(): Promise<void> {
  const current = await connection.call("tree.subscribe", {});
  nodes = new Map(current.nodes.map((node) => [node.id, node]));
  output.resubscribe();
  drawSoon();
}

function showConnection(state: ConnectionState): void {
  const badge = element("connection");
  badge.dataset.state = state;
  badge.textContent = STATE_LABELS[state];
  element("signed-out").hidden = state !== "refused";
  if (state === "refused") element("empty").hidden = true;
  if (state === "live") subscribe().catch(console.error);
}

connection.on("tree.node", ({ node }) => {
  nodes.set(node.id, node);
  drawSoon();
});
addEventListener("hashchange", () => (offersKey() ? location.reload() : drawSoon()));
element("fit").addEventListener("click", () => tree.fit());
drawLegend(element("legend"));

if (key) connection.open();
else showConnection("refused");
