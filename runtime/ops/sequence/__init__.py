"""These ops run recurrent networks, and decode their sequences."""
