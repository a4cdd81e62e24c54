"""Small models for what the zoo never exercises. Each public class in a submodule is a test.

Sizes are odd and unequal, so that swapped axes or sides show.
"""
