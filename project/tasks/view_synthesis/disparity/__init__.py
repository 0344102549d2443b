"""Reading, estimating and clustering disparity maps."""
