looks:
  per_second: 3
  live_per_second: 6
  wide_per_second: 1.5
  close_patches: 200
  wide_patches: 240
  agreement: 0.5
  spare: 0.7
