"""What the supervisor runs as a worker."""

from normserve.api.workers.worker import main

main()
