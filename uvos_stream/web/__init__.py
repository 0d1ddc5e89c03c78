"""Access control, styles and mask drawing shared by the live page, review page and report."""
