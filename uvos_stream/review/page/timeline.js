/** The timeline: a ruler with the high-doubt ranges, one row per subject, and a line at each cut. */
import { formatTime } from "./common.js";
import { getSubjectColour } from "./masks.js";

const RULER_HEIGHT = 34;
const ROW_HEIGHT = 20;
const LEFT_MARGIN = 34;
const RIGHT_MARGIN = 12;
const MAX_ROWS = 300;
const TICK_INTERVALS_S = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400];

export class Timeline {
  #backgroundCanvas = document.createElement("canvas");

  constructor(canvas, data, onSeek) {
    Object.assign(this, { canvas, data, startS: data.times[0] });
    this.durationS = data.times.at(-1) - this.startS || 1;
    const seekToPointer = ({ offsetX }) => onSeek(this.startS + (this.durationS * (offsetX + 0.5 - LEFT_MARGIN)) / (canvas.clientWidth - LEFT_MARGIN - RIGHT_MARGIN));
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      seekToPointer(event);
    };
    canvas.onpointermove = (event) => event.buttons && seekToPointer(event);
    Object.assign(canvas, { ariaValueMin: 0, ariaValueMax: data.frames.at(-1) });
    this.renderBackground();
  }

  #toCanvasX(seconds) {
    return LEFT_MARGIN + ((seconds - this.startS) / this.durationS) * (this.width - LEFT_MARGIN - RIGHT_MARGIN);
  }

  /** Render everything except the playhead to an offscreen canvas, at the current width. */
  renderBackground() {
    const { times, doubts, cuts } = this.data;
    const subjects = this.data.subjects.slice(0, MAX_ROWS);
    const height = RULER_HEIGHT + ROW_HEIGHT * subjects.length + 6;
    const theme = getComputedStyle(this.canvas);
    this.width = this.canvas.clientWidth;
    this.canvas.style.height = `${height}px`;
    for (const canvas of [this.canvas, this.#backgroundCanvas]) Object.assign(canvas, { width: this.width * devicePixelRatio, height: height * devicePixelRatio });
    const context = this.#backgroundCanvas.getContext("2d");
    const drawRuns = (runs, top, barHeight) => {
      for (const [firstPosition, lastPosition] of runs) {
        const left = this.#toCanvasX(times[firstPosition]);
        const right = this.#toCanvasX(times[lastPosition + 1] ?? times[lastPosition]);
        context.fillRect(left, top, Math.max(right - left, 2), barHeight);
      }
    };
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "11px system-ui, sans-serif";
    const tickIntervalS = TICK_INTERVALS_S.find((intervalS) => (intervalS / this.durationS) * this.width > 80) ?? this.durationS;
    for (let seconds = Math.ceil(this.startS / tickIntervalS) * tickIntervalS; seconds <= this.startS + this.durationS; seconds += tickIntervalS) {
      context.fillStyle = theme.getPropertyValue("--border");
      context.fillRect(this.#toCanvasX(seconds), 4, 1, height);
      context.fillStyle = theme.getPropertyValue("--muted");
      if (this.#toCanvasX(seconds) < this.width - 44) context.fillText(formatTime(seconds, tickIntervalS < 1 ? 1 : 0), this.#toCanvasX(seconds) + 5, 15);
    }
    context.fillStyle = theme.getPropertyValue("--doubt");
    drawRuns(doubts, RULER_HEIGHT - 13, 7);
    subjects.forEach(({ id, runs }, rowIndex) => {
      context.fillStyle = getSubjectColour(id);
      context.fillText(id, 8, RULER_HEIGHT + ROW_HEIGHT * rowIndex + 12, LEFT_MARGIN - 12);
      drawRuns(runs, RULER_HEIGHT + ROW_HEIGHT * rowIndex + 2, ROW_HEIGHT - 8);
    });
    context.fillStyle = theme.getPropertyValue("--text");
    for (const cutPosition of cuts) context.fillRect(this.#toCanvasX(times[cutPosition]) - 1, RULER_HEIGHT - 16, 2, height);
  }

  drawPlayhead(position) {
    const { canvas } = this;
    const context = canvas.getContext("2d");
    if (!canvas.width) return;
    context.clearRect(0, 0, canvas.width, canvas.height);
    context.drawImage(this.#backgroundCanvas, 0, 0);
    context.fillStyle = getComputedStyle(canvas).getPropertyValue("--accent");
    context.fillRect((this.#toCanvasX(this.data.times[position]) - 1) * devicePixelRatio, 0, 2 * devicePixelRatio, canvas.height);
    canvas.ariaValueNow = this.data.frames[position];
  }
}
