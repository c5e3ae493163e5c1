"""The routes under /v2: the Open Inference Protocol that Triton's and KServe's clients speak.

Each stored plan appears as one of the protocol's models.
"""
