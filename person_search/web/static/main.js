// Navigating the footage, running searches, and rendering the matches.
import {
  buildApiUrl,
  createElement,
  createLatestFetcher,
  fetchJson,
  formatPercent,
  formatTimestamp,
  getElement,
  sendRequest,
} from "./utils.js";
import { setSelectionListener, showFrame } from "./viewer.js";

const fetchFrame = createLatestFetcher();
const fetchMatches = createLatestFetcher();
const sources = new Map();
const confirmedBoxes = new Map(); // by source and track, since a track's best frame may change
const sourceSelect = getElement("source");
const scrubber = getElement("scrubber");
let currentFrame = null;
let queryBox = null;
let lastQuery = null;

async function openFrame(source, time, selectedBox) {
  const frame = await fetchFrame(buildApiUrl("frame", { source, time }));
  if (!frame) return;
  currentFrame = { ...frame, source };
  sourceSelect.value = source;
  getElement("controls").hidden = frame.time === null;
  Object.assign(scrubber, { max: sources.get(source).end, value: time ?? 0 });
  getElement("clock").value = formatTimestamp(frame.time);
  for (const direction of ["previous", "next"]) getElement(direction).disabled = frame[direction] === null;
  await showFrame({ source, time: frame.time }, frame.people, { available: frame.available, selectedBox });
}

async function uploadImage(file) {
  const frame = await fetchFrame("api/upload", file);
  if (!frame) return;
  getElement("controls").hidden = true;
  sourceSelect.value = "";
  await showFrame({ upload: frame.upload }, frame.people);
}

async function runSearch() {
  if (!queryBox) return;
  getElement("message").textContent = "";
  const getNumber = (id) => (getElement(id).value === "" ? null : Number(getElement(id).value));
  const query = {
    picks: [queryBox, ...confirmedBoxes.values()],
    source: getElement("current-only").checked ? getNumber("source") : null,
    after: getNumber("after"),
    before: getNumber("before"),
  };
  const [matches, problemCount] = await Promise.all([fetchMatches("api/search", query), loadProblems()]);
  if (!matches) return;
  const isNew = (match) => !sources.has(match.id) || match.end > sources.get(match.id).end;
  if (matches.some(isNew)) await loadSources();
  lastQuery = query;
  getElement("results").hidden = false;
  getElement("summary").textContent = formatSummary(matches, query.picks.length, problemCount);
  getElement("matches").replaceChildren(...matches.map(createMatchCard));
  const videoMatches = Map.groupBy(matches.filter((match) => match.time !== null), (match) => match.id);
  const timelines = [...videoMatches].map(([id, group]) => createTimeline(sources.get(id), group, matches));
  getElement("timelines").replaceChildren(...timelines);
}

function formatSummary(matches, boxCount, problemCount) {
  const likelyCount = matches.filter((match) => match.likely).length;
  let text = `${matches.length} matches, from ${boxCount} ${boxCount > 1 ? "boxes" : "box"}`;
  if (matches[0]?.likely != null) text += likelyCount ? `: ${likelyCount} likely` : ": none is likely";
  return problemCount ? `${text}. The search is incomplete.` : text;
}

function formatSpan({ time, start, end }) {
  return time === null ? "" : `${formatTimestamp(start)} – ${formatTimestamp(end)}`;
}

function createMatchButton(match, label, ...children) {
  const onclick = async () => {
    await openFrame(match.id, match.time, match.box);
    getElement("viewer").scrollIntoView({ block: "nearest" });
  };
  return createElement("button", { title: label, ariaLabel: label, onclick }, ...children);
}

function createMatchCard(match, index) {
  const key = `${match.id} ${match.track}`;
  const onchange = () => {
    if (!confirmedBoxes.delete(key)) confirmedBoxes.set(key, { source: match.id, time: match.time, box: match.box });
    return runSearch();
  };
  const checkbox = createElement("input", { type: "checkbox", checked: confirmedBoxes.has(key), onchange });
  const similarity = match.similarity.toFixed(2) + (match.likely ? " likely" : "");
  return createElement(
    "li",
    {},
    createMatchButton(match, `Open result ${index + 1}`, createElement("img", { src: match.thumbnail, alt: "" })),
    createElement("div", {}, createElement("b", {}, `${index + 1}. `), similarity),
    createElement("div", { title: match.source }, match.source.split(/[\\/]/).pop()),
    createElement("div", {}, formatSpan(match)),
    createElement("div", { className: "stale" }, match.stale ? `Source ${match.stale}` : ""),
    createElement("label", {}, checkbox, " Correct"),
  );
}

function createTimeline(source, sourceMatches, allMatches) {
  // Matches that overlap in time get separate lanes, with the best in the top lane.
  const lanes = [];
  const margin = source.end / 200;
  const markers = sourceMatches.map((match) => {
    const isDisjoint = (other) => other.end + margin < match.start || match.end + margin < other.start;
    let laneIndex = lanes.findIndex((lane) => lane.every(isDisjoint));
    if (laneIndex < 0) laneIndex = lanes.push([]) - 1;
    lanes[laneIndex].push(match);
    const marker = createMatchButton(match, `Match ${allMatches.indexOf(match) + 1}: ${formatSpan(match)}`);
    Object.assign(marker.style, {
      top: `${laneIndex}em`,
      left: formatPercent(match.start, source.end || 1),
      width: formatPercent(match.end - match.start, source.end || 1),
      opacity: 0.15 + 0.85 * Math.max(0, match.similarity / allMatches[0].similarity) ** 4,
    });
    return marker;
  });
  const bar = createElement("div", { style: `height: ${lanes.length}em` }, ...markers);
  return createElement("div", { className: "timeline" }, `${source.path} (${formatTimestamp(source.end)})`, bar);
}

async function downloadReport(kind) {
  const response = await sendRequest(`api/export/${kind}`, lastQuery);
  const href = URL.createObjectURL(await response.blob());
  createElement("a", { href, download: `matches.${kind}` }).click();
  URL.revokeObjectURL(href);
}

async function loadSources() {
  const selectedId = sourceSelect.value;
  const options = new DocumentFragment();
  sources.clear();
  for (const source of await fetchJson("api/sources")) {
    sources.set(source.id, source);
    options.append(new Option(source.path, source.id));
  }
  sourceSelect.replaceChildren(options);
  sourceSelect.value = selectedId;
}

/** List the footage that the index does not hold in full, and return the number of such files. */
async function loadProblems() {
  const problems = (await fetchJson("api/problems")).filter(({ kind }) => kind !== "not_media");
  const details = getElement("problems");
  const items = new DocumentFragment();
  for (const { message } of problems) items.append(createElement("li", {}, message));
  details.hidden = problems.length === 0;
  details.firstElementChild.textContent = `${problems.length} ${problems.length > 1 ? "files are" : "file is"} not searched in full`;
  details.lastElementChild.replaceChildren(items);
  return problems.length;
}

addEventListener("unhandledrejection", ({ reason }) => (getElement("message").textContent = reason.message));
setSelectionListener((box) => {
  queryBox = box;
  confirmedBoxes.clear();
  return runSearch();
});
sourceSelect.onchange = () => openFrame(Number(sourceSelect.value));
scrubber.oninput = () => (getElement("clock").value = formatTimestamp(scrubber.valueAsNumber));
scrubber.onchange = () => openFrame(currentFrame.source, scrubber.valueAsNumber);
for (const direction of ["previous", "next"]) {
  getElement(direction).onclick = () => openFrame(currentFrame.source, currentFrame[direction]);
}
getElement("filters").onchange = runSearch;
getElement("filters").onsubmit = (event) => event.preventDefault();
getElement("file").onchange = ({ target }) => target.files[0] && uploadImage(target.files[0]);
for (const button of document.querySelectorAll("[data-kind]")) {
  button.onclick = () => downloadReport(button.dataset.kind);
}
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  if (event.dataTransfer.files[0]) uploadImage(event.dataTransfer.files[0]);
};

await Promise.all([loadSources(), loadProblems()]);
if (sources.size) await openFrame(sources.keys().next().value);
else getElement("message").textContent = "This index holds no footage yet.";
