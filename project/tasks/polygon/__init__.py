"""Pix2Poly (Adimoolam et al., 2025): building outlines and roads from overhead imagery."""

from project.tasks.polygon.data import PolygonData
from project.tasks.polygon.module import Polygon
from project.tasks.polygon.predict import Outlines

__all__ = ["Outlines", "Polygon", "PolygonData"]
