# Trains the shipped `manet`. It reuses the instance head, the mask tracking head and the cached
# clips of `rgbl`.
# --data is a directory that contains the pseudo-labels in taught/, which `make taught` writes.
model: {name: manet, encoder: dinov2-s, nodes: 16, things: true}
borrow: runs/rgbl/model.safetensors
choice_only: true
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
optimiser: {name: muon, rate: 1.0e-3, weight_decay: 0.05, warmup: 20}
steps: 600
true_regions: 0
seed: 1
