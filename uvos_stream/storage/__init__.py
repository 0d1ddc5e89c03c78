"""One file API for local disks, S3 and GCS, addressed by path or URI."""
