"""The HTTP routes, a router for each topic. A route decodes, calls one thing, and encodes."""
