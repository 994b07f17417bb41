"""The shapes of requests and replies. They check what comes in, and they are the OpenAPI document."""
