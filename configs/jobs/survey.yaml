# A first pass over an archive of trail-camera footage, to find the clips with an animal:
#   uvos segment s3://archive/2024 --out s3://masks/2024 --config configs/jobs/survey.yaml
preset: fast
fps: 2
roi: [0, 0, 1, 0.92]  # Excludes the camera's timestamp overlay.
crf:
  backend: none  # The survey uses only `presence` and `area`.
gpus: 4  # Leaves the cluster's other GPUs free for training.
