"""The cache, and the packs of images that are kept in it."""
