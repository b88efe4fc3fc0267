/** The latest output of many sandboxes. Only the tiles in view are filled and subscribed. */
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { PinButton } from "../node/panel";
import { Lines } from "../parts/lines";
import { Failure, Hint, NodeLink, Score } from "../parts/marks";
import type { TreeNode } from "../server/protocol";
import { useOutput } from "../state/output";

const LINES_PER_TILE = 14;
/** Up to this many tiles, each is given more room. */
const FEW = 8;

export function TileHeader({ node }: { node: TreeNode }) {
  return (
    <header>
      <NodeLink node={node} />
      <Score node={node} />
      <span class="spacer" />
      <PinButton id={node.id} />
    </header>
  );
}

function Contents({ node }: { node: TreeNode }) {
  const { transcript, failure } = useOutput(node.id);
  return (
    <>
      <TileHeader node={node} />
      <div class="log tail">
        <div>
          <Failure text={failure} />
          {transcript?.lines.length ? (
            <Lines lines={transcript.lines.slice(-LINES_PER_TILE)} />
          ) : (
            <Hint>No output.</Hint>
          )}
        </div>
      </div>
    </>
  );
}

function Tile({ node }: { node: TreeNode }) {
  const tile = useRef<HTMLElement>(null);
  const [inView, setInView] = useState(false);
  useEffect(() => {
    const observer = new IntersectionObserver(
      (entries) => setInView(entries.at(-1)?.isIntersecting ?? false),
      {
        root: tile.current?.closest(".scroll") ?? null,
        rootMargin: "300px",
      },
    );
    observer.observe(tile.current as HTMLElement);
    return () => observer.disconnect();
  }, []);
  return useMemo(
    () => (
      <article ref={tile} class="tile">
        {inView && <Contents node={node} />}
      </article>
    ),
    [node, inView],
  );
}

export function Wall({ nodes }: { nodes: TreeNode[] }) {
  return (
    <div class={nodes.length > FEW ? "wall" : "wall roomy"}>
      {nodes.map((node) => (
        <Tile key={node.id} node={node} />
      ))}
    </div>
  );
}
