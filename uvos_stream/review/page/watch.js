/** The view of one video: its player, timeline and subject list, with corrections and exports. */
import { createElement, fetchJson, findFloorIndex, formatCount, formatTime, getElement, showMessage } from "./common.js";
import { Draft } from "./draft.js";
import { drawSubjects, findSubjectAt, getSubjectColour, toFrameCoordinates } from "./masks.js";
import { Player } from "./player.js";
import { Timeline } from "./timeline.js";

const SHORT_SIDES = [360, 540, 720];
const MIN_DRAG_PX = 6;
const POLL_INTERVAL_MS = 300;
const MAX_LISTED_SUBJECTS = 500;
const draftsByVideo = new Map(); // Drafts persist when the user navigates to another video.
let activeView = null;

class VideoView {
  selectedId = null;
  uncheckedIds = new Set();
  isBusy = false;

  constructor(video, data, position) {
    Object.assign(this, { video, data, corrections: { read_only: "Loading…" } });
    this.draft = draftsByVideo.get(video) ?? new Draft(video, data.subjects, []);
    const maxShortSide = SHORT_SIDES.find((side) => side >= 0.8 * getElement("stage").clientHeight * devicePixelRatio) ?? SHORT_SIDES.at(-1);
    this.player = new Player(video, data.times, maxShortSide, () => this.drawFrame(), (message) => showMessage(getElement("stage-message"), message, true));
    this.timeline = new Timeline(getElement("timeline"), data, (seconds) => this.player.seekTime(seconds));
    this.player.seekPosition(position);
    this.renderView();
  }

  async loadCorrections() {
    this.corrections = await fetchJson("corrections", { video: this.video });
    if (!draftsByVideo.has(this.video)) draftsByVideo.set(this.video, (this.draft = new Draft(this.video, this.data.subjects, this.corrections.ids ?? [])));
    if (activeView !== this) return;
    getElement("repeat").hidden = !this.corrections.file?.length;
    URL.revokeObjectURL(getElement("hints").href);
    getElement("hints").href = URL.createObjectURL(new Blob([this.corrections.file], { type: "application/json" }));
    getElement("hints-command").textContent = this.corrections.command;
    this.renderView();
    const { task } = await fetchJson("table");
    if (task?.state === "running") await this.pollTask();
  }

  get isEditable() {
    return !this.corrections.read_only && !this.isBusy;
  }

  /** Draw the player's current frame with its masks, and `dragBox` (x, y, w, h) if it is set. */
  drawFrame(dragBox = null) {
    if (activeView !== this || !this.player.currentFrame) return;
    const { row, image, position } = this.player.currentFrame;
    const canvas = getElement("frame-canvas");
    const context = canvas.getContext("2d");
    const { width, height } = image ?? row;
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    canvas.hidden = false;
    if (image) context.drawImage(image, 0, 0);
    else context.clearRect(0, 0, width, height);
    if (getElement("show-masks").checked) drawSubjects(context, row, this.draft.getRowSubjects(row), (id) => (this.selectedId && id !== this.selectedId ? 0.2 : 0.5));
    if (dragBox) {
      Object.assign(context, { strokeStyle: "white", lineWidth: 2 });
      context.strokeRect(...dragBox.map((coordinate, index) => coordinate * (index % 2 ? height / row.height : width / row.width)));
    }
    showMessage(getElement("stage-message"), row.error ? `Showing masks only. ${row.error}` : "");
    getElement("clock").textContent = `${formatTime(row.time_s, 2)} / ${formatTime(this.data.times.at(-1), 2)} · frame ${row.frame}`;
    getElement("play").textContent = this.player.isPlaying ? "Pause" : "Play";
    this.timeline.drawPlayhead(position);
  }

  renderView() {
    if (activeView && activeView !== this) return;
    const { draft, isEditable, selectedId } = this;
    const { subjects } = draft;
    getElement("subjects").replaceChildren(...subjects.slice(0, MAX_LISTED_SUBJECTS).map((subject) => this.createSubjectItem(subject)));
    const instructions = selectedId
      ? `Click to add a region to subject ${selectedId}, or drag a box to replace its mask.`
      : `${subjects.length ? "Click a subject to edit its mask." : "This video has no subject."} Click an object, or drag a box around it, to add it.`;
    getElement("instructions").textContent = this.corrections.read_only ? `Read-only. ${this.corrections.read_only}` : instructions;
    getElement("exclude-option").hidden = !selectedId || !isEditable;
    getElement("frame-canvas").classList.toggle("editable", isEditable);
    this.updateButtons();
    this.drawFrame();
    this.updateExportCommand();
  }

  updateButtons() {
    const { isEditable, draft } = this;
    getElement("changes").hidden = getElement("add-subject").hidden = !!this.corrections.read_only;
    getElement("add-subject").disabled = !isEditable;
    getElement("apply").disabled = getElement("discard").disabled = !isEditable || !draft.changeCount;
    getElement("apply").textContent = draft.changeCount ? `Apply ${formatCount(draft.changeCount, "change")}` : "Apply";
    getElement("undo").disabled = !isEditable || !this.corrections.can_undo;
    getElement("export").disabled = this.isBusy || !this.exportRequest.ids.length;
    getElement("next-doubt").disabled = !this.data.doubts.length;
  }

  createSubjectItem({ id, label, remove, runs }) {
    const { times } = this.data;
    const disabled = !this.isEditable;
    const badge = createElement("button", { className: "badge", title: `Show subject ${id}`, onclick: () => this.selectSubject(id, true) }, `${id}`);
    badge.style.background = getSubjectColour(id);
    const toggleExport = ({ target }) => {
      this.uncheckedIds[target.checked ? "delete" : "add"](id);
      this.updateButtons();
      this.updateExportCommand();
    };
    const updateLabel = ({ target }) => {
      this.draft.editSubject(id, { label: target.value.trim() });
      this.updateButtons();
      this.drawFrame();
    };
    const toggleRemoval = () => {
      this.draft.editSubject(id, { remove: !remove });
      this.selectSubject(null);
    };
    return createElement(
      "li",
      { className: `${id === this.selectedId ? "selected" : ""} ${remove ? "removed" : ""}` },
      createElement("input", { type: "checkbox", checked: !!runs && !this.uncheckedIds.has(id), disabled: !runs, ariaLabel: `Export subject ${id}`, onchange: toggleExport }),
      badge,
      createElement("input", { className: "label", value: label ?? "", placeholder: "no label", maxLength: 200, disabled, ariaLabel: `Label of subject ${id}`, oninput: updateLabel }),
      createElement("time", {}, runs ? `${formatTime(times[runs[0][0]])}–${formatTime(times[runs.at(-1)[1]])}` : "new"),
      !this.corrections.read_only && createElement("button", { className: "remove", disabled, ariaLabel: `${remove ? "Restore" : "Remove"} subject ${id}`, onclick: toggleRemoval }, remove ? "↺" : "✕"),
    );
  }

  /** Select subject `id`. With `shouldSeek`, seek to its best frame if the current frame lacks it. */
  selectSubject(id, shouldSeek = false) {
    this.selectedId = id;
    getElement("exclude").checked = false;
    const storedSubject = this.data.subjects.find((subject) => subject.id === id);
    const { position } = this.player;
    if (shouldSeek && storedSubject && !storedSubject.runs.some(([firstPosition, lastPosition]) => firstPosition <= position && position <= lastPosition)) {
      this.player.seekPosition(findFloorIndex(this.data.frames, storedSubject.best_frame));
    }
    this.renderView();
  }

  /** Start a drag at `downEvent`. A drag shorter than `MIN_DRAG_PX` is handled as a click. */
  startDrag(downEvent) {
    const canvas = getElement("frame-canvas");
    if (!this.isEditable || downEvent.button || canvas.classList.contains("loading")) return;
    this.player.pausePlayback();
    const { row, position } = this.player.currentFrame;
    const [x, y] = toFrameCoordinates(downEvent, canvas, row);
    this.player.seekPosition(position);
    const computeDragBox = (event) => {
      if (Math.hypot(event.clientX - downEvent.clientX, event.clientY - downEvent.clientY) < MIN_DRAG_PX) return null;
      const [left, right, top, bottom] = [[x, row.width], [y, row.height]].flatMap(([start, maxCoordinate], axis) =>
        [start, toFrameCoordinates(event, canvas, row)[axis]].map((coordinate) => Math.max(0, Math.min(coordinate, maxCoordinate))).sort((a, b) => a - b));
      return [left, top, right - left, bottom - top];
    };
    canvas.setPointerCapture(downEvent.pointerId);
    canvas.onpointermove = (event) => this.drawFrame(computeDragBox(event));
    canvas.onpointerup = (event) => {
      canvas.onpointermove = canvas.onpointerup = null;
      const box = computeDragBox(event);
      const clickedSubject = findSubjectAt(row, this.draft.getRowSubjects(row), x, y);
      if (!box && (Math.min(x, y) < 0 || x >= row.width || y >= row.height)) return this.selectSubject(null);
      if (!box && !this.selectedId && clickedSubject) return this.selectSubject(clickedSubject.id);
      const isNegative = this.selectedId && (event.shiftKey || getElement("exclude").checked);
      this.submitPrompt(this.selectedId ?? this.draft.nextId, row.frame, box ? { box } : { [isNegative ? "negativePoint" : "point"]: [x, y] });
    };
  }

  async submitPrompt(id, frame, prompt) {
    getElement("frame-canvas").classList.add("loading");
    showMessage(getElement("status"), "Segmenting… The first prompt also loads a 156 MB model.");
    await runAndReportErrors(async () => {
      await this.draft.addPrompt(id, frame, prompt);
      this.selectedId = id;
      showMessage(getElement("status"), "");
    });
    getElement("frame-canvas").classList.remove("loading");
    this.renderView();
  }

  get exportRequest() {
    const [format, background] = getElement("format").value.split(" ");
    return { video: this.video, format, background, ids: this.data.subjects.map(({ id }) => id).filter((id) => !this.uncheckedIds.has(id)) };
  }

  async updateExportCommand() {
    const request = (this.latestCommandRequest = this.exportRequest);
    const command = request.ids.length ? await fetchJson("command", {}, request).catch(() => "") : "";
    if (activeView === this && request === this.latestCommandRequest) getElement("export-command").textContent = command;
  }

  async runTask(route, body = {}) {
    await fetchJson(route, { video: this.video }, body);
    await this.pollTask();
  }

  /** Poll the server's background task and show its progress until it ends. */
  async pollTask() {
    let task;
    this.isBusy = true;
    this.selectSubject(null);
    getElement("task").hidden = false;
    try {
      while (({ task } = await fetchJson("table")) && task && ["running", "stopping"].includes(task.state)) {
        const isDeterminate = task.total_count && task.unit !== "hint";
        const action = task.kind === "export" ? "Exporting" : "Segmenting the video";
        if (activeView !== this) return;
        if (isDeterminate) getElement("progress").value = task.completed_count / task.total_count;
        else getElement("progress").removeAttribute("value");
        const indeterminateText = task.unit === "hint" ? `Propagating the corrections: frame ${task.completed_count} of ${task.total_count}` : action;
        showMessage(getElement("status"), isDeterminate ? `${action}: ${task.completed_count} of ${formatCount(task.total_count, task.unit)}…` : `${indeterminateText}…`);
        await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
      }
    } finally {
      this.isBusy = false;
      getElement("task").hidden = true;
    }
    if (task?.state === "done" && task.kind !== "export") draftsByVideo.delete(task.video);
    if (activeView !== this || !task) return;
    if (draftsByVideo.has(this.video)) this.renderView();
    else await openVideo(this.video, this.player.position);
    showMessage(getElement("status"), task.message, task.state === "failed");
  }

  seekNextDoubt() {
    const { doubts } = this.data;
    if (doubts.length) this.player.seekPosition((doubts.find(([firstPosition]) => firstPosition > this.player.position) ?? doubts[0])[0]);
  }

  /** Pause, and move one frame in `direction` (1 or -1), or one second if `bySecond` is true. */
  stepPlayhead(direction, bySecond) {
    const { player } = this;
    const { position, times } = player;
    player.pausePlayback();
    if (bySecond) player.seekTime(times[position] + direction + 1e-3);
    if (player.position === position) player.seekPosition(position + direction);
  }

  togglePlayback() {
    if (this.player.isPlaying) this.player.pausePlayback();
    else this.player.startPlayback();
  }
}

async function runAndReportErrors(callback) {
  try {
    await callback();
  } catch (error) {
    showMessage(getElement("status"), error.message, true);
  }
}

let latestNavigationId = 0;

export function closeVideo() {
  latestNavigationId++;
  activeView?.player.close();
  activeView = null;
}

export async function openVideo(video, position = 0) {
  closeVideo();
  const navigationId = latestNavigationId;
  getElement("frame-canvas").hidden = getElement("repeat").hidden = getElement("task").hidden = true;
  getElement("watch").classList.add("empty");
  showMessage(getElement("stage-message"), "Loading…");
  showMessage(getElement("status"), "");
  try {
    const data = await fetchJson("timeline", { video });
    if (navigationId !== latestNavigationId) return;
    if (!data.frames.length) throw new Error("This video has no rows. The video list shows the cause.");
    getElement("watch").classList.remove("empty");
    activeView = new VideoView(video, data, position);
    activeView.updateExportCommand();
    runAndReportErrors(() => activeView.loadCorrections());
  } catch (error) {
    if (navigationId === latestNavigationId) showMessage(getElement("stage-message"), error.message, true);
  }
}

const KEY_BINDINGS = {
  " ": () => activeView.togglePlayback(),
  k: () => activeView.togglePlayback(),
  arrowleft: ({ shiftKey }) => activeView.stepPlayhead(-1, shiftKey),
  arrowright: ({ shiftKey }) => activeView.stepPlayhead(1, shiftKey),
  ",": () => activeView.stepPlayhead(-1),
  ".": () => activeView.stepPlayhead(1),
  j: () => activeView.stepPlayhead(-1, true),
  l: () => activeView.stepPlayhead(1, true),
  home: () => activeView.player.seekPosition(0),
  end: () => activeView.player.seekPosition(Infinity),
  d: () => activeView.seekNextDoubt(),
  m: () => getElement("show-masks").click(),
  escape: () => activeView.selectSubject(null),
};
addEventListener("keydown", (event) => {
  const { target, key } = event;
  const handler = KEY_BINDINGS[key?.toLowerCase()];
  // Buttons are not matched: one keeps the focus after a click, and Space must still toggle playback.
  const isHandledByTarget = target.matches("select, input:not([type=checkbox])") || (key === " " && target.matches("summary, input"));
  if (!activeView || !handler || isHandledByTarget || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  handler(event);
});
addEventListener("keyup", (event) => activeView && event.key === " " && event.target.matches("button") && event.preventDefault());
addEventListener("resize", () => {
  activeView?.timeline.renderBackground();
  activeView?.drawFrame();
});
addEventListener("beforeunload", (event) => [...draftsByVideo.values()].some(({ changeCount }) => changeCount) && event.preventDefault());
getElement("frame-canvas").onpointerdown = (event) => activeView?.startDrag(event);
getElement("play").onclick = () => activeView.togglePlayback();
getElement("previous-frame").onclick = () => activeView.stepPlayhead(-1);
getElement("next-frame").onclick = () => activeView.stepPlayhead(1);
getElement("next-doubt").onclick = () => activeView.seekNextDoubt();
getElement("show-masks").onchange = () => activeView.drawFrame();
getElement("format").onchange = () => activeView.updateExportCommand();
getElement("add-subject").onclick = () => activeView.selectSubject(activeView.draft.nextId);
getElement("discard").onclick = () => {
  draftsByVideo.delete(activeView.video);
  openVideo(activeView.video, activeView.player.position);
};
getElement("apply").onclick = () => runAndReportErrors(() => activeView.runTask("apply", activeView.draft.correctionRequest));
getElement("undo").onclick = () => runAndReportErrors(() => activeView.runTask("undo"));
getElement("export").onclick = () => runAndReportErrors(() => activeView.runTask("export", activeView.exportRequest));
getElement("stop").onclick = () => runAndReportErrors(() => fetchJson("stop", {}, {}));
