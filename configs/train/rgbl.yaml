# Trains the shipped `rgbl`: rgbl-things, fine-tuned on new clips at the full view size.
# --data is a directory that contains the pseudo-labels in taught/, which `make taught` writes.
model: {name: rgbl, encoder: dinov2-s, things: true}
borrow: runs/rgbl-things/model.safetensors
data:
  sets:
    - {path: taught/duts}
    - {path: taught/coco}
    - {path: taught/train, repeat: 4}
    - {path: taught/scenery}
  held_stills: 0.02
  still_groups: 1200
  video_groups: 250
  window: 3
  empty: 0.08
batch: {stills: 6, videos: 2, rough: 1, twins_after: 0}
optimiser: {name: muon, rate: 6.0e-4, weight_decay: 0.05, warmup: 20}
steps: 800
true_regions: 0
seed: 1
