"""Cameras, the renderers of meshes and of planes, and the files that a 3D photo is written to."""
