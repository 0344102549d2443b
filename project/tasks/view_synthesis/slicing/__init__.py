"""Cutting a photo into planes by its disparity, without training, and the network that corrects them."""
