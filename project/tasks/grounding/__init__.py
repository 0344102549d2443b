"""LBYL-Net (Huang et al., 2021): an image and a phrase in, a box out."""

from project.tasks.grounding.data import GroundingData
from project.tasks.grounding.module import Grounding
from project.tasks.grounding.predict import Match

__all__ = ["Grounding", "GroundingData", "Match"]
