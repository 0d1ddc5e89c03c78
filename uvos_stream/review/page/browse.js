/** The filterable grid of videos. */
import { createElement, fetchJson, formatCount, formatTime, getElement, getFileName, sendRequest, showMessage } from "./common.js";

const MAX_CONCURRENT_THUMBNAILS = 3; // Leaves connections free for requests that the user triggers.
const RANKING_POLL_INTERVAL_MS = 700;
const thumbnailQueue = [];
let activeThumbnailCount = 0;
let latestRequestId = 0;

const visibilityObserver = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    visibilityObserver.unobserve(target);
    thumbnailQueue.push(target);
  }
  loadThumbnails();
});

function loadThumbnails() {
  while (activeThumbnailCount < MAX_CONCURRENT_THUMBNAILS && thumbnailQueue.length && !getElement("browse").hidden) {
    const thumbnail = thumbnailQueue.shift();
    if (!thumbnail.isConnected) continue;
    activeThumbnailCount++;
    sendRequest("thumbnail", { ...thumbnail.dataset })
      .then(async (response) => {
        const src = URL.createObjectURL(await response.blob());
        thumbnail.append(createElement("img", { src, alt: "", onload: () => URL.revokeObjectURL(src) }));
      })
      .catch(() => {}) // The card already shows why a video has no rows.
      .finally(() => {
        activeThumbnailCount--;
        loadThumbnails();
      });
  }
}

function createCard({ video, status, cause, duration_s, frames, doubt, best_frame, subjects, labels }) {
  const thumbnail = createElement("div", { className: "thumbnail" });
  const doubtBar = createElement("span", { className: "bar" });
  Object.assign(thumbnail.dataset, { video }, best_frame !== null && { frame: best_frame });
  if (frames !== 0 && status !== "failed") visibilityObserver.observe(thumbnail);
  doubtBar.style.setProperty("--fill", `${100 * doubt}%`);
  const details = [duration_s && formatTime(duration_s, 0), frames && (subjects ? formatCount(subjects, "subject") : "no subject"), labels.join(", ")];
  return createElement(
    "a",
    { className: "card", href: `#v=${encodeURIComponent(video)}`, title: video },
    thumbnail,
    createElement("h3", {}, getFileName(video)),
    createElement("p", { className: "muted" }, details.filter(Boolean).join(" · ")),
    status !== "done" && createElement("p", { className: status === "live" ? "muted" : "error" }, [status, cause].filter(Boolean).join(": ")),
    doubt !== null && createElement("div", { className: "row muted" }, `doubt ${doubt.toFixed(2)}`, doubtBar),
  );
}

/** Replace all but the first option of `select` with `values`, preserving the selection if possible. */
function setOptions(select, values) {
  const selectedValue = select.value;
  select.replaceChildren(select.options[0], ...values.map((value) => new Option(value, value)));
  select.value = values.includes(selectedValue) ? selectedValue : "";
}

/**
 * Fetch the videos from offset `start`, and render them if `shouldRender(page)` is true. Polling
 * uses `shouldRender` to avoid rendering the same cards again.
 */
export async function loadVideos(start = 0, shouldRender = () => true) {
  const requestId = ++latestRequestId;
  const form = getElement("filters");
  try {
    const page = await fetchJson("videos", { start, ...Object.fromEntries(new FormData(form)) });
    if (requestId !== latestRequestId) return;
    if (!page.is_ranked) setTimeout(() => requestId === latestRequestId && loadVideos(0, ({ is_ranked }) => is_ranked), RANKING_POLL_INTERVAL_MS);
    if (!shouldRender(page)) return;
    setOptions(form.elements.status, page.statuses);
    setOptions(form.elements.label, page.labels);
    getElement("cards")[start ? "append" : "replaceChildren"](...page.videos.map(createCard));
    const matchPrefix = page.match_count < page.total_count ? `${page.match_count.toLocaleString("en")} of ` : "";
    const sortStatus = page.is_ranked ? "sorted by doubt, highest first" : "sorting…";
    showMessage(getElement("count"), page.error ?? `${matchPrefix}${formatCount(page.total_count, "video")}, ${sortStatus}`, !!page.error);
    const emptyMessage = page.total_count ? "No video matches these filters." : "This table has no videos yet. Add some with `uvos segment`.";
    showMessage(getElement("no-cards"), page.is_ranked ? emptyMessage : "Reading the rows…");
    getElement("no-cards").hidden = page.match_count > 0;
    getElement("load-more").hidden = getElement("cards").childElementCount >= page.match_count;
  } catch (error) {
    getElement("no-cards").hidden = false;
    showMessage(getElement("no-cards"), error.message, true);
  }
}

getElement("filters").oninput = () => loadVideos();
getElement("filters").onsubmit = (event) => event.preventDefault();
getElement("load-more").onclick = () => loadVideos(getElement("cards").childElementCount);
