"""Runs real meshes on a trio thread, for callers that are not trio tasks."""

from .driver import Driver

__all__ = ["Driver"]
