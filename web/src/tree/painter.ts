/** Paints a layout: only what is in view, and text only where it can be read. */
import { hasPassed, lookOf, scoreOf, titleOf, UNBORN } from "../parts/appearance";
import type { TreeNode } from "../server/protocol";
import type { Activity } from "../state/live";
import { type Camera, DETAIL_SCALE } from "./camera";
import { type Box, FOLD_HEADING, type Fold, type Layout, type Link, type Placed } from "./layout";
import { Pen, STYLES } from "./pen";

export interface Picture {
  layout: Layout;
  activity: ReadonlyMap<string, Activity>;
  /** The IDs of the links from the root to the selection. */
  trail: ReadonlySet<string>;
  /** During a search, all other nodes fade. */
  matches: ReadonlySet<string> | undefined;
}

/** How long a node glows after it has printed. */
export const GLOW_MS = 1200;

const FADED = 0.22;
/** Below this scale, a closed fold is a bar of its members' colours. */
const SMALLEST_CELL_SCALE = 0.3;
const SMALLEST_BAR_WITH_SHAPE = 4;
const SMALLEST_TITLE = 10;
const SMALLEST_TITLE_ZOOM = SMALLEST_TITLE / STYLES.title.size;
/** The width of an average letter of the smallest title. */
const LETTER = 5.6;

export class Painter {
  private readonly pen: Pen;
  private now = 0;

  constructor(
    context: CanvasRenderingContext2D,
    private readonly camera: Camera,
  ) {
    this.pen = new Pen(context);
  }

  paint({ layout, activity, trail, matches }: Picture): void {
    const { pen, camera } = this;
    this.now = performance.now();
    pen.begin(camera.width, camera.height);
    for (const link of layout.links) if (!trail.has(link.id)) this.link(link, false);
    for (const link of layout.links) if (trail.has(link.id)) this.link(link, true);
    for (const fold of layout.folds) if (fold.heading) this.fold(fold);
    for (const placed of layout.nodes.values()) {
      const { id, state } = placed.node;
      const box = camera.project(placed);
      if (state === UNBORN || !camera.sees(box, 10)) continue;
      if (placed.form === "cell" && camera.scaleY < SMALLEST_CELL_SCALE && !matches?.has(id)) continue;
      pen.alpha = !matches || matches.has(id) ? 1 : FADED;
      this.node(placed, box, activity.get(id), trail.has(id));
    }
    pen.end();
  }

  private link({ from, to, trunk }: Link, onTrail: boolean): void {
    if ("node" in to ? to.node.state === UNBORN : !to.heading) return;
    const { camera } = this;
    const [source, end] = [camera.project(from), camera.project(to)];
    const edge = source.x + source.width;
    // A point's shape may be narrower than its place, so links run to its middle.
    const x0 = from.form === "point" ? edge - source.width / 2 : edge;
    const x1 = "node" in to && to.form === "point" ? end.x + end.width / 2 : end.x;
    const [y0, y1] = [source.y + source.height / 2, end.y + end.height / 2];
    if (!camera.sees({ x: x0, y: Math.min(y0, y1), width: x1 - x0, height: Math.abs(y1 - y0) }, 10)) return;
    this.pen.elbow(
      x0,
      y0,
      edge + trunk * camera.scaleX,
      x1,
      y1,
      onTrail ? "accent" : "branch",
      onTrail ? 2 : 1,
    );
  }

  private fold(fold: Fold): void {
    const { pen, camera } = this;
    const box = camera.project(fold);
    if (!camera.sees(box, 0)) return;
    const scale = camera.scaleY;
    pen.plate(box, 10 * scale, fold.open ? "sunken" : "panel", "rule");
    if (scale < SMALLEST_CELL_SCALE) {
      this.distantFold(fold, box);
      return;
    }
    const zoom = Math.max(scale, SMALLEST_TITLE_ZOOM);
    const y = box.y + (FOLD_HEADING / 2 + 1) * scale;
    const inset = 13 * camera.scaleX;
    const verbWidth = scale < DETAIL_SCALE ? 0 : 44 * zoom;
    pen.text(fold.heading, "title", zoom, "ink", box.x + inset, y, box.width - 2 * inset - verbWidth);
    if (verbWidth)
      pen.text(fold.open ? "Fold" : "Unfold", "note", zoom, "accent", box.x + box.width - inset, y);
  }

  private distantFold({ open, shares, heading }: Fold, box: Box): void {
    let x = box.x;
    for (const [look, share] of open ? [] : shares) {
      this.pen.rectangle(x, box.y, share * box.width, box.height, look, 0.4);
      x += share * box.width;
    }
    if (box.height < SMALLEST_TITLE - 1) return;
    const text = box.width < LETTER * heading.length ? heading.replace(/:.*/, "") : heading;
    this.pen.text(
      text,
      "title",
      SMALLEST_TITLE_ZOOM,
      "ink",
      box.x + 4,
      box.y + box.height / 2,
      box.width - 4,
    );
  }

  private node({ node, form }: Placed, box: Box, activity: Activity | undefined, onTrail: boolean): void {
    const scale = this.camera.scaleY;
    const glow = activity ? Math.max(0, 1 - (this.now - activity.at) / GLOW_MS) : 0;
    if (form === "cell" || form === "point") {
      this.pen.shape(lookOf(node), box.x + box.width / 2, box.y + box.height / 2, Math.max(scale, 0.4), glow);
    } else if (form === "pill" && scale >= SMALLEST_CELL_SCALE) this.pill(node, box, onTrail);
    else if (scale >= DETAIL_SCALE) this.card(node, box, activity?.line ?? "", glow, onTrail);
    else this.sketch(node, box, glow, onTrail);
  }

  private pill(node: TreeNode, box: Box, onTrail: boolean): void {
    const { pen } = this;
    const middle = box.y + box.height / 2;
    const height = Math.max(box.height, 14);
    const zoom = Math.min(this.camera.scaleX, height / 20);
    pen.plate({ ...box, y: middle - height / 2, height }, height / 2, "panel", onTrail ? "accent" : "rule");
    pen.shape(lookOf(node), box.x + 16 * zoom, middle, zoom, 0);
    pen.text(titleOf(node), "title", zoom, "ink", box.x + 29 * zoom, middle, box.width - 32 * zoom);
  }

  private card(node: TreeNode, box: Box, line: string, glow: number, onTrail: boolean): void {
    const scale = this.camera.scaleY;
    const passed = hasPassed(node);
    const edge = passed || onTrail ? "accent" : node.state === "failed" ? "failed" : "rule";
    this.pen.plate(box, 8 * scale, "panel", edge);

    // Text shrinks more slowly than its card, since a short title that can be read beats a whole one.
    const zoom = Math.max(scale, Math.sqrt(scale));
    const [left, right] = [box.x + 8 * scale, box.x + box.width - 8 * scale];
    const middle = box.y + box.height / 2;
    const [upper, lower] = [middle - 6.8 * zoom, middle + 8.6 * zoom];
    const score = scoreOf(node);
    const mark = score === undefined ? "" : passed ? `✓ ${score}` : score;
    const markWidth = mark ? (6.2 * mark.length + 2) * zoom : 0;
    const indent = 17 * zoom;
    const look = lookOf(node);
    this.pen.shape(look, left + 6 * zoom, upper, 0.9 * zoom, glow);
    this.pen.text(
      titleOf(node),
      "title",
      zoom,
      look === "ended" && !passed ? "muted" : "ink",
      left + indent,
      upper,
      right - left - indent,
    );
    if (mark) this.pen.text(mark, "note", zoom, passed ? "accent" : "ink", right, lower);
    const detail = (look !== "failed" && line) || node.end_reason || look;
    this.pen.text(detail, "line", zoom, "muted", left + zoom, lower, right - left - markWidth);
  }

  /** A card or a pill from afar: a bar with its shape, and its title if that fits. */
  private sketch(node: TreeNode, box: Box, glow: number, onTrail: boolean): void {
    const { pen } = this;
    const look = lookOf(node);
    const middle = box.y + box.height / 2;
    const labelled = box.height >= SMALLEST_TITLE + 2 && box.width > 9 * LETTER;
    if (labelled) {
      pen.plate(box, 0, "panel", onTrail || hasPassed(node) ? "accent" : "rule");
      pen.text(titleOf(node), "title", SMALLEST_TITLE_ZOOM, "ink", box.x + 17, middle, box.width - 20);
    } else {
      const height = Math.min(box.height - 1, 0.8 * box.height);
      const strength = onTrail || box.height < 2 ? 0.8 : 0.35 + 0.5 * glow;
      pen.rectangle(box.x, middle - height / 2, box.width, height, onTrail ? "accent" : look, strength);
    }
    const size = Math.max(node.kind === "sandbox" ? 0.25 : 0.7, Math.min(0.7, box.height / 14));
    if (node.kind !== "sandbox" || box.height >= SMALLEST_BAR_WITH_SHAPE) {
      pen.shape(look, box.x + (labelled ? 9 : 7 * size), middle, size, glow);
    }
  }
}
