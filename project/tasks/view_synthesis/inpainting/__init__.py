"""The first stage, which trains the inpainter that fills the holes in the second stage's pairs."""

from project.tasks.view_synthesis.inpainting.module import Filled, Inpainting

__all__ = ["Filled", "Inpainting"]
