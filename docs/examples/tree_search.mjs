// Best-first tree search, in which every state is a sandbox and no action ever has to be undone.
//
// eval "$(coppice env)"; npm install @e2b/code-interpreter; node tree_search.mjs
import { Sandbox } from "@e2b/code-interpreter";

const { COPPICE_URL, COPPICE_API_KEY } = process.env;
if (!COPPICE_URL) throw new Error('run eval "$(coppice env)" first, or the SDK would turn to E2B\'s cloud');
const MAX_EXPANSIONS = 50;

// A sliding puzzle that lives in the interpreter's memory. It could as well be a database.
const PUZZLE = `
board, path = [1, 5, 2, 7, 0, 3, 8, 4, 6], []  # 0 is the gap

def steps(a, b):
    return abs(a // 3 - b // 3) + abs(a % 3 - b % 3)

def moves():
    return [tile for at, tile in enumerate(board) if steps(at, board.index(0)) == 1 and [tile] != path[-1:]]

def slide(tile):
    gap, at = board.index(0), board.index(tile)
    board[gap], board[at] = tile, 0
    path.append(tile)

def score():
    return -sum(steps(at, tile - 1) for at, tile in enumerate(board) if tile)
`;

const ask = async (sandbox, expression) => JSON.parse((await sandbox.runCode(expression)).text);

async function act(child, tile) {
  if (child instanceof Error) throw child; // the SDK returns a child's failure in its place
  const score = await ask(child, `slide(${tile}); score()`);
  const reply = await fetch(`${COPPICE_URL}/v1/nodes/${child.sandboxId}`, {
    method: "PATCH",
    headers: { Authorization: `Bearer ${COPPICE_API_KEY}` },
    body: JSON.stringify({ metadata: { move: tile, score } }),
  });
  if (!reply.ok) throw new Error(await reply.text());
  return { score, sandbox: child };
}

const root = await Sandbox.create("python");
await root.runCode(PUZZLE);
const leaves = [{ score: await ask(root, "score()"), sandbox: root }];

let best;
for (let turn = 0; turn < MAX_EXPANSIONS; turn++) {
  best = leaves.sort((a, b) => b.score - a.score).shift();
  console.log(`${String(best.score).padStart(3)} after [${(await ask(best.sandbox, "path")).join(", ")}]`);
  if (best.score === 0) break;
  const moves = await ask(best.sandbox, "moves()"); // a language model would propose these
  const children = await best.sandbox.fork({ count: moves.length });
  leaves.push(...(await Promise.all(children.map((child, i) => act(child, moves[i])))));
  await best.sandbox.kill(); // its children do not need it
}

await Promise.all(leaves.map(({ sandbox }) => sandbox.kill()));
if (best.score !== 0) throw new Error(`not solved in ${MAX_EXPANSIONS} expansions`);
console.log(`solved in ${best.sandbox.sandboxId}; see: coppice tree ${root.sandboxId}`);
