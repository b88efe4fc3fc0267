/** Ties a canvas to a camera: repaints when something changes, and finds what is under the pointer. */
import { UNBORN } from "../parts/appearance";
import { Camera } from "./camera";
import type { Box, Fold, Placed } from "./layout";
import { GLOW_MS, Painter, type Picture } from "./painter";

const GLOW_STEP_MS = 100;
/** How far from a node a pointer may be and still mean it. */
const REACH = 4;
const RING_GAP = 3;

export class Scene {
  readonly camera: Camera;
  private painter: Painter;
  private picture: Picture | undefined;
  private selected: Placed | undefined;
  private glowsUntil = 0;
  private frame: number | undefined;
  private fade: number | undefined;
  private readonly pen: CanvasRenderingContext2D;
  private readonly observer = new ResizeObserver(() => this.resize());

  constructor(
    private readonly canvas: HTMLCanvasElement,
    private readonly ring: HTMLElement,
  ) {
    this.pen = canvas.getContext("2d", { alpha: false }) as CanvasRenderingContext2D;
    this.camera = new Camera(canvas, () => this.paintSoon());
    this.painter = new Painter(this.pen, this.camera);
    this.observer.observe(canvas);
    this.resize();
  }

  close(): void {
    this.observer.disconnect();
    this.picture = undefined;
  }

  /** After a change of theme. */
  restyle(): void {
    this.painter = new Painter(this.pen, this.camera);
    this.paintSoon();
  }

  show(picture: Picture, selected: Placed | undefined): void {
    this.picture = picture;
    this.selected = selected;
    for (const { at } of picture.activity.values()) this.glowsUntil = Math.max(this.glowsUntil, at + GLOW_MS);
    this.camera.frame(picture.layout);
  }

  nodeAt(x: number, y: number): Placed | undefined {
    let nearest: Placed | undefined;
    let least = REACH;
    for (const placed of this.picture?.layout.nodes.values() ?? []) {
      const away = this.distance(placed, x, y);
      if (away < least && placed.node.state !== UNBORN) [nearest, least] = [placed, away];
    }
    return nearest;
  }

  foldAt(x: number, y: number): Fold | undefined {
    return this.picture?.layout.folds.find((fold) => fold.heading && this.distance(fold, x, y) === 0);
  }

  private distance(box: Box, x: number, y: number): number {
    const shown = this.camera.project(box);
    const across = Math.max(0, shown.x - x, x - shown.x - shown.width);
    const down = Math.max(0, shown.y - y, y - shown.y - shown.height);
    return Math.hypot(across, down);
  }

  private resize(): void {
    const { clientWidth, clientHeight } = this.canvas;
    if (clientWidth === 0 || clientHeight === 0) return;
    this.canvas.width = Math.round(clientWidth * devicePixelRatio);
    this.canvas.height = Math.round(clientHeight * devicePixelRatio);
    this.camera.resize(clientWidth, clientHeight);
    if (this.selected) this.camera.reveal(this.selected, false);
    // Resizing has cleared the canvas, and the next frame would be too late.
    this.paint();
  }

  private paintSoon(): void {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = undefined;
      this.paint();
    });
  }

  private paint(): void {
    if (!this.picture || this.camera.width === 0) return;
    // Asked first: a glow that ends during the painting still needs a frame to clear it.
    const glowing = performance.now() < this.glowsUntil;
    this.painter.paint(this.picture);
    this.placeRing();
    clearTimeout(this.fade);
    if (glowing) this.fade = setTimeout(() => this.paintSoon(), GLOW_STEP_MS);
  }

  private placeRing(): void {
    this.ring.hidden = !this.selected || this.selected.node.state === UNBORN;
    if (!this.selected) return;
    const { x, y, width, height } = this.camera.project(this.selected);
    Object.assign(this.ring.style, {
      translate: `${x - RING_GAP}px ${y - RING_GAP}px`,
      width: `${width + 2 * RING_GAP}px`,
      height: `${height + 2 * RING_GAP}px`,
      borderRadius: `${(this.selected.form === "card" ? 8 * this.camera.scaleY : height) + RING_GAP}px`,
    });
  }
}
