/** Runs in the dashboard, with a card selected: its ring tells where the picture is, and at what scale. */
const CARD_HEIGHT = 46;
const RING_MARGIN = 6;
/** d3-zoom doubles the scale for this much wheel. */
const WHEEL_PER_DOUBLING = -500;
const SMALLEST_TEXT_SCALE = 0.51;

/** Makes one input event a frame. Gives the frames, those in which the picture moved, and the time. */
globalThis.perform = async (gesture, ms) => {
  const canvas = document.querySelector("canvas");
  const ring = document.querySelector(".ring").style;
  const nextFrame = () => new Promise(requestAnimationFrame);
  const scale = () => (Number.parseFloat(ring.height) - RING_MARGIN) / CARD_HEIGHT;
  const send = (Kind, type, clientX, clientY, more) =>
    canvas.dispatchEvent(
      new Kind(type, { bubbles: true, cancelable: true, view: window, clientX, clientY, ...more }),
    );
  const zoom = (x, y, factor) =>
    send(WheelEvent, "wheel", x, y, { deltaY: WHEEL_PER_DOUBLING * Math.log2(factor) });

  await nextFrame();
  await nextFrame();
  const whole = scale();
  const { x, y } = busiestPoint(canvas);
  if (gesture === "pan-text") zoom(x, y, SMALLEST_TEXT_SCALE / whole);
  if (gesture.startsWith("pan")) send(MouseEvent, "mousedown", x, y);

  const began = await nextFrame();
  let [frames, moves, now, place, zoomed] = [0, 0, began, ring.cssText, 1];
  while (now - began < ms) {
    const turn = (2 * Math.PI * (now - began)) / ms;
    if (gesture === "zoom") {
      const wanted = whole ** ((Math.cos(turn) - 1) / 2);
      zoom(x, y, wanted / zoomed);
      zoomed = wanted;
    } else if (gesture !== "still") {
      send(MouseEvent, "mousemove", x + 100 * Math.sin(turn), y + 100 * (1 - Math.cos(turn)), { buttons: 1 });
    }
    now = await nextFrame();
    frames++;
    if (ring.cssText !== place) moves++;
    place = ring.cssText;
  }
  send(MouseEvent, "mouseup", x, y);
  return [frames, moves, now - began];
};

/** The middle of the patch with the most ink, since zooming in on empty ground would measure nothing. */
function busiestPoint(canvas) {
  const PATCH = 40;
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const ground = copy.getImageData(0, 0, 1, 1).data[0];
  const { left, top } = canvas.getBoundingClientRect();
  let best = { ink: -1 };
  for (let y = 0; y + PATCH < canvas.height; y += PATCH) {
    for (let x = 0; x + 6 * PATCH < canvas.width; x += PATCH) {
      const { data } = copy.getImageData(x, y, 6 * PATCH, PATCH);
      let ink = 0;
      for (let red = 0; red < data.length; red += 4) ink += Math.abs(data[red] - ground);
      if (ink > best.ink) best = { ink, x: left + x + 3 * PATCH, y: top + y + PATCH / 2 };
    }
  }
  return best;
}
