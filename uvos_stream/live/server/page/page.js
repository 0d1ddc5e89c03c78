/** The live page, which streams a webcam or a video file to the server and draws the masks. */
import { buildMaskPath, drawSubjects, findSubjectAt, toFrameCoordinates } from "./masks.js";
import { buildQuery, initialiseToken } from "./token.js";

const MAX_LONG_SIDE = 854; // Larger frames use more bandwidth and give nearly the same masks.
const MAX_IN_FLIGHT = 8; // Above this count frames are dropped, so a slow link accumulates no latency.
const TRUNCATION_MESSAGE = "Some subjects are omitted. Increase the server's subjects.most to track more.";
const STATISTICS_WINDOW_MS = 2000;
const NOTICE_DURATION_MS = 3000;
const STALL_TIMEOUT_MS = 4000;

const getElement = (id) => document.getElementById(id);
let session = null;
let displayedFrameAndRow = null;

function setStatus(text, isError = false) {
  getElement("status").textContent = text;
  getElement("status").classList.toggle("error", isError);
}

/** Draw `row` on the `frame` that it was computed from, so that masks never lag behind the video. */
function drawFrame(frame, row) {
  displayedFrameAndRow = [frame, row];
  const canvas = getElement("frame-canvas");
  const context = canvas.getContext("2d");
  Object.assign(canvas, { width: row.width, height: row.height, hidden: false });
  getElement("placeholder").hidden = true;
  if (getElement("view").value === "cutout") context.clip(buildMaskPath(row.rle, row.height));
  context.drawImage(frame, 0, 0);
  if (getElement("view").value === "overlay") drawSubjects(context, row, row.subjects);
}

function clearStatistics() {
  for (const valueElement of document.querySelectorAll("dd")) valueElement.textContent = "–";
}

/** The playback and streaming of one source, with automatic reconnection. */
class StreamSession {
  video = Object.assign(document.createElement("video"), { muted: true, loop: true, playsInline: true });
  inFlightFrames = [];
  latencySamples = [];
  frameCount = 0;
  maxSubjectId = 0;
  noticeEndMs = 0;
  droppedCount = 0;
  retryDelayMs = 500;
  selectedIds = new Set();
  sendQueue = Promise.resolve();

  async startStream(name, source) {
    this.name = name;
    Object.assign(this.video, source);
    await this.video.play();
    if (!this.video.videoWidth) throw new Error("it has no video track that this browser can decode");
    this.video.onerror = () => this.abortStream("The rest of this file cannot be decoded. Repair it, or open another file.");
    for (const track of this.video.srcObject?.getTracks() ?? []) {
      track.onended = () => this.abortStream("The webcam has stopped. Check that it is connected, and select it again.");
    }
    this.lastActivityMs = performance.now();
    this.stallTimer = setInterval(() => this.detectStall(), 500);
    this.openSocket();
    this.requestNextFrame();
  }

  abortStream(message) {
    if (this.isClosed) return;
    stopSession();
    setStatus(message, true);
  }

  /** Report whether the server or the source has stalled, after `STALL_TIMEOUT_MS` with no reply. */
  detectStall() {
    const now = performance.now();
    if (document.hidden || this.socket.readyState !== WebSocket.OPEN) this.lastActivityMs = now;
    if (now - this.lastActivityMs < STALL_TIMEOUT_MS || now < this.noticeEndMs) return;
    clearStatistics();
    if (this.inFlightFrames.length) setStatus("The server has not responded for several seconds. Check the server and the network.", true);
    else setStatus("The source is not producing frames. Press Stop, and select a source again.", true);
  }

  close() {
    this.isClosed = true;
    clearInterval(this.stallTimer);
    this.socket?.close();
    this.video.pause();
    this.video.srcObject?.getTracks().forEach((track) => track.stop());
    URL.revokeObjectURL(this.video.src);
  }

  openSocket() {
    if (this.isClosed) return;
    const url = new URL("v1/stream", location.href);
    url.protocol = url.protocol.replace("http", "ws");
    url.search = buildQuery({ name: this.name });
    this.inFlightFrames = [];
    this.row = null;
    this.selectedIds.clear();
    getElement("automatic").hidden = true;
    this.socket = new WebSocket(url);
    this.socket.onopen = () => setStatus("Connected.");
    this.socket.onmessage = ({ data }) => this.handleReply(JSON.parse(data));
    this.socket.onclose = async ({ reason }) => {
      const isAuthorised = await validateToken();
      if (this.isClosed) return;
      clearStatistics();
      const cause = isAuthorised ? reason || "No connection to the server." : "The token is missing or invalid. Enter it above.";
      setStatus(`${cause} Reconnecting…`, true);
      setTimeout(() => this.openSocket(), this.retryDelayMs);
      this.retryDelayMs = Math.min(2 * this.retryDelayMs, 5000);
    };
  }

  requestNextFrame() {
    this.video.requestVideoFrameCallback((now) => {
      if (this.isClosed) return;
      this.requestNextFrame();
      if (this.socket.readyState !== WebSocket.OPEN) return;
      this.frameCount++;
      if (this.inFlightFrames.length < MAX_IN_FLIGHT) this.sendFrame(now);
      else this.droppedCount++;
    });
  }

  sendFrame(captureTimeMs) {
    const { video, socket } = this;
    const scale = Math.min(1, MAX_LONG_SIDE / Math.max(video.videoWidth, video.videoHeight));
    const frame = new OffscreenCanvas(Math.round(video.videoWidth * scale), Math.round(video.videoHeight * scale));
    frame.getContext("2d").drawImage(video, 0, 0, frame.width, frame.height);
    this.inFlightFrames.push({ frame, captureTimeMs });
    const hasAlpha = !video.srcObject && new Uint32Array(frame.getContext("2d").getImageData(0, 0, frame.width, frame.height).data.buffer).some((rgba) => rgba < 0x80000000);
    const blobPromise = frame.convertToBlob({ type: hasAlpha ? "image/png" : "image/jpeg", quality: 0.9 });
    // Encoding can complete out of order, so `sendQueue` serialises the sends.
    this.sendQueue = this.sendQueue.then(() => blobPromise).then((blob) => {
      socket.send(JSON.stringify({ time_s: captureTimeMs / 1000 }));
      socket.send(blob);
    });
  }

  /** Send a hint that selects the object at (`x`, `y`), or removes it if it is already selected. */
  toggleSelection(x, y) {
    const { row, selectedIds, socket } = this;
    if (!row || socket.readyState !== WebSocket.OPEN || Math.min(x, y) < 0 || x >= row.width || y >= row.height) return;
    const clickedSubject = findSubjectAt(row, row.subjects, x, y);
    const id = clickedSubject?.id ?? this.maxSubjectId + 1;
    this.maxSubjectId = Math.max(this.maxSubjectId, id);
    const hint = selectedIds.delete(id) ? { id, remove: true } : { id, frame: row.frame, points: [[x, y]] };
    if (hint.points) selectedIds.add(id);
    this.sendQueue = this.sendQueue.then(() => socket.send(JSON.stringify({ hint })));
    getElement("automatic").hidden = false;
    this.showNotice(hint.points ? "Selecting the object… The first click also loads a model." : "Removing the subject…");
  }

  /** Clear all hints by reconnecting, which starts a new video. */
  resetHints() {
    this.socket.onclose = this.socket.onmessage = null;
    this.socket.close();
    this.openSocket();
  }

  /** Show `text` as the status, and stop rows from replacing it for `NOTICE_DURATION_MS`. */
  showNotice(text, isError = false) {
    this.noticeEndMs = performance.now() + NOTICE_DURATION_MS;
    setStatus(text, isError);
  }

  handleReply(reply) {
    if ("hint" in reply) {
      this.selectedIds.delete(reply.hint);
      return this.showNotice(reply.error, true);
    }
    const { frame, captureTimeMs } = this.inFlightFrames.shift();
    if (this.isClosed) return;
    this.retryDelayMs = 500;
    this.lastActivityMs = performance.now();
    if (reply.error) setStatus(reply.error, true);
    else if (reply.dropped) this.droppedCount++;
    else {
      drawFrame(frame, reply);
      this.row = reply;
      this.maxSubjectId = Math.max(this.maxSubjectId, ...reply.subjects.map(({ id }) => id));
      if (performance.now() > this.noticeEndMs) setStatus(reply.left_out ? TRUNCATION_MESSAGE : reply.video);
      this.updateStatistics(reply, captureTimeMs);
    }
  }

  updateStatistics(row, captureTimeMs) {
    const now = performance.now();
    this.latencySamples = this.latencySamples.filter(({ timeMs }, index) => now - timeMs < STATISTICS_WINDOW_MS || index === this.latencySamples.length - 1);
    this.latencySamples.push({ timeMs: now, latencyMs: now - captureTimeMs });
    const sampleCount = this.latencySamples.length;
    const durationMs = now - this.latencySamples[0].timeMs;
    if (durationMs) getElement("rate").textContent = ((1000 * (sampleCount - 1)) / durationMs).toFixed(1);
    getElement("latency").textContent = `${Math.round(this.latencySamples.reduce((sum, { latencyMs }) => sum + latencyMs, 0) / sampleCount)} ms`;
    getElement("dropped").textContent = `${Math.round((100 * this.droppedCount) / this.frameCount)}%`;
    const areaPercent = ((100 * row.area) / (row.width * row.height)).toFixed(1);
    getElement("subjects").textContent = row.area ? `${row.subjects.length}, on ${areaPercent}% of the frame` : "none";
  }
}

function stopSession() {
  session?.close();
  session = null;
  getElement("stop").disabled = getElement("automatic").hidden = true;
  clearStatistics();
}

async function startSession(name, label, getSource) {
  stopSession();
  displayedFrameAndRow = null;
  getElement("frame-canvas").hidden = true;
  getElement("placeholder").hidden = false;
  const newSession = (session = new StreamSession());
  getElement("stop").disabled = false;
  setStatus("Starting…");
  try {
    await newSession.startStream(name, await getSource());
  } catch (error) {
    if (session === newSession) {
      stopSession();
      setStatus(`Cannot play ${label}: ${error.message}`, true);
    }
  }
  if (session !== newSession) newSession.close(); // It was stopped during the camera permission prompt.
}

const validateToken = initialiseToken("v1/info");
getElement("webcam").onclick = () =>
  startSession("webcam", "the webcam", async () => {
    if (!navigator.mediaDevices) throw new Error("browsers allow webcam access only on localhost or over HTTPS.");
    return { srcObject: await navigator.mediaDevices.getUserMedia({ video: { frameRate: 24 } }) };
  });
getElement("open-file").onclick = () => getElement("file").click();
getElement("file").onchange = ({ target }) => {
  const [file] = target.files;
  if (file) startSession("file", file.name, () => ({ src: URL.createObjectURL(file) }));
  target.value = ""; // Otherwise, selecting the same file again fires no change event.
};
getElement("frame-canvas").onclick = (event) => session?.row && session.toggleSelection(...toFrameCoordinates(event, getElement("frame-canvas"), session.row));
getElement("automatic").onclick = () => session?.resetHints();
getElement("stop").onclick = () => {
  stopSession();
  setStatus("Stopped.");
};
getElement("view").onchange = () => displayedFrameAndRow && drawFrame(...displayedFrameAndRow);
