"""The HTTP code that all routes share: connections, request bodies, routing, access checks and replies."""
