"""What the supervisor runs as a worker."""

import signal

signal.signal(signal.SIGINT, signal.SIG_DFL)  # a Ctrl-C during the imports must not print a traceback

from normserve.api.workers.worker import main  # noqa: E402

main()
