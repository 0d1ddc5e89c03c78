/** Playback of a video's rows. Each row is fetched with its frame, so masks never lag behind the video. */
import { findFloorIndex, sendRequest } from "./common.js";

const BATCH_FRAMES = 6;
const PREFETCH_FRAMES = 18;
const MAX_CACHED_FRAMES = 240;

export class Player {
  position = 0;
  isPlaying = false;
  /** The displayed frame's `position`, `row` and `image`. `image` is null if decoding failed. */
  currentFrame = null;
  #frameCache = new Map();
  #isLoading = false;
  #isDecoding = false;
  #isClosed = false;
  #clockOffsetS = 0;

  /**
   * `maxShortSide` limits the size of the fetched images. `onUpdate` is called when `currentFrame`
   * changes or playback pauses, and `onError` is called with a message when a frame fails to load.
   */
  constructor(video, times, maxShortSide, onUpdate, onError) {
    Object.assign(this, { video, times, maxShortSide, onUpdate, onError });
  }

  seekPosition(position) {
    this.position = Math.max(0, Math.min(position, this.times.length - 1));
    this.#clockOffsetS = performance.now() / 1000 - this.times[this.position];
    this.#updateFrames();
  }

  seekTime(seconds) {
    this.seekPosition(findFloorIndex(this.times, seconds));
  }

  startPlayback() {
    if (this.isPlaying) return;
    this.isPlaying = true;
    this.seekPosition(this.position === this.times.length - 1 ? 0 : this.position);
    const advancePlayback = () => {
      if (!this.isPlaying) return;
      const targetPosition = findFloorIndex(this.times, performance.now() / 1000 - this.#clockOffsetS);
      while (this.position < targetPosition && this.#frameCache.has(this.position) && this.#frameCache.has(this.position + 1)) this.position++;
      if (this.position < targetPosition) this.seekPosition(this.position); // Reset the clock while buffering.
      if (this.position === this.times.length - 1) return this.pausePlayback();
      this.#updateFrames();
      this.animationFrameId = requestAnimationFrame(advancePlayback);
    };
    advancePlayback();
  }

  pausePlayback() {
    this.isPlaying = false;
    cancelAnimationFrame(this.animationFrameId);
    this.#updateFrames();
    if (this.currentFrame) this.onUpdate();
  }

  close() {
    this.#isClosed = true;
    this.isPlaying = false;
  }

  #updateFrames() {
    if (this.#isClosed) return;
    this.#loadFrames().catch((error) => this.#handleError(error));
    this.#decodeCurrentFrame().catch((error) => this.#handleError(error));
  }

  #handleError(error) {
    this.isPlaying = this.#isLoading = this.#isDecoding = false;
    if (!this.#isClosed) this.onError(error.message);
  }

  async #loadFrames() {
    let start = this.position;
    const end = Math.min(start + (this.isPlaying ? PREFETCH_FRAMES : 2), this.times.length);
    while (start < end && this.#frameCache.has(start)) start++;
    if (this.#isLoading || start === end) return;
    this.#isLoading = true;
    // Stepping backward requires a seek on the server, so prefetch a batch in that direction.
    const backwardCount = !this.isPlaying && this.#frameCache.has(start + 1) && start === this.position ? Math.min(start, BATCH_FRAMES) : 0;
    const count = backwardCount ? backwardCount + 1 : start === this.position ? 1 : BATCH_FRAMES;
    start -= backwardCount;
    const payload = await (await sendRequest("frames", { video: this.video, start, count, side: this.maxShortSide })).arrayBuffer();
    let offset = 4 + new DataView(payload).getUint32(0);
    const rows = JSON.parse(new TextDecoder().decode(payload.slice(4, offset)));
    if (!rows.length) throw new Error("This video's rows have changed. Open it again.");
    for (const row of rows) this.#frameCache.set(start++, { row, jpeg: new Blob([payload.slice(offset, (offset += row.bytes))]) });
    for (const evictedPosition of [...this.#frameCache.keys()].slice(0, -MAX_CACHED_FRAMES)) this.#frameCache.delete(evictedPosition);
    this.#isLoading = false;
    this.#updateFrames();
  }

  async #decodeCurrentFrame() {
    const { position } = this;
    const frame = this.#frameCache.get(position);
    if (this.#isDecoding || !frame || this.currentFrame?.position === position) return;
    this.#isDecoding = true;
    const image = frame.jpeg.size ? await createImageBitmap(frame.jpeg) : null;
    this.currentFrame?.image?.close();
    this.currentFrame = { position, row: frame.row, image };
    this.#isDecoding = false;
    if (!this.#isClosed) this.onUpdate();
    this.#updateFrames();
  }
}
