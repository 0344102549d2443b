"""Pix2Poly (Adimoolam et al., 2025): building outlines and roads from overhead imagery."""

from project.tasks.polygon.data import PolygonData
from project.tasks.polygon.module import Polygon
from project.tasks.polygon.predict import Outlines
from project.tasks.polygon.user_data import collate

__all__ = ["Outlines", "Polygon", "PolygonData", "collate"]
