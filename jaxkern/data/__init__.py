"""Data as people hold it: dates, and the names and categories of a frame's columns."""
