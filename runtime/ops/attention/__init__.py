"""Dense and sparse attention."""
