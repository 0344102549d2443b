"""Readers of images, phrases and boxes: a user's table, or a published set."""

from project.tasks.grounding.annotations.tables import read_annotations

__all__ = ["read_annotations"]
