/** Mask decoding, drawing and hit testing for canvases. */

/** Decode the COCO string `rle` to run lengths, in column-major order and background first. */
function decodeRunLengths(rle) {
  const runLengths = [];
  for (let offset = 0; offset < rle.length; ) {
    let value = 0;
    let shift = 0;
    let code;
    do {
      code = rle.charCodeAt(offset++) - 48;
      value |= (code & 0x1f) << shift;
      shift += 5;
    } while (code & 0x20);
    if (code & 0x10) value |= -1 << shift;
    runLengths.push(runLengths.length > 2 ? value + runLengths.at(-2) : value);
  }
  return runLengths;
}

/** Return a `Path2D` that covers the mask `rle`, whose frame is `height` pixels high. */
export function buildMaskPath(rle, height) {
  const path = new Path2D();
  let start = 0;
  decodeRunLengths(rle).forEach((length, index) => {
    const end = start + length;
    while (index % 2 && start < end) {
      const y = start % height;
      const rowCount = Math.min(height - y, end - start);
      path.rect((start - y) / height, y, 1, rowCount);
      start += rowCount;
    }
    start = end;
  });
  return path;
}

/** Return the CSS colour of subject `id`. It must match the colour in export/overlay.py. */
export function getSubjectColour(id, opacity = 1) {
  return `hsl(${335 + 137.5 * (id - 1)} 100% ${[58, 45, 72][(id - 1) % 3]}% / ${opacity})`;
}

/** Draw a subject's `id`, and its `label` if it has one, above `bbox`. */
function drawCaption(context, { id, label, bbox }) {
  const caption = label ? `${id} ${label}` : `${id}`;
  const fontSize = Math.max(9, Math.round(context.canvas.width / 50));
  context.font = `600 ${fontSize}px system-ui, sans-serif`;
  const width = context.measureText(caption).width + fontSize / 2;
  const height = 1.3 * fontSize;
  const x = Math.min(bbox.x + (bbox.w - width) / 2, context.canvas.width - width);
  const left = Math.max(0, x);
  const top = Math.max(0, bbox.y - height);
  context.fillStyle = getSubjectColour(id, 1);
  context.fillRect(left, top, width, height);
  context.fillStyle = "black";
  context.fillText(caption, left + fontSize / 4, top + fontSize);
}

/** Draw the masks and captions of `subjects`, scaled from the row's size to the canvas's size. */
export function drawSubjects(context, { width, height }, subjects, getOpacity = () => 0.5) {
  const scaleX = context.canvas.width / width;
  const scaleY = context.canvas.height / height;
  context.setTransform(scaleX, 0, 0, scaleY, 0, 0);
  for (const { id, rle } of subjects) {
    context.fillStyle = getSubjectColour(id, getOpacity(id));
    context.fill(buildMaskPath(rle, height));
  }
  context.resetTransform();
  for (const { id, label, bbox } of subjects) {
    if (bbox) drawCaption(context, { id, label, bbox: { x: bbox.x * scaleX, y: bbox.y * scaleY, w: bbox.w * scaleX } });
  }
}

/** Return the last of `subjects` whose mask contains the pixel (`x`, `y`), or undefined. */
export function findSubjectAt({ height }, subjects, x, y) {
  const pixelIndex = Math.floor(x) * height + Math.floor(y);
  return subjects.findLast(({ rle }) => {
    let end = 0;
    return decodeRunLengths(rle).findIndex((length) => (end += length) > pixelIndex) % 2 === 1;
  });
}

/**
 * Convert a pointer event's position to `[x, y]` in a row's pixels. The result can be outside the
 * frame. `canvas` must have `object-fit: contain`.
 */
export function toFrameCoordinates({ clientX, clientY }, canvas, { width, height }) {
  const box = canvas.getBoundingClientRect();
  const scale = Math.min(box.width / canvas.width, box.height / canvas.height);
  const normalisedX = (clientX - box.x - box.width / 2) / (scale * canvas.width) + 0.5;
  const normalisedY = (clientY - box.y - box.height / 2) / (scale * canvas.height) + 0.5;
  return [normalisedX * width, normalisedY * height];
}
