# The MinIO build that the tests use, running as a non-root user.
FROM mambaorg/micromamba:2
RUN micromamba install --yes --name base --channel conda-forge minio-server \
    && micromamba clean --all --yes
# A new volume inherits its owner and content from this path. Each directory is a bucket.
RUN mkdir -p /home/mambauser/data/footage /home/mambauser/data/masks
