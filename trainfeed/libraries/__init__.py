"""Hooks in the libraries that both frameworks, and plain scripts, read and prepare video with."""
