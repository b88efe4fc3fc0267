/** What shows before there is a tree. */
import { useState } from "preact/hooks";
import { Icon } from "../parts/marks";
import { request } from "../server/rest";
import { canAct, forest } from "../state/live";
import { report } from "../state/notices";

const SDKS = {
  Python: `pip install e2b
eval "$(coppice env)"
python3 -c 'from e2b import Sandbox
Sandbox.create().fork(count=5)'`,
  JavaScript: `npm install e2b
eval "$(coppice env)"
node -e 'require("e2b").Sandbox.create()
  .then((box) => box.fork({ count: 5 }))'`,
};

export function DemoButton({ primary }: { primary?: boolean }) {
  const [starting, setStarting] = useState(false);

  async function start(): Promise<void> {
    setStarting(true);
    await request("demo", {}).catch(report);
    setStarting(false);
  }

  const ready = forest.value.nodes.size > 0;
  return canAct.value ? (
    <button type="button" class={primary ? "primary" : "quiet"} disabled={starting || !ready} onClick={start}>
      <Icon name="play" />
      {ready ? "Run the demo" : "Preparing the templates…"}
    </button>
  ) : null;
}

export function Welcome() {
  return (
    <section class="welcome">
      <Icon name="logo" />
      <h2>No sandboxes yet</h2>
      <p>
        Each sandbox appears here as it starts, and each fork as a new shoot. The demo repairs a program: it
        forks to try patches, runs the real tests in each, and grows the best branch until they pass.
      </p>
      <DemoButton primary />
      <h3>Or point an E2B SDK at this server</h3>
      <div class="snippets">
        {Object.entries(SDKS).map(([language, code]) => (
          <figure key={language}>
            <figcaption>{language}</figcaption>
            <pre>{code}</pre>
          </figure>
        ))}
      </div>
    </section>
  );
}

export function SignedOut() {
  return (
    <section class="welcome">
      <Icon name="logo" />
      <h2>This page needs the server's key</h2>
      <p>
        Open the address that the server printed at start-up, or a view-only link. Both end in{" "}
        <code>#key=…</code>
      </p>
    </section>
  );
}
