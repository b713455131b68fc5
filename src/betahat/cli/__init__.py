"""The betahat command."""

from __future__ import annotations

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack

from betahat.cli.arguments import build_parser
from betahat.errors import BetahatError, BetahatWarning

_OBJECTS_PER_COLLECTION = 200_000  # imports make many objects and no garbage


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, by default the process's own. Returns the exit status."""
    options = build_parser().parse_args(arguments)
    atexit.register(gc.freeze)  # collecting the libraries' objects would be a tenth of a short run
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(record=True) as caught, ExitStack() as options.cleanup:
            warnings.simplefilter("always", BetahatWarning)
            options.cleanup.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(_OBJECTS_PER_COLLECTION)
            from betahat.cli import commands

            getattr(commands, options.command)(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        where = error.filename or "the output"
        print(f"betahat: Cannot use {where}: {error.strerror or error}. Check its path and the disk.", file=sys.stderr)
        return 2
    except (BetahatError, ImportError, MemoryError) as error:
        print(f"betahat: {str(error) or 'out of memory. Use fewer columns or rows.'}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    for message in dict.fromkeys(str(warning.message) for warning in caught if warning.category is BetahatWarning):
        print(f"betahat: warning: {message}", file=sys.stderr)
    return 0
