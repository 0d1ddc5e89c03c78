"""The `uvos view` web application, for browsing, playing, correcting and exporting a table."""
