"""HTTP in front of the data plane: routes, bodies and statuses. Only this package knows FastAPI."""
