# The second training stage of both shipped models, which adds the instance head and the mask
# tracking head to rgbl-draft.
# --data is a directory that contains the pseudo-labels in taught/, which `make taught` writes.
model: {name: rgbl, encoder: dinov2-s, things: true}
borrow: runs/rgbl-draft/model.safetensors
data:
  sets:
    - {path: taught/duts}
    - {path: taught/coco}
    - {path: taught/train, repeat: 3}
    - {path: taught/scenery}
  held_stills: 0.02
  still_groups: 3200
  video_groups: 400
  patches: 220  # Halves the cost of a step, relative to the full view size.
  window: 3
  empty: 0.08
batch: {stills: 6, videos: 2, rough: 1, twins_after: 0}
optimiser: {name: muon, rate: 2.0e-3, weight_decay: 0.05, warmup: 40}
steps: 2200
true_regions: 0
