/** DOM, request and formatting helpers of the review page. */
import { buildQuery } from "./token.js";

export const getElement = (id) => document.getElementById(id);

/** Return a new `tag` element. Strings in `children` are inserted as text, never as markup. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

/**
 * Request `api/route` and return the response. With a `body`, the method is POST. On failure, throw
 * an `Error` with a user-facing message.
 */
export async function sendRequest(route, parameters = {}, body = undefined) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${route}?${buildQuery(parameters)}`, options).catch(() => {
    throw new Error("The server is not responding. Check that `uvos view` is still running.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(detail ?? "The server failed. See the output of `uvos view`.");
}

export const fetchJson = async (...args) => (await sendRequest(...args)).json();

export function showMessage(element, text, isError = false) {
  element.textContent = text;
  element.classList.toggle("error", isError);
}

/** Format `seconds` as `m:ss` or `h:mm:ss`, with `digitCount` decimal places. */
export function formatTime(seconds, digitCount = 1) {
  const scale = 10 ** digitCount;
  const ticks = Math.round(seconds * scale);
  const minutes = Math.floor(ticks / 60 / scale);
  const secondsText = ((ticks % (60 * scale)) / scale).toFixed(digitCount).padStart(digitCount ? digitCount + 3 : 2, "0");
  return minutes < 60 ? `${minutes}:${secondsText}` : `${Math.floor(minutes / 60)}:${`${minutes % 60}`.padStart(2, "0")}:${secondsText}`;
}

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const getFileName = (video) => video.split("/").at(-1) || video;

/** Return the last index in `sortedValues` whose value is at most `value`, or 0 if there is none. */
export function findFloorIndex(sortedValues, value) {
  let low = 0;
  let high = sortedValues.length - 1;
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (sortedValues[middle] <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}
