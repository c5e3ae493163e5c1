"""The routes under /v1, which are normserve's own API."""
