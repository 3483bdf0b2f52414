"""Turns a build that has passed into an artifact, with its report and manifest."""
