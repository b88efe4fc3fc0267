/** Output as styled text nodes. Nothing that a sandbox prints becomes markup or a link. */
import { type Color, createColorPalette, namedColors, parseAnsiSequences } from "ansi-sequence-parser";
import { useMemo } from "preact/hooks";
import { GAP, type Line, Transcript } from "../state/transcript";

const palette = createColorPalette();

function cssColour(colour: Color | null): string | undefined {
  if (!colour) return undefined;
  const name = colour.type === "named" ? colour.name : colour.type === "table" && namedColors[colour.index];
  // The sixteen named colours come from the theme, so that they can be read on its ground.
  return name ? `var(--ansi-${name.replace("bright", "").toLowerCase()})` : palette.value(colour);
}

function spansOf(text: string) {
  if (!text.includes("\x1b")) return text;
  return parseAnsiSequences(text).map(({ value, foreground, background, decorations }, index) => {
    const ground = cssColour(background);
    const style = {
      color: cssColour(foreground),
      background: ground && `color-mix(in srgb, ${ground} 25%, transparent)`,
    };
    return (
      <span key={index} class={[...decorations].map((name) => `ansi-${name}`).join(" ")} style={style}>
        {value}
      </span>
    );
  });
}

function OneLine({ stream, text }: Omit<Line, "key">) {
  return useMemo(
    () => (
      <div class={`line ${stream}`}>{stream === GAP ? "some output is missing here" : spansOf(text)}</div>
    ),
    [stream, text],
  );
}

export function Lines({ lines }: { lines: Line[] }) {
  return (
    <>
      {lines.map(({ key, stream, text }) => (
        <OneLine key={key} stream={stream} text={text} />
      ))}
    </>
  );
}

export function linesOf(stdout: string, stderr: string): Line[] {
  const transcript = new Transcript();
  transcript.write("stdout", new TextEncoder().encode(stdout));
  transcript.write("stderr", new TextEncoder().encode(stderr));
  return transcript.lines;
}
