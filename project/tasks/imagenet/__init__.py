"""Image classification, for ImageNet-1k and any folder of classes alike."""

from project.tasks.imagenet.data import ImageNetData
from project.tasks.imagenet.module import ImageNet

__all__ = ["ImageNet", "ImageNetData"]
