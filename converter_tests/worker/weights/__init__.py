"""Loads a model's weights, conditions untrained ones, and measures which layers they let a comparison see."""
