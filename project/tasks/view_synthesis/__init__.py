"""AdaMPI (Han, Wang and Yang, 2022): 3D photos from single photos, and the inpainters that make its training pairs."""

from project.tasks.view_synthesis.data import InpaintingData, ViewSynthesisData
from project.tasks.view_synthesis.inpainting import Filled, Inpainting
from project.tasks.view_synthesis.module import ViewSynthesis
from project.tasks.view_synthesis.rendering.photo3d import Photo3D
from project.tasks.view_synthesis.rendering.writers import write

__all__ = ["Filled", "Inpainting", "InpaintingData", "Photo3D", "ViewSynthesis", "ViewSynthesisData", "write"]
