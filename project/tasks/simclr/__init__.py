"""Image embeddings learned without labels: by SimCLR, BYOL, DINO or distillation."""

from project.engine.embeddings import Embeddings
from project.tasks.simclr.data import SimCLRData
from project.tasks.simclr.module import SimCLR

__all__ = ["Embeddings", "SimCLR", "SimCLRData"]
