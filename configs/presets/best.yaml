decode: {side: 1080}
looks:
  per_second: 30
  wide_per_second: 4
  close_patches: 540
  wide_patches: 540
  spare: 1
