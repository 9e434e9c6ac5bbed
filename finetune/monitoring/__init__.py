"""Metrics, progress, trackers and the report. These watch, and decide nothing."""
