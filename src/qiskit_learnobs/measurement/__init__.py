"""Measurement data and its statistics, basis selection, light cones and usage estimates."""
