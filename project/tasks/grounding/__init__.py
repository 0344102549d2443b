"""An image and a phrase in, a box out: by a head on frozen encoders, or by LBYL-Net (Huang et al., 2021)."""

from project.tasks.grounding.data import GroundingData
from project.tasks.grounding.module import Grounding
from project.tasks.grounding.predict import Match

__all__ = ["Grounding", "GroundingData", "Match"]
