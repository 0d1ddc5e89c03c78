/** The corrections of one video that have not been applied yet. */
import { fetchJson } from "./common.js";

export class Draft {
  /** Each `prompt` (points and box) with the `rle` and `bbox` that it produced, keyed by `id@frame`. */
  previews = new Map();
  /** Each subject's new `label` or `remove` flag, keyed by id. */
  edits = new Map();

  constructor(video, storedSubjects, hintedIds) {
    Object.assign(this, { video, storedSubjects });
    this.maxStoredId = Math.max(0, ...storedSubjects.map(({ id }) => id), ...hintedIds.filter((id) => id < 900_000));
  }

  get changeCount() {
    return this.previews.size + this.edits.size;
  }

  get nextId() {
    return Math.max(this.maxStoredId, ...[...this.previews.values()].map(({ id }) => id)) + 1;
  }

  /** The stored subjects followed by the new subjects, with `edits` applied. */
  get subjects() {
    const newIds = new Set([...this.previews.values()].map(({ id }) => id).filter((id) => id > this.maxStoredId));
    return [...this.storedSubjects, ...[...newIds].map((id) => ({ id }))].map((subject) => ({ ...subject, ...this.edits.get(subject.id) }));
  }

  /** Return the subjects of `row` with this draft applied. */
  getRowSubjects(row) {
    const framePreviews = [...this.previews.values()].filter(({ frame }) => frame === row.frame);
    const unchangedSubjects = row.subjects.filter(({ id }) => !framePreviews.some((preview) => preview.id === id));
    return [...unchangedSubjects, ...framePreviews.map(({ id, rle, bbox }) => ({ id, rle, bbox }))]
      .map((subject) => ({ ...subject, ...this.edits.get(subject.id) }))
      .filter(({ remove }) => !remove);
  }

  /**
   * Add a `point`, `negativePoint` or `box` to the prompt of subject `id` on `frame`, and fetch its
   * mask. The draft is unchanged if the server finds no object.
   */
  async addPrompt(id, frame, { point, negativePoint, box }) {
    const key = `${id}@${frame}`;
    const previousPrompt = (!box && this.previews.get(key)?.prompt) || { points: [], not_points: [], box };
    const prompt = {
      id,
      frame,
      is_refinement: id <= this.maxStoredId,
      box: previousPrompt.box,
      points: [...previousPrompt.points, ...(point ? [point] : [])],
      not_points: [...previousPrompt.not_points, ...(negativePoint ? [negativePoint] : [])],
    };
    this.previews.set(key, { id, frame, prompt, ...(await fetchJson("segment", { video: this.video }, prompt)) });
  }

  editSubject(id, edit) {
    const { label, remove } = { ...this.edits.get(id), ...edit };
    if (remove && id > this.maxStoredId) {
      for (const [key, preview] of this.previews) if (preview.id === id) this.previews.delete(key);
      this.edits.delete(id);
    } else if (label || remove) this.edits.set(id, { ...(label && { label }), ...(remove && { remove }) });
    else this.edits.delete(id);
  }

  get correctionRequest() {
    return {
      prompts: [...this.previews.values()].map(({ prompt }) => prompt),
      edits: [...this.edits].map(([id, edit]) => ({ id, ...edit })),
    };
  }
}
