"""Saves, loads and gathers the state of a pipeline."""
