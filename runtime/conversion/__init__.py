"""Diff, triage and probe for a model that is still in a framework's format, so that a converter is under test too."""
