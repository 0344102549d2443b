"""The dense head: per-pixel maps, and the polygons and road graphs that are traced from them."""
