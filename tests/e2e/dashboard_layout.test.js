/** The tree's layout on random forests. test_dashboard_tree.py bundles and runs it. */
import assert from "node:assert/strict";
import { test } from "node:test";
import { Forest } from "../../web/src/state/forest";
import { layOut } from "../../web/src/tree/layout";

function grower() {
  const nodes = [];
  const add = (kind, parent, name = null) => {
    nodes.push({ id: `n${nodes.length}`, kind, parent_id: parent?.id ?? null, name, ended_at: null });
    return nodes.at(-1);
  };
  return { nodes, add };
}

function randomForest(seed) {
  let state = seed;
  const pick = (choices) => {
    state = (state * 48271) % 2147483647;
    return choices[state % choices.length];
  };
  const { nodes, add } = grower();
  const sources = ["base", "a-longer-template"].map((name) => add("template", null, name));
  while (nodes.length < 250) {
    const source = pick(sources);
    const parent = source.kind === "sandbox" ? add("snapshot", source, pick([null, null, "kept"])) : source;
    for (let left = pick([0, 1, 1, 2, 3, 5, 12, 40]); left > 0; left--) sources.push(add("sandbox", parent));
  }
  return new Forest(nodes);
}

function overlap(a, b) {
  return a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
}

/** The three straight parts of a link, as boxes without thickness. */
function partsOf({ from, to, trunk }) {
  const [x, y0, y1] = [from.x + from.width, from.y + from.height / 2, to.y + to.height / 2];
  return [
    { x, y: y0, width: trunk, height: 0 },
    { x: x + trunk, y: Math.min(y0, y1), width: 0, height: Math.abs(y1 - y0) },
    { x: x + trunk, y: y1, width: to.x - x - trunk, height: 0 },
  ];
}

test("nothing overlaps, and no link runs through a node", () => {
  for (let seed = 1; seed <= 100; seed++) {
    const forest = randomForest(seed);
    const layout = layOut(forest, () => seed % 2 === 0);
    assert.equal(layout.nodes.size, forest.nodes.size);
    const boxes = [...[...layout.nodes.values()].filter(({ fold }) => !fold), ...layout.folds];
    const parts = layout.links.flatMap(partsOf);
    for (const box of boxes) {
      assert.ok(box.y >= 0 && box.y + box.height <= layout.height && box.x + box.width <= layout.width);
      assert.ok(!boxes.some((other) => other !== box && overlap(box, other)), `nodes overlap, seed ${seed}`);
      assert.ok(!parts.some((part) => overlap(box, part)), `a link crosses a node, seed ${seed}`);
    }
  }
});

test("the deepest lineage that the server allows is one straight line", () => {
  const { nodes, add } = grower();
  let last = add("template", null, "base");
  while (nodes.length <= 10_000) last = add(last.kind === "sandbox" ? "snapshot" : "sandbox", last);
  const placed = [...layOut(new Forest(nodes), () => false).nodes.values()];
  assert.equal(placed.length, nodes.length);
  assert.equal(new Set(placed.map(({ y, height }) => y + height / 2)).size, 1);
});
