"""The `chaincrf` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's SIGINT handler only sets a flag, which the native command never checks.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # When run through a symlink that is named after another tool, the command emulates that tool.
    program_name = "chaincrf" if __name__ == "__main__" else sys.argv[0]
    return _native.run_command([program_name, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
