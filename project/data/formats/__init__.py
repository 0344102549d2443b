"""Readers and writers of particular file formats."""
