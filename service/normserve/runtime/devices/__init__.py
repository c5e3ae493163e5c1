"""The pool of devices: opening and watching each one, choosing one for a job, and running the job there."""
