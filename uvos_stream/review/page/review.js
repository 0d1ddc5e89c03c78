/** The router, which shows the video list or a single video according to the URL fragment. */
import { loadVideos } from "./browse.js";
import { fetchJson, getElement, getFileName } from "./common.js";
import { initialiseToken } from "./token.js";
import { closeVideo, openVideo } from "./watch.js";

function renderRoute() {
  if (!getElement("token-form").hidden) return;
  const video = new URLSearchParams(location.hash.slice(1)).get("v");
  getElement("browse").hidden = !!video;
  getElement("watch").hidden = !video;
  Object.assign(getElement("title"), { textContent: video ? getFileName(video) : "", title: video ?? "" });
  document.title = video ? `${getFileName(video)} · uvos-stream` : "uvos-stream";
  closeVideo();
  if (video) openVideo(video);
  else loadVideos();
}

addEventListener("hashchange", renderRoute);
initialiseToken("api/table", async () => {
  renderRoute();
  const { uri } = await fetchJson("table");
  Object.assign(getElement("home"), { textContent: getFileName(uri), title: uri });
});
