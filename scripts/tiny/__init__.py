"""Tiny checkpoints with random weights, in the layouts that real ones are published in."""
