# RGBL as published, on DeepLabv3 with ResNet-34. Requires GPUs.
# --data is a directory that contains DUTS-TR/ and DAVIS/.
model: {name: rgbl, encoder: resnet34, width: 256, nodes: 60, side: 473, motion: false, detail: false}
data:
  sets: [{path: DUTS-TR}, {path: DAVIS, split: train}]
  held_videos: [bmx-bumps, dance-jump, dog-agility, drift-turn, flamingo, scooter-gray]
  sampling: segments
  window: 7
  empty: 0
  paste: false
  rotation: 10
batch: {stills: 16, videos: 16, stills_every: 3}
optimiser: {name: sgd, rate: 2.5e-4, weight_decay: 5.0e-4, power: 0.9, clip: null}
steps: 20000  # The paper does not specify a step count.
overlap_weight: 0
