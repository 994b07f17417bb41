"""What every protocol shares: inference over arrays, the checks of a request's header, and the checks of keys."""
