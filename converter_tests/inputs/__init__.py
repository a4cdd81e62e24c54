"""Chooses what a model is called with: given inputs, generated ones, probes and sequences of calls."""
