# The first training stage of both shipped models.
# --data is a directory that contains DUTS-TR/ and DAVIS/.
model: {name: rgbl, encoder: dinov2-s}
data:
  sets: [{path: DUTS-TR}, {path: DAVIS, split: train}]
  held_videos: [bmx-bumps, dance-jump, dog-agility, drift-turn, flamingo, scooter-gray]
  held_stills: 0.02
  still_groups: 12000
  video_groups: 840
batch: {stills: 8, videos: 1, twins_after: 2250}
optimiser: {name: muon, rate: 2.0e-3, weight_decay: 0.05, warmup: 60}
steps: 4500
true_regions: 0.05
