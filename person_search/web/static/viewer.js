// The frame viewer: the image, its detection boxes, and selecting a box by click or drag.
import { buildApiUrl, createElement, formatPercent, getElement } from "./utils.js";

const MIN_DRAG_DISTANCE = 8; // in screen pixels; a shorter drag is a click
const viewer = getElement("viewer");
const image = getElement("image");
const draggedBox = createElement("div", { inert: true });
let currentFrame = null;
let selectionListener = () => {};

/** `frame` is {source, time} or {upload}. If its footage is unavailable, thumbnails are shown. */
export async function showFrame(frame, people, { available = true, selectedBox = null } = {}) {
  currentFrame = frame;
  getElement("boxes").replaceChildren();
  getElement("thumbnails").replaceChildren();
  viewer.hidden = !available;
  if (!available) {
    getElement("thumbnails").append(
      "This file has moved or changed. The people stored from this frame:",
      ...people.map(({ box, thumbnail }) => createPersonButton(box, createElement("img", { src: thumbnail, alt: "" }))),
    );
    return;
  }
  image.src = buildApiUrl("picture", frame);
  const hasFailed = await image.decode().catch(() => true);
  if (currentFrame !== frame) return;
  if (hasFailed) throw new Error("That frame cannot be read.");
  // Smaller boxes are appended last, so that a larger one never covers them.
  const getHeight = ({ box }) => box[3] - box[1];
  for (const { box } of people.toSorted((a, b) => getHeight(b) - getHeight(a))) {
    const button = createPersonButton(box);
    positionOverlay(button, box);
    button.classList.toggle("selected", String(box) === String(selectedBox));
  }
}

/** `listener` receives the current frame's fields and the selected `box`. */
export function setSelectionListener(listener) {
  selectionListener = listener;
}

function selectBox(box, element) {
  for (const previous of document.querySelectorAll(".selected")) previous.classList.remove("selected");
  element.classList.add("selected");
  selectionListener({ ...currentFrame, box });
}

function createPersonButton(box, ...children) {
  const onclick = (event) => selectBox(box, event.currentTarget);
  return createElement("button", { ariaLabel: "Search for this person", onclick }, ...children);
}

function positionOverlay(element, [left, top, right, bottom]) {
  const { naturalWidth: width, naturalHeight: height } = image;
  element.classList.add("box");
  Object.assign(element.style, {
    left: formatPercent(left, width),
    top: formatPercent(top, height),
    width: formatPercent(right - left, width),
    height: formatPercent(bottom - top, height),
  });
  getElement("boxes").append(element);
}

function toImageCoordinates({ clientX, clientY }) {
  const rect = image.getBoundingClientRect();
  const clamp = (fraction) => Math.min(Math.max(fraction, 0), 1);
  return [
    clamp((clientX - rect.left) / rect.width) * image.naturalWidth,
    clamp((clientY - rect.top) / rect.height) * image.naturalHeight,
  ];
}

viewer.onpointerdown = (downEvent) => {
  let box = null;
  viewer.onpointermove = (moveEvent) => {
    const distance = Math.hypot(moveEvent.clientX - downEvent.clientX, moveEvent.clientY - downEvent.clientY);
    if (!moveEvent.buttons || (!box && distance < MIN_DRAG_DISTANCE)) return;
    viewer.setPointerCapture(moveEvent.pointerId);
    const [[x1, y1], [x2, y2]] = [downEvent, moveEvent].map(toImageCoordinates);
    box = [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
    positionOverlay(draggedBox, box);
  };
  viewer.onpointerup = () => {
    viewer.onpointermove = viewer.onpointerup = null;
    if (box) selectBox(box, draggedBox);
  };
};
