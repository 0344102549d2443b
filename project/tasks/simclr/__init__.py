"""SimCLR (Chen et al., 2020): image embeddings learned without labels."""

from project.tasks.simclr.data import SimCLRData
from project.tasks.simclr.module import SimCLR
from project.tasks.simclr.predict import Embeddings

__all__ = ["Embeddings", "SimCLR", "SimCLRData"]
