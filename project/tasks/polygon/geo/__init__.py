"""Imagery and labels on disk: reading them, cutting them into tiles, and stitching and writing predictions."""
