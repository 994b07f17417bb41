"""Models: on disk, with their options, and as they are being served."""
