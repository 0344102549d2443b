"""The letterbox, the affine warp and the colour changes."""
