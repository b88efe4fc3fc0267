/**
 * Which part of the layout is on screen. A big tree is far taller than wide and would shrink to a thread,
 * so once its whole width is in view, zooming out goes on squeezing only its height.
 */
import { select } from "d3-selection";
import { type D3ZoomEvent, type ZoomTransform, zoom, zoomIdentity } from "d3-zoom";
import type { Box } from "./layout";

const MARGIN = { side: 28, top: 64, bottom: 56 };
/** In less room, as beside the panel on a phone, the selection matters more than the whole. */
const LEAST_OVERVIEW_HEIGHT = 260;
const LARGEST_FIT = 1.15;
const LARGEST_SCALE = 3;
const READABLE_SCALE = 0.85;
/** Above this scale, cards show all their text. */
export const DETAIL_SCALE = 0.5;

export class Camera {
  x = 0;
  y = 0;
  scaleX = 1;
  scaleY = 1;
  width = 0;
  height = 0;
  /** Whether it keeps the whole tree in view, as it does until the reader moves it. */
  following = true;
  private content = { width: 1, height: 1 };
  private last = zoomIdentity;
  private readonly zoom = zoom<HTMLElement, unknown>().clickDistance(4);

  constructor(
    private readonly surface: HTMLElement,
    private readonly onMove: () => void,
  ) {
    this.zoom.on("zoom", ({ transform, sourceEvent }: D3ZoomEvent<HTMLElement, unknown>) => {
      if (sourceEvent) this.obey(transform);
    });
    select(surface).call(this.zoom).on("dblclick.zoom", null);
  }

  project(box: Box): Box {
    return {
      x: this.x + box.x * this.scaleX,
      y: this.y + box.y * this.scaleY,
      width: box.width * this.scaleX,
      height: box.height * this.scaleY,
    };
  }

  sees(shown: Box, margin: number): boolean {
    const { x, y, width, height } = shown;
    return x < this.width + margin && y < this.height + margin && x + width > -margin && y + height > -margin;
  }

  resize(width: number, height: number): void {
    this.width = width;
    this.height = height;
    this.frame(this.content);
  }

  frame(content: { width: number; height: number }): void {
    this.content = { width: Math.max(1, content.width), height: Math.max(1, content.height) };
    this.zoom.scaleExtent([this.fittingScale() / 2, LARGEST_SCALE]);
    if (this.following) this.fit();
    else this.onMove();
  }

  fit(): void {
    this.following = true;
    this.setScale(this.fittingScale());
    this.x = (this.width - this.content.width * this.scaleX) / 2;
    this.y = (this.height + MARGIN.top - MARGIN.bottom - this.content.height * this.scaleY) / 2;
    this.moved();
  }

  zoomBy(factor: number): void {
    const [least, most] = this.zoom.scaleExtent();
    this.zoomAbout(this.width / 2, this.height / 2, Math.max(least, Math.min(most, factor * this.scaleY)));
    this.following = false;
    this.moved();
  }

  /** Centres on a box, unless it is in view and, if `closely`, large enough to read. */
  reveal(box: Box, closely: boolean): void {
    const tooSmall = (closely || this.height < LEAST_OVERVIEW_HEIGHT) && this.scaleY < DETAIL_SCALE;
    const { x, y, width, height } = this.project(box);
    if (!tooSmall && x >= 0 && y >= 0 && x + width <= this.width && y + height <= this.height) return;
    if (tooSmall) this.setScale(READABLE_SCALE);
    this.x = this.width / 2 - (box.x + box.width / 2) * this.scaleX;
    this.y = this.height / 2 - (box.y + box.height / 2) * this.scaleY;
    this.following = false;
    this.moved();
  }

  private scaleAcross(): number {
    return Math.max(1, this.width - 2 * MARGIN.side) / this.content.width;
  }

  private fittingScale(): number {
    const down = Math.max(1, this.height - MARGIN.top - MARGIN.bottom) / this.content.height;
    return Math.min(LARGEST_FIT, this.scaleAcross(), down);
  }

  private setScale(scale: number): void {
    this.scaleY = scale;
    this.scaleX = Math.max(scale, Math.min(READABLE_SCALE, this.scaleAcross()));
  }

  private zoomAbout(x: number, y: number, scale: number): void {
    const { scaleX, scaleY } = this;
    this.setScale(scale);
    this.x = x - ((x - this.x) * this.scaleX) / scaleX;
    this.y = y - ((y - this.y) * this.scaleY) / scaleY;
  }

  /** d3 knows of one scale only, so take from it how far the gesture went. */
  private obey(next: ZoomTransform): void {
    const ratio = next.k / this.last.k;
    if (ratio === 1) this.x += next.x - this.last.x;
    else {
      const pivot = (next.x - ratio * this.last.x) / (1 - ratio);
      this.zoomAbout(Math.max(0, Math.min(this.width, pivot)), 0, next.k);
    }
    this.y = next.y;
    this.last = next;
    this.following = false;
    this.onMove();
  }

  private moved(): void {
    this.last = zoomIdentity.translate(this.x, this.y).scale(this.scaleY);
    select(this.surface).property("__zoom", this.last);
    this.onMove();
  }
}
