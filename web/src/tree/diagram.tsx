/** A forest that can be panned, zoomed and walked. The live tree and a replay both use it. */
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { lookOf, titleOf } from "../parts/appearance";
import { Glyph, IconButton, Score } from "../parts/marks";
import type { Forest } from "../state/forest";
import type { Activity } from "../state/live";
import { amend, go, listOf, route, toggled } from "../state/route";
import { theme } from "../state/theme";
import { plainText } from "../state/transcript";
import { type Layout, layOut } from "./layout";
import { itemId, Outline, stepFrom } from "./outline";
import { Scene } from "./scene";

interface Props {
  forest: Forest;
  activity: ReadonlyMap<string, Activity>;
  matches?: ReadonlySet<string> | undefined;
}

interface Hover {
  id: string;
  x: number;
  y: number;
}

const ZOOM_STEP = 1.4;
/** In the address, this opens every fold. */
const ALL = "all";

function toggleFold(layout: Layout, id: string): void {
  const open = layout.folds.filter((fold) => fold.open).map((fold) => fold.id);
  go({ open: toggled(open.join("."), id) });
}

function trailTo(selectedId: string | undefined, forest: Forest, layout: Layout): Set<string> {
  const trail = new Set(forest.pathFrom(forest.get(selectedId)).map((node) => node.id));
  const fold = layout.nodes.get(selectedId ?? "")?.fold;
  return fold ? trail.add(`fold ${fold.id}`) : trail;
}

function Tip({ hover, forest, activity, scene }: Props & { hover: Hover; scene: Scene }) {
  const node = forest.get(hover.id);
  if (!node) return null;
  const { width, height } = scene.camera;
  const side = (at: number, room: number) => (at > room / 2 ? "calc(-100% - 12px)" : "12px");
  const translate = `${side(hover.x, width)} ${side(hover.y, height)}`;
  return (
    <div class="tip" role="tooltip" style={{ left: `${hover.x}px`, top: `${hover.y}px`, translate }}>
      <p>
        <Glyph look={lookOf(node)} />
        <strong>{titleOf(node)}</strong>
        <Score node={node} />
      </p>
      <code>{plainText(activity.get(node.id)?.line ?? "") || node.end_reason || lookOf(node)}</code>
    </div>
  );
}

export function Diagram({ forest, activity, matches }: Props) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const ring = useRef<HTMLDivElement>(null);
  const clicked = useRef("");
  const [scene, setScene] = useState<Scene>();
  const [hover, setHover] = useState<Hover>();
  const { node: selectedId, open } = route.value;
  const layout = useMemo(() => {
    const opened = new Set(listOf(open));
    return layOut(forest, (id) => open === ALL || opened.has(id));
  }, [forest, open]);
  const trail = useMemo(() => trailTo(selectedId, forest, layout), [selectedId, forest, layout]);
  const selected = layout.nodes.get(selectedId ?? "");

  useLayoutEffect(() => {
    const created = new Scene(canvas.current as HTMLCanvasElement, ring.current as HTMLElement);
    setScene(created);
    return () => created.close();
  }, []);
  useLayoutEffect(() => scene?.restyle(), [scene, theme.value]);
  useLayoutEffect(
    () => scene?.show({ layout, activity, trail, matches }, selected),
    [scene, layout, activity, trail, matches],
  );
  useLayoutEffect(() => {
    if (selected) scene?.camera.reveal(selected, selectedId !== clicked.current);
  }, [scene, selected?.node.id]);

  function onClick({ offsetX, offsetY }: MouseEvent): void {
    const placed = scene?.nodeAt(offsetX, offsetY);
    const fold = scene?.foldAt(offsetX, offsetY);
    clicked.current = placed?.node.id ?? "";
    canvas.current?.parentElement?.focus();
    if (fold && !placed) toggleFold(layout, fold.id);
    else go({ node: clicked.current, file: "" });
  }

  function onPointerMove({ offsetX: x, offsetY: y, buttons, pointerType }: PointerEvent): void {
    const pointing = buttons === 0 && pointerType === "mouse";
    const id = pointing ? scene?.nodeAt(x, y)?.node.id : undefined;
    setHover(id ? { id, x, y } : undefined);
    canvas.current?.classList.toggle("pointing", pointing && Boolean(id ?? scene?.foldAt(x, y)));
  }

  function onKeyDown(event: KeyboardEvent): void {
    const { key } = event;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (key.startsWith("Arrow") || key === "Home" || key === "End") {
      const next = stepFrom(selected?.node, key, forest, layout);
      if (next) amend({ node: next.id, file: "" });
    } else if (key === "Enter" || key === " ") {
      const fold = selected?.fold ?? layout.folds.find(({ id }) => id === selectedId);
      if (fold) toggleFold(layout, fold.id);
    } else if (key === "+" || key === "=") scene?.camera.zoomBy(ZOOM_STEP);
    else if (key === "-") scene?.camera.zoomBy(1 / ZOOM_STEP);
    else if (key === "0") scene?.camera.fit();
    else return;
    event.preventDefault();
  }

  const anyFolded = layout.folds.some((fold) => !fold.open);
  return (
    <div class="diagram">
      <div
        class="surface"
        role="tree"
        tabIndex={0}
        aria-label="Templates, sandboxes and snapshots"
        aria-activedescendant={selected && itemId(selected.node.id)}
        onKeyDown={onKeyDown}
      >
        <canvas
          ref={canvas}
          onClick={onClick}
          onPointerMove={onPointerMove}
          onPointerLeave={() => setHover(undefined)}
          onWheel={() => setHover(undefined)}
        />
        <div ref={ring} class="ring" />
        <Outline layout={layout} selectedId={selectedId} />
      </div>
      {hover && scene && <Tip hover={hover} forest={forest} activity={activity} scene={scene} />}
      <div class="controls">
        {layout.folds.length > 0 && (
          <button type="button" class="quiet" onClick={() => go({ open: anyFolded ? ALL : "" })}>
            {anyFolded ? "Unfold all" : "Fold all"}
          </button>
        )}
        <IconButton icon="minus" label="Zoom out" onClick={() => scene?.camera.zoomBy(1 / ZOOM_STEP)} />
        <IconButton icon="plus" label="Zoom in" onClick={() => scene?.camera.zoomBy(ZOOM_STEP)} />
        <button
          type="button"
          class="quiet"
          title="Show the whole tree, and follow it as it grows"
          onClick={() => scene?.camera.fit()}
        >
          Fit
        </button>
      </div>
    </div>
  );
}
