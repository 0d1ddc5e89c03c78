# Fine-tunes a shipped model on your videos. --data is a directory that contains NAME.mp4 and
# NAME/00000.png, with any subset of the frames labelled, or any other layout in docs/training.md.
# The sizes suit a few videos: for more, increase data.video_groups and steps together.
start: rgbl
data:
  held_frames: 0.15
  held_stills: 0.1
  video_groups: 60
  still_groups: 300
  window: 3
  paste: false
batch: {stills: 6, videos: 2}
optimiser: {name: adamw, rate: 1.0e-3, weight_decay: 0.01, warmup: 10}
steps: 150
true_regions: 0
checkpoint_every: 50
