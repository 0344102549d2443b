"""Batched crops, colour changes and policies, and users' own pipelines."""
