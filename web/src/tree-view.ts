/** Draws the tree in SVG. The view follows the whole tree until the reader pans or zooms. */
import { type Selection, select } from "d3-selection";
import { linkHorizontal } from "d3-shape";
import { type D3ZoomEvent, zoom, zoomIdentity } from "d3-zoom";
import { lookOf, SHAPES, tally, titleOf } from "./appearance";
import { type Brood, CELL, type Layout, type Link, layOut, type PlacedNode, type Point } from "./layout";
import type { TreeNode } from "./protocol";

type Layer = Selection<SVGGElement, unknown, null, undefined>;

const LABEL_LENGTH = 19;
const SHORT_ID_LENGTH = 7;
const FIT_MARGIN = 24;
const FIT_MAX_SCALE = 1.3;

const curve = linkHorizontal<Link, Point>()
  .x((point) => point.x)
  .y((point) => point.y);

function translation({ x, y }: Point): string {
  return `translate(${x},${y})`;
}

function labelOf(node: TreeNode): string {
  if (!node.name) return node.id.slice(0, SHORT_ID_LENGTH);
  const letters = [...node.name];
  return letters.length > LABEL_LENGTH ? `${letters.slice(0, LABEL_LENGTH - 1).join("")}…` : node.name;
}

export class TreeView {
  private readonly zoom = zoom<SVGSVGElement, unknown>().scaleExtent([0.02, 4]);
  private readonly links: Layer;
  private readonly broods: Layer;
  private readonly nodes: Layer;
  private layout: Layout = layOut(new Map());
  private following = true;

  constructor(
    private readonly svg: SVGSVGElement,
    private readonly onSelect: (id: string) => void,
  ) {
    const scene = select(svg).append("g");
    this.links = scene.append("g");
    this.broods = scene.append("g");
    this.nodes = scene.append("g");

    this.zoom.on("zoom", (event: D3ZoomEvent<SVGSVGElement, unknown>) => {
      if (event.sourceEvent) this.following = false;
      scene.attr("transform", event.transform.toString());
    });
    select(svg).call(this.zoom).on("dblclick.zoom", null);
    new ResizeObserver(() => this.following && this.fit()).observe(svg);
  }

  draw(nodes: ReadonlyMap<string, TreeNode>, selectedId: string | null): void {
    this.layout = layOut(nodes);
    this.drawLinks();
    this.drawBroods();
    this.drawNodes(selectedId);
    if (this.following) this.fit();
  }

  fit(): void {
    this.following = true;
    const { width, height } = this.layout;
    const room = this.svg.getBoundingClientRect();
    const across = (room.width - 2 * FIT_MARGIN) / width;
    const down = (room.height - 2 * FIT_MARGIN) / height;
    const scale = Math.min(FIT_MAX_SCALE, across, down);
    if (!(scale > 0)) return;
    const view = zoomIdentity.translate((room.width - scale * width) / 2, (room.height - scale * height) / 2);
    select(this.svg).call(this.zoom.transform, view.scale(scale));
  }

  private drawLinks(): void {
    this.links
      .selectAll<SVGPathElement, Link>("path")
      .data(this.layout.links, (link) => link.id)
      .join((enter) => enter.append("path").attr("class", "link"))
      .attr("d", curve);
  }

  private drawBroods(): void {
    const broods = this.broods
      .selectAll<SVGGElement, Brood>("g")
      .data(this.layout.broods, (brood) => brood.id)
      .join((enter) => {
        const group = enter.append("g").attr("class", "brood");
        group.append("rect").attr("rx", 10);
        group.append("text").attr("x", 12).attr("y", 19);
        return group;
      })
      .attr("transform", translation);
    broods
      .select("rect")
      .attr("width", (brood) => brood.width)
      .attr("height", (brood) => brood.height);
    broods.select("text").text((brood) => tally(brood.members));
  }

  private drawNodes(selectedId: string | null): void {
    const nodes = this.nodes
      .selectAll<SVGGElement, PlacedNode>("g")
      .data(this.layout.nodes, ({ node }) => node.id)
      .join((enter) => {
        const group = enter
          .append("g")
          .attr("class", "node")
          .attr("data-id", ({ node }) => node.id)
          .attr("role", "button")
          .attr("tabindex", 0)
          .on("click", (_event, { node }) => this.onSelect(node.id))
          .on("keydown", (event: KeyboardEvent, { node }) => {
            if (event.key === "Enter" || event.key === " ") this.onSelect(node.id);
          });
        group.append("title");
        group.append("circle").attr("r", CELL / 2);
        group.append("path");
        group.append("text").attr("y", 24);
        return group;
      })
      .attr("transform", translation)
      .attr("data-look", ({ node }) => lookOf(node))
      .attr("aria-pressed", ({ node }) => node.id === selectedId)
      .classed("past", ({ node }) => node.ended_at !== null);
    nodes.select("title").text(({ node }) => `${titleOf(node)}: ${node.kind}, ${node.state}`);
    nodes.select("path").attr("d", ({ node }) => SHAPES[lookOf(node)]);
    nodes.select("text").text(({ node, inBrood }) => (inBrood ? "" : labelOf(node)));
  }
}

export function drawLegend(list: HTMLElement): void {
  const items = select(list).selectAll("li").data(Object.entries(SHAPES)).join("li");
  items
    .append("svg")
    .attr("viewBox", "-10 -10 20 20")
    .attr("data-look", ([look]) => look)
    .append("path")
    .attr("d", ([, shape]) => shape);
  items.append("span").text(([look]) => look);
}
