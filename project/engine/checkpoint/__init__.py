"""Checkpoints: their files, their format's migrations, and loading and exporting what they hold."""
