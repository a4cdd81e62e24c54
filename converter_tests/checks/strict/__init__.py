"""The checks of a float file, which must compute what PyTorch does up to rounding."""
