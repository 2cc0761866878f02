// DOM, HTTP and formatting utilities.
export const getElement = (id) => document.getElementById(id);

/** String children become text nodes, so a file name is never parsed as HTML. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function buildApiUrl(path, parameters) {
  const entries = Object.entries(parameters).filter(([, value]) => value != null);
  return `api/${path}?${new URLSearchParams(entries)}`;
}

/** Send a GET, or a POST if there is a `body`. Throws the response text on an error status. */
export async function sendRequest(url, body) {
  const json = { headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(url, body && { method: "POST", ...(body instanceof Blob ? { body } : json) });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export const fetchJson = async (url, body) => (await sendRequest(url, body)).json();

/** Return a `fetchJson` that resolves to null if a later call has superseded it. */
export function createLatestFetcher() {
  let requestCount = 0;
  return async (url, body) => {
    const requestNumber = ++requestCount;
    const result = await fetchJson(url, body);
    return requestNumber === requestCount ? result : null;
  };
}

export function formatTimestamp(time) {
  const hours = Math.floor(time / 3600);
  const minutes = Math.floor(time / 60) % 60;
  const seconds = (Math.floor((time % 60) * 10) / 10).toFixed(1).padStart(4, "0");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${seconds}` : `${minutes}:${seconds}`;
}

export const formatPercent = (value, total) => `${(100 * value) / total}%`;
