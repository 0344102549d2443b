"""Making training samples out of single photos, by warping them and filling the holes."""
