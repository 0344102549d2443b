"""The callbacks that a run is made of."""
