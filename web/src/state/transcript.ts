/** Turns chunks of output into lines. Of a terminal's controls it keeps colours, and obeys carriage returns. */

export interface Line {
  key: number;
  stream: string;
  /** May hold colour sequences, which begin with those still in force from earlier lines. */
  text: string;
}

/** The stream of a line that stands for missing output. */
export const GAP = "gap";

const MOST_LINES = 2000;
const LONGEST_LINE = 4000;
const LONGEST_STYLE = 200;

const ESC = "\x1b";
const COLOUR = new RegExp(`${ESC}\\[[0-9;]*m`, "g");
const RESET = new RegExp(`^${ESC}\\[0*m$`);
/** Sequences other than colours, whole or cut off by the end of the text, and lone control characters. */
const OTHER_CONTROLS = new RegExp(
  [
    `${ESC}\\][^\x07${ESC}]*(\x07|${ESC}\\\\)?`,
    `${ESC}(?!\\[[0-9;]*m)(\\[[0-?]*[ -/]*[@-~]?|[ -/]*[0-~]?)`,
    "[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f]",
  ].join("|"),
  "g",
);

export function plainText(text: string): string {
  return text.replace(OTHER_CONTROLS, "").replace(COLOUR, "");
}

function styleAfter(text: string): string {
  let style = "";
  for (const [sequence] of text.matchAll(COLOUR)) style = RESET.test(sequence) ? "" : style + sequence;
  return style.slice(-LONGEST_STYLE).match(COLOUR)?.join("") ?? "";
}

/** Drops what a carriage return has overwritten, as progress bars expect. */
function overwritten(text: string): string {
  let end = text.length;
  while (text[end - 1] === "\r") end--;
  const start = text.lastIndexOf("\r", end - 1) + 1;
  return styleAfter(text.slice(0, start)) + text.slice(start, end + 1);
}

class Stream {
  readonly decoder = new TextDecoder();
  /** The line being written, as it arrived. */
  text = "";
  line: Line | undefined;
}

export class Transcript {
  lines: Line[] = [];
  /** Whether older lines were dropped to stay within the limit. */
  trimmed = false;
  private readonly streams = new Map<string, Stream>();
  private lastKey = 0;

  write(name: string, bytes: Uint8Array): void {
    const stream = this.streams.get(name) ?? new Stream();
    this.streams.set(name, stream);
    const pieces = stream.decoder.decode(bytes, { stream: true }).split("\n");
    pieces.forEach((piece, index) => {
      const complete = index < pieces.length - 1;
      for (let at = 0; at < piece.length || (at === 0 && complete); at += LONGEST_LINE) {
        this.extend(name, stream, piece.slice(at, at + LONGEST_LINE));
        if (stream.text.length >= LONGEST_LINE) this.finish(stream);
      }
      if (complete) this.finish(stream);
    });
    this.trim();
  }

  markGap(): void {
    for (const stream of this.streams.values()) this.finish(stream);
    if (this.lines.at(-1)?.stream !== GAP) this.lines.push({ key: ++this.lastKey, stream: GAP, text: "" });
  }

  private extend(name: string, stream: Stream, piece: string): void {
    stream.text = overwritten(stream.text + piece);
    const text = stream.text.replace(OTHER_CONTROLS, "").replace("\r", "");
    // The reset that follows a last newline does not begin a line.
    if (!stream.line && piece && !plainText(text)) return;
    if (!stream.line) {
      stream.line = { key: ++this.lastKey, stream: name, text };
      this.lines.push(stream.line);
    }
    stream.line.text = text;
  }

  private finish(stream: Stream): void {
    stream.text = styleAfter(stream.text);
    stream.line = undefined;
  }

  private trim(): void {
    if (this.lines.length <= MOST_LINES) return;
    for (const stream of this.streams.values()) {
      if (stream.line && stream.line.key <= this.lastKey - MOST_LINES) this.finish(stream);
    }
    this.lines = this.lines.slice(-MOST_LINES);
    this.trimmed = true;
  }
}
