import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import { Hint } from "../parts/marks";
import type { TreeNode } from "../server/protocol";
import { ShellSession } from "./shell-session";

function Screen({ id }: { id: string }) {
  const holder = useRef<HTMLDivElement>(null);
  const session = useMemo(() => ShellSession.of(id), [id]);
  useLayoutEffect(() => session.mount(holder.current as HTMLElement), [session]);
  return (
    <div class="console">
      <div ref={holder} class="screen" />
      {session.ending.value && (
        <p>
          {session.ending.value}
          <button type="button" onClick={() => session.start()}>
            New shell
          </button>
        </p>
      )}
    </div>
  );
}

export function TerminalTab({ node }: { node: TreeNode }) {
  return node.state === "running" ? <Screen id={node.id} /> : <Hint>Resume it to use a terminal.</Hint>;
}
