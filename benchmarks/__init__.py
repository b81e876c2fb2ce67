"""Timings and accuracy curves of the shipped bundles and their peers. See docs/performance.md."""
