# Trains the shipped mask propagator.
# --data is a directory that contains DUTS-TR/ and DAVIS/.
task: carry
data:
  sets: [{path: DUTS-TR}, {path: DAVIS, split: train}]
  held_videos: [bmx-bumps, dance-jump, dog-agility, drift-turn, flamingo, scooter-gray]
  held_stills: 0.02
  still_groups: 1000
  video_groups: 4000
batch: {stills: 1, videos: 5}
optimiser: {name: muon, rate: 3.0e-3, weight_decay: 0.02, warmup: 40}
steps: 4000
checkpoint_every: 500
