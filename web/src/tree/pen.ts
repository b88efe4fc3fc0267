/**
 * The marks that a tree is made of, in the theme's colours. Without a GPU, paths cost many times what
 * rectangles on whole pixels do, so whatever is too small to tell the difference is drawn as those.
 */
import { LOOKS, type Look, SHAPES } from "../parts/appearance";
import { themeValue } from "../state/theme";
import { plainText } from "../state/transcript";
import type { Box } from "./layout";

const COLOURS = [...LOOKS, "ground", "panel", "sunken", "ink", "muted", "rule", "branch", "accent"] as const;
const OUTLINES = new Map(LOOKS.map((look) => [look, new Path2D(SHAPES[look])]));
export const STYLES = {
  title: { weight: 550, size: 12.5, family: "sans" },
  note: { weight: 500, size: 11.5, family: "sans" },
  line: { weight: 400, size: 10.5, family: "mono" },
} as const;
const SMALLEST_ROUND_CORNER = 4.6;
const SMALLEST_SHAPE = 0.3;
const MOST_CLIPPED_TEXTS = 20_000;
const LONGEST_TEXT = 80;

type Colour = (typeof COLOURS)[number];
type Style = keyof typeof STYLES;

export class Pen {
  /** The opacity of the marks that follow. */
  alpha = 1;
  private readonly colours = Object.fromEntries(COLOURS.map((name) => [name, themeValue(name)]));
  private readonly families = { sans: themeValue("sans"), mono: themeValue("mono") };
  private readonly clipped = new Map<string, string>();
  /** Text is drawn last and by font, since changing the font is slow. */
  private readonly texts = new Map<string, (() => void)[]>();
  private ratio = 1;
  private held: { colour?: Colour; alpha?: number } = {};

  constructor(private readonly context: CanvasRenderingContext2D) {}

  begin(width: number, height: number): void {
    this.ratio = this.context.canvas.width / width;
    this.held = {};
    this.alpha = 1;
    this.context.setTransform(this.ratio, 0, 0, this.ratio, 0, 0);
    this.rectangle(0, 0, width, height, "ground");
  }

  end(): void {
    this.context.textBaseline = "middle";
    for (const [font, writes] of this.texts) {
      this.context.font = font;
      for (const write of writes) write();
    }
    this.texts.clear();
  }

  rectangle(x: number, y: number, width: number, height: number, colour: Colour, strength = 1): void {
    this.dip(colour, strength * this.alpha);
    this.context.fillRect(
      this.snap(x),
      this.snap(y),
      this.snap(Math.max(1, width)),
      this.snap(Math.max(1, height)),
    );
  }

  plate({ x, y, width, height }: Box, radius: number, inside: Colour, edge: Colour): void {
    if (radius < SMALLEST_ROUND_CORNER) {
      this.rectangle(x + 1, y, width - 2, height, edge);
      this.rectangle(x, y + 1, width, height - 2, edge);
      this.rectangle(x + 1, y + 1, width - 2, height - 2, inside);
      return;
    }
    const { context } = this;
    context.beginPath();
    context.roundRect(
      this.snap(x) + 0.5,
      this.snap(y) + 0.5,
      this.snap(width) - 1,
      this.snap(height) - 1,
      radius,
    );
    this.dip(inside, this.alpha);
    context.fill();
    this.stroke(edge, 1);
  }

  /** Across to `turn`, up or down, and across again. */
  elbow(x0: number, y0: number, turn: number, x1: number, y1: number, colour: Colour, width: number): void {
    const { context } = this;
    const onPixels = (value: number) => this.snap(value) + (width % 2) / 2;
    const [from, to, trunk] = [onPixels(y0), onPixels(y1), onPixels(turn)];
    const radius = Math.min(10, turn - x0, Math.abs(to - from) / 2);
    const bend = Math.sign(to - from) * radius;
    context.beginPath();
    context.moveTo(x0, from);
    context.lineTo(trunk - radius, from);
    context.quadraticCurveTo(trunk, from, trunk, from + bend);
    context.lineTo(trunk, to - bend);
    context.quadraticCurveTo(trunk, to, trunk + radius, to);
    context.lineTo(x1, to);
    this.dip(colour, this.alpha);
    this.stroke(colour, width);
  }

  shape(look: Look, x: number, y: number, size: number, glow: number): void {
    const { context, ratio } = this;
    if (size < SMALLEST_SHAPE || (look === "ended" && glow === 0)) {
      this.rectangle(x - 4.4 * size, y - 4.4 * size, 8.8 * size, 8.8 * size, look);
      return;
    }
    context.setTransform(ratio * size, 0, 0, ratio * size, ratio * x, ratio * y);
    if (glow > 0) {
      this.dip(look, 0.35 * glow * this.alpha);
      context.beginPath();
      context.arc(0, 0, 8.5, 0, 2 * Math.PI);
      context.fill();
    }
    this.dip(look, this.alpha);
    context.fill(OUTLINES.get(look) as Path2D);
    context.setTransform(ratio, 0, 0, ratio, 0, 0);
  }

  /** Text starts at x and is cut to the room it has. Without a room it ends at x. */
  text(text: string, style: Style, zoom: number, colour: Colour, x: number, y: number, room?: number): void {
    const { context, alpha } = this;
    const { weight, size, family } = STYLES[style];
    // Few distinct sizes keep the browser's cache of glyphs useful while zooming.
    const pixels = Math.floor(2 * size * zoom) / 2;
    const font = `${weight} ${pixels}px ${this.families[family]}`;
    const writes = this.texts.get(font) ?? [];
    this.texts.set(font, writes);
    writes.push(() => {
      this.dip(colour, alpha);
      if (room === undefined)
        context.fillText(text, this.snap(x - context.measureText(text).width), this.snap(y));
      else context.fillText(this.clip(text, style, room / pixels, pixels), this.snap(x), this.snap(y));
    });
  }

  /** The context must hold the font. */
  private clip(text: string, style: Style, ems: number, pixels: number): string {
    const halves = Math.floor(2 * ems);
    const start = text.slice(0, 2 * LONGEST_TEXT);
    const key = `${style} ${halves} ${start}`;
    let fitting = this.clipped.get(key);
    if (fitting !== undefined) return fitting;

    const room = (halves * pixels) / 2;
    let letters = [...plainText(start)].slice(0, LONGEST_TEXT);
    fitting = letters.join("");
    let width = this.context.measureText(fitting).width;
    while (width > room && letters.length > 0) {
      letters = letters.slice(0, Math.max(0, Math.ceil((letters.length * room) / width) - 1));
      fitting = `${letters.join("").trimEnd()}…`;
      width = this.context.measureText(fitting).width;
    }
    if (this.clipped.size >= MOST_CLIPPED_TEXTS) this.clipped.clear();
    this.clipped.set(key, fitting);
    return fitting;
  }

  private snap(value: number): number {
    return Math.round(value * this.ratio) / this.ratio;
  }

  private dip(colour: Colour, alpha: number): void {
    if (colour !== this.held.colour) this.context.fillStyle = this.colours[colour] ?? "";
    if (alpha !== this.held.alpha) this.context.globalAlpha = alpha;
    this.held.colour = colour;
    this.held.alpha = alpha;
  }

  private stroke(colour: Colour, width: number): void {
    this.context.strokeStyle = this.colours[colour] ?? "";
    this.context.lineWidth = width;
    this.context.stroke();
  }
}
