/** Paints a layout on a canvas: only what is in view, and text only where it can be read. */
import { hasPassed, LOOKS, lookOf, SHAPES, scoreOf, titleOf, UNBORN } from "../parts/appearance";
import type { TreeNode } from "../server/protocol";
import type { Activity } from "../state/live";
import { themeValue } from "../state/theme";
import { plainText } from "../state/transcript";
import { type Camera, DETAIL_SCALE } from "./camera";
import { type Box, FOLD_HEADING, type Fold, type Layout, type Link, type Placed } from "./layout";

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

const COLOURS = [...LOOKS, "ground", "panel", "sunken", "ink", "muted", "rule", "branch", "accent"] as const;
const OUTLINES = new Map(LOOKS.map((look) => [look, new Path2D(SHAPES[look])]));
const STYLES = {
  title: { weight: 550, size: 12.5, family: "sans" },
  note: { weight: 500, size: 11.5, family: "sans" },
  line: { weight: 400, size: 10.5, family: "mono" },
} as const;
const FADED = 0.22;
/** Below this, a closed fold is a bar of its members' colours. */
const SMALLEST_CELL_SCALE = 0.3;
const SMALLEST_TITLE = 10;
const MOST_CLIPPED_TEXTS = 20_000;
const LONGEST_TEXT = 80;

type Colour = (typeof COLOURS)[number];
type Style = keyof typeof STYLES;

export class Painter {
  private readonly colours = Object.fromEntries(COLOURS.map((name) => [name, themeValue(name)]));
  private readonly families = { sans: themeValue("sans"), mono: themeValue("mono") };
  private readonly clipped = new Map<string, string>();
  /** Text is drawn last and by font, since changing the font is slow. */
  private readonly texts = new Map<string, (() => void)[]>();
  private ratio = 1;

  constructor(
    private readonly pen: CanvasRenderingContext2D,
    private readonly camera: Camera,
  ) {}

  paint(picture: Picture): void {
    const { pen, camera } = this;
    const { layout, trail, matches } = picture;
    this.ratio = pen.canvas.width / camera.width;
    pen.setTransform(this.ratio, 0, 0, this.ratio, 0, 0);
    pen.globalAlpha = 1;
    this.fill("ground");
    pen.fillRect(0, 0, camera.width, camera.height);

    for (const link of layout.links) if (!trail.has(link.id)) this.link(link, false);
    for (const link of layout.links) if (trail.has(link.id)) this.link(link, true);
    for (const fold of layout.folds) if (fold.heading) this.fold(fold);
    for (const placed of layout.nodes.values()) {
      const box = camera.project(placed);
      if (placed.node.state === UNBORN || !camera.sees(box, 10)) continue;
      if (placed.form === "cell" && camera.scaleY < SMALLEST_CELL_SCALE && !matches?.has(placed.node.id))
        continue;
      pen.globalAlpha = !matches || matches.has(placed.node.id) ? 1 : FADED;
      this.node(placed, box, picture.activity.get(placed.node.id), trail.has(placed.node.id));
    }

    pen.textBaseline = "middle";
    for (const [font, writes] of this.texts) {
      pen.font = font;
      for (const write of writes) write();
    }
    this.texts.clear();
  }

  private link({ from, to }: Link, onTrail: boolean): void {
    const target = to as Placed | Fold;
    if ("node" in target ? target.node.state === UNBORN : !target.heading) return;
    const { pen, camera } = this;
    const [source, end] = [camera.project(from), camera.project(to)];
    const inset = (box: Box) => ((box as Placed).form === "point" ? (box.width * camera.scaleX) / 2 : 0);
    const [x0, y0] = [source.x + source.width, source.y + source.height / 2];
    const [x1, y1] = [end.x, end.y + end.height / 2];
    if (!camera.sees({ x: x0, y: Math.min(y0, y1), width: x1 - x0, height: Math.abs(y1 - y0) }, 10)) return;

    const middle = (x0 + x1) / 2;
    const radius = Math.min(10 * camera.scaleX, (x1 - x0) / 2, Math.abs(y1 - y0) / 2);
    const bend = Math.sign(y1 - y0) * radius;
    pen.strokeStyle = this.colours[onTrail ? "accent" : "branch"] ?? "";
    // Lines of one device pixel take a much faster path when there is no GPU.
    pen.lineWidth = onTrail ? 2 : camera.scaleY < DETAIL_SCALE ? 1 / this.ratio : 1.25;
    pen.beginPath();
    pen.moveTo(x0 - inset(from), y0);
    pen.lineTo(middle - radius, y0);
    pen.quadraticCurveTo(middle, y0, middle, y0 + bend);
    pen.lineTo(middle, y1 - bend);
    pen.quadraticCurveTo(middle, y1, middle + radius, y1);
    pen.lineTo(x1 + inset(to), y1);
    pen.stroke();
  }

  private fold(fold: Fold): void {
    const box = this.camera.project(fold);
    if (!this.camera.sees(box, 0)) return;
    const scale = this.camera.scaleY;
    this.plate(box, 10 * scale, fold.open ? "sunken" : "panel", "rule");
    if (scale < SMALLEST_CELL_SCALE) {
      this.distantFold(fold, box);
      return;
    }

    const zoom = Math.max(scale, SMALLEST_TITLE / STYLES.title.size);
    const y = box.y + (FOLD_HEADING / 2 + 1) * scale;
    const verbWidth = scale < DETAIL_SCALE ? 0 : 44 * zoom;
    const inset = 13 * this.camera.scaleX;
    this.text(fold.heading, "title", zoom, "ink", box.x + inset, y, box.width - 2 * inset - verbWidth);
    if (verbWidth)
      this.text(fold.open ? "Fold" : "Unfold", "note", zoom, "accent", box.x + box.width - inset, y);
  }

  private distantFold(fold: Fold, box: Box): void {
    const { pen } = this;
    let x = box.x;
    pen.globalAlpha = 0.4;
    for (const [look, share] of fold.open ? [] : fold.shares) {
      this.fill(look);
      pen.fillRect(x, box.y, share * box.width, box.height);
      x += share * box.width;
    }
    pen.globalAlpha = 1;
    if (box.height < 6) return;
    const zoom = SMALLEST_TITLE / STYLES.title.size;
    this.text(fold.heading, "title", zoom, "ink", box.x + 8, box.y + box.height / 2, box.width - 12);
  }

  private node({ node, form }: Placed, box: Box, activity: Activity | undefined, onTrail: boolean): void {
    const scale = this.camera.scaleY;
    const middle = box.y + box.height / 2;
    const glow = activity ? Math.max(0, 1 - (performance.now() - activity.at) / GLOW_MS) : 0;
    if (form === "cell" || form === "point") {
      this.glyph(node, box.x + box.width / 2, middle, Math.max(scale, 0.4), glow);
    } else if (form === "card" && scale >= DETAIL_SCALE) {
      this.card(node, box, activity?.line ?? "", glow, onTrail);
    } else if (form === "pill" && this.camera.scaleX >= DETAIL_SCALE && scale >= 0.3) {
      const height = Math.max(box.height, 14);
      this.plate(
        { ...box, y: middle - height / 2, height },
        height / 2,
        "panel",
        onTrail ? "accent" : "rule",
      );
      const zoom = Math.min(this.camera.scaleX, height / 20);
      this.glyph(node, box.x + 16 * zoom, middle, zoom, 0);
      this.text(titleOf(node), "title", zoom, "ink", box.x + 29 * zoom, middle, box.width - 34 * zoom);
    } else {
      this.sketch(node, box, glow, onTrail);
    }
  }

  private card(node: TreeNode, box: Box, line: string, glow: number, onTrail: boolean): void {
    const scale = this.camera.scaleY;
    const passed = hasPassed(node);
    const edge = passed || onTrail ? "accent" : node.state === "failed" ? "failed" : "rule";
    this.plate(box, 8 * scale, "panel", edge);

    // Text shrinks more slowly than its card, since a short title that can be read beats a whole one.
    const zoom = Math.max(scale, Math.sqrt(scale));
    const [left, right] = [box.x + 8 * scale, box.x + box.width - 8 * scale];
    const middle = box.y + box.height / 2;
    const [upper, lower] = [middle - 7.4 * zoom, middle + 8.6 * zoom];
    const score = scoreOf(node);
    const mark = score === undefined ? "" : passed ? `✓ ${score}` : score;
    const markWidth = mark ? (6.2 * mark.length + 2) * zoom : 0;
    const indent = 17 * zoom;
    const look = lookOf(node);
    this.glyph(node, left + 6 * zoom, upper, 0.9 * zoom, glow);
    this.text(
      titleOf(node),
      "title",
      zoom,
      look === "ended" && !passed ? "muted" : "ink",
      left + indent,
      upper,
      right - left - indent,
    );
    if (mark) this.text(mark, "note", zoom, passed ? "accent" : "ink", right, lower);
    const detail = (look !== "failed" && line) || node.end_reason || look;
    this.text(detail, "line", zoom, "muted", left + zoom, lower, right - left - markWidth);
  }

  /** A card or a pill from afar: a bar with its shape, and its title if that fits. */
  private sketch(node: TreeNode, box: Box, glow: number, onTrail: boolean): void {
    const middle = box.y + box.height / 2;
    const labelled = box.height >= SMALLEST_TITLE + 2 && box.width > 50;
    if (labelled) {
      this.plate(box, 4, "panel", onTrail || hasPassed(node) ? "accent" : "rule");
      const zoom = SMALLEST_TITLE / STYLES.title.size;
      this.text(titleOf(node), "title", zoom, "ink", box.x + 17, middle, box.width - 20);
    } else {
      const height = Math.max(1, Math.min(box.height - 1, 0.8 * box.height));
      this.fill(onTrail ? "accent" : lookOf(node));
      const alpha = this.pen.globalAlpha;
      this.pen.globalAlpha = alpha * (onTrail || box.height < 2 ? 0.8 : 0.35 + 0.5 * glow);
      this.pen.fillRect(box.x, middle - height / 2, box.width, height);
      this.pen.globalAlpha = alpha;
    }
    const size = Math.max(node.kind === "sandbox" ? 0.25 : 0.7, Math.min(0.7, box.height / 14));
    this.glyph(node, box.x + (labelled ? 9 : 7 * size), middle, size, glow);
  }

  private plate(box: Box, radius: number, inside: Colour, edge: Colour): void {
    const { pen } = this;
    const snap = (value: number) => (Math.round(value * this.ratio) + 0.5) / this.ratio;
    const [x, y] = [snap(box.x), snap(box.y)];
    pen.beginPath();
    pen.roundRect(x, y, snap(box.x + box.width) - x, snap(box.y + box.height) - y, radius);
    this.fill(inside);
    pen.fill();
    pen.strokeStyle = this.colours[edge] ?? "";
    pen.lineWidth = 1;
    pen.stroke();
  }

  private glyph(node: TreeNode, x: number, y: number, size: number, glow: number): void {
    const { pen, ratio } = this;
    const look = lookOf(node);
    this.fill(look);
    if (size < 0.3) {
      pen.fillRect(x - 5 * size, y - 5 * size, 10 * size, 10 * size);
      return;
    }
    pen.setTransform(ratio * size, 0, 0, ratio * size, ratio * x, ratio * y);
    if (glow > 0) {
      const alpha = pen.globalAlpha;
      pen.globalAlpha = 0.35 * glow * alpha;
      pen.beginPath();
      pen.arc(0, 0, 8.5, 0, 2 * Math.PI);
      pen.fill();
      pen.globalAlpha = alpha;
    }
    pen.fill(OUTLINES.get(look) as Path2D);
    pen.setTransform(ratio, 0, 0, ratio, 0, 0);
  }

  /** Text starts at x and is cut to the room it has. Without a room it ends at x. */
  private text(
    text: string,
    style: Style,
    zoom: number,
    colour: Colour,
    x: number,
    y: number,
    room?: number,
  ) {
    const { pen } = this;
    const { weight, size, family } = STYLES[style];
    // Few distinct sizes keep the browser's cache of glyphs useful while zooming.
    const pixels = Math.floor(2 * size * zoom) / 2;
    const font = `${weight} ${pixels}px ${this.families[family]}`;
    const alpha = pen.globalAlpha;
    const writes = this.texts.get(font) ?? [];
    this.texts.set(font, writes);
    writes.push(() => {
      pen.globalAlpha = alpha;
      pen.textAlign = room === undefined ? "right" : "left";
      this.fill(colour);
      pen.fillText(room === undefined ? text : this.clip(text, style, pixels, room), x, y);
    });
  }

  /** The pen must hold the font. */
  private clip(text: string, style: Style, pixels: number, room: number): string {
    const ems = Math.floor((2 * room) / pixels) / 2;
    const key = `${style} ${ems} ${text.slice(0, 4 * LONGEST_TEXT)}`;
    let fitting = this.clipped.get(key);
    if (fitting !== undefined) return fitting;

    const letters = [...plainText(text.slice(0, 4 * LONGEST_TEXT))].slice(0, LONGEST_TEXT);
    fitting = letters.join("");
    for (let width = this.pen.measureText(fitting).width; width > ems * pixels && letters.length > 0; ) {
      letters.length = Math.max(
        0,
        Math.min(letters.length - 1, Math.floor((letters.length * ems * pixels) / width)),
      );
      fitting = `${letters.join("").trimEnd()}…`;
      width = this.pen.measureText(fitting).width;
    }
    if (this.clipped.size >= MOST_CLIPPED_TEXTS) this.clipped.clear();
    this.clipped.set(key, fitting);
    return fitting;
  }

  private fill(colour: Colour): void {
    this.pen.fillStyle = this.colours[colour] ?? "";
  }
}
