/** Small things that every view shows. */
import type { ComponentChildren } from "preact";
import type { TreeNode } from "../server/protocol";
import { hrefTo } from "../state/route";
import { hasPassed, type Look, lookOf, SHAPES, scoreOf, titleOf } from "./appearance";

const ICONS = {
  logo: "M4 14h8M8 14V2M7.3 14c0-4.7-1.3-7.3-4-9.3M8.7 14c0-4.7 1.3-7.3 4-9.3",
  close: "M4 4l8 8M12 4l-8 8",
  plus: "M8 3.5v9M3.5 8h9",
  minus: "M3.5 8h9",
  search: "M7 11.5a4.5 4.5 0 1 0 0-9 4.5 4.5 0 0 0 0 9ZM10.5 10.5 14 14",
  theme: "M13.5 9.5A5.7 5.7 0 0 1 6.5 2.5a5.7 5.7 0 1 0 7 7Z",
  help: "M5.7 5.8a2.3 2.3 0 1 1 3.4 2c-.7.4-1.1.9-1.1 1.7M8 12.3v.1",
  share:
    "M1.5 8S4 3.5 8 3.5 14.5 8 14.5 8 12 12.5 8 12.5 1.5 8 1.5 8ZM8 9.8a1.8 1.8 0 1 0 0-3.6 1.8 1.8 0 0 0 0 3.6Z",
  pin: "M5.5 2.5h5M6.5 2.5v4L4 9.5h8l-2.5-3v-4M8 9.5V14",
  play: "M5 3v10l8-5Z",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  refresh: "M13 8a5 5 0 1 1-1.7-3.8M13 2v3h-3",
} as const;

export function Icon({ name }: { name: keyof typeof ICONS }) {
  return (
    <svg class="icon" viewBox="0 0 16 16" aria-hidden="true">
      <path d={ICONS[name]} />
    </svg>
  );
}

export function IconButton(props: {
  icon: keyof typeof ICONS;
  label: string;
  pressed?: boolean;
  onClick(): void;
}) {
  const { icon, label, pressed, onClick } = props;
  return (
    <button
      type="button"
      class="quiet"
      title={label}
      aria-label={label}
      aria-pressed={pressed}
      onClick={onClick}
    >
      <Icon name={icon} />
    </button>
  );
}

export function Glyph({ look }: { look: Look }) {
  return (
    <svg class="glyph" viewBox="-8 -8 16 16" data-look={look} role="img" aria-label={look}>
      <path d={SHAPES[look]} />
    </svg>
  );
}

export function Score({ node }: { node: TreeNode }) {
  const score = scoreOf(node);
  return score === undefined ? null : (
    <span class={hasPassed(node) ? "badge good" : "badge"} title="Score">
      {hasPassed(node) && "✓ "}
      {score}
    </span>
  );
}

export function hrefToNode(id: string): string {
  return hrefTo({ view: "", node: id, file: "" });
}

export function NodeLink({ node }: { node: TreeNode }) {
  return (
    <a class="node-link" href={hrefToNode(node.id)} title={node.id}>
      <Glyph look={lookOf(node)} />
      <span>{titleOf(node)}</span>
    </a>
  );
}

export function Hint({ children }: { children: ComponentChildren }) {
  return <p class="hint">{children}</p>;
}

export function Failure({ text }: { text: string | undefined }) {
  return text ? (
    <p class="failure" role="alert">
      {text}
    </p>
  ) : null;
}
