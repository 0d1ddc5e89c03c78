# MANet as published, on DeepLabv3 with ResNet-101: still images first, then videos. Requires a GPU.
# --data is a directory that contains DUTS-TR/ and DAVIS/.
model: {name: manet, encoder: resnet101, width: 256, nodes: 60, side: 473, motion: false, detail: false}
data:
  sets: [{path: DUTS-TR}, {path: DAVIS, split: train}]
  held_videos: [bmx-bumps, dance-jump, dog-agility, drift-turn, flamingo, scooter-gray]
  sampling: pairs
  empty: 0
  paste: false
  rotation: 10
batch: {stills: 5, videos: 5, stills_first: 20000}
optimiser: {name: sgd, rate: 2.5e-4, weight_decay: 5.0e-4, power: 0.9, clip: null}
steps: 40000  # The paper does not specify a step count.
overlap_weight: 0
