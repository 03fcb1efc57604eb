"""`svm-xp train` and `svm-xp predict`, which stand in for LIBSVM's `svm-train` and `svm-predict`."""

import sys
import warnings
from collections.abc import Sequence

import svm_xp
from svm_xp.backends.cuda.backend import NoGpuError
from svm_xp.cli import predict, train
from svm_xp.cli.flags import UsageError

COMMANDS = {"train": train, "predict": predict}
USAGE = """\
Usage: svm-xp train [options] training_file [model_file]
       svm-xp predict [options] test_file model_file output_file

They take the options and files of LIBSVM's svm-train and svm-predict. Add --help to either for its options."""
INTERRUPTED = 130  # The status that shells give to Ctrl-C.


def main(arguments: Sequence[str] | None = None) -> int:
    name, *words = (sys.argv[1:] if arguments is None else arguments) or [""]
    if name in ("--help", "-h", "--version"):
        print(f"svm-xp {svm_xp.__version__}" if name == "--version" else USAGE)
        return 0
    if name not in COMMANDS:
        print(f"svm-xp: {name!r} is not a command.\n{USAGE}" if name else USAGE, file=sys.stderr)
        return 1
    command = COMMANDS[name]
    if "--help" in words:
        print(command.SYNTAX.help())
        return 0
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"WARNING: {message}", file=sys.stderr)
            command.run(*command.SYNTAX.parse(words))
    except UsageError as error:
        print(f"svm-xp {name}: {error}\n\n{command.SYNTAX.help()}", file=sys.stderr)
    except (ValueError, OSError, MemoryError, NoGpuError) as error:
        print(f"svm-xp {name}: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return INTERRUPTED
    else:
        return 0
    return 1
