// Best of N: prepare once, try N candidates in forks, and keep the winner's whole sandbox.
//
// eval "$(coppice env)"; npm install @e2b/code-interpreter; node best_of_n.mjs
import { Sandbox } from "@e2b/code-interpreter";

const { COPPICE_URL, COPPICE_API_KEY } = process.env;
if (!COPPICE_URL) throw new Error('run eval "$(coppice env)" first, or the SDK would turn to E2B\'s cloud');

// The slow part of a real job: clone, install, load. Every child inherits the result.
const PREPARE = `
x = numpy.linspace(-1, 1, 60)
y = 4 * x**3 - 3 * x + numpy.random.RandomState(1).normal(0, 0.05, x.size)
train, held_out = slice(8, -8), numpy.r_[:8, -8:0]
`;
const SCORE = "float(-abs(numpy.polyval(model, x[held_out]) - y[held_out]).mean())";

// A language model would write these.
const candidates = [1, 2, 3, 4, 5, 6, 7, 8].map((n) => ({
  name: `degree ${n}`,
  code: `model = numpy.polyfit(x[train], y[train], ${n})`,
}));

async function attempt(child, { name, code }) {
  if (child instanceof Error) throw child; // the SDK returns a child's failure in its place
  await child.runCode(code);
  const score = Number((await child.runCode(SCORE)).text);
  // Now the dashboard, `coppice tree` and SQL show it too.
  const reply = await fetch(`${COPPICE_URL}/v1/nodes/${child.sandboxId}`, {
    method: "PATCH",
    headers: { Authorization: `Bearer ${COPPICE_API_KEY}` },
    body: JSON.stringify({ metadata: { candidate: name, score } }),
  });
  if (!reply.ok) throw new Error(await reply.text());
  return { score, name, child };
}

const parent = await Sandbox.create("python");
await parent.runCode(PREPARE);
const children = await parent.fork({ count: candidates.length });

const results = await Promise.all(children.map((child, i) => attempt(child, candidates[i])));
results.sort((a, b) => b.score - a.score);
for (const { name, score } of results) console.log(`${name}: ${score.toFixed(3)}`);

const [winner, ...losers] = results;
await Promise.all([parent, ...losers.map(({ child }) => child)].map((sandbox) => sandbox.kill()));
const model = await winner.child.runCode("model.round(1).tolist()");
console.log(`${winner.name} wins, and runs on in ${winner.child.sandboxId}: ${model.text}`);
