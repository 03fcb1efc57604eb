"""LIBSVM's style of command line. argparse cannot read it: `-w-1 2` is a flag and its value, and so is `-r -1e-3`."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from svm_xp.estimators.parameters import RULES, Rule


class UsageError(Exception):
    """Words that do not form a command."""


class Flag(NamedTuple):
    name: str  # Of the option that it sets. If the estimators have a parameter of this name, their rule applies.
    convert: Callable[[str], Any] | None  # None for a flag that takes no value.
    default: Any
    help: str
    rule: Rule | None = None

    def value_of(self, flag: str, word: str | None) -> Any:
        accepts, wanted = self.rule or RULES[self.name]
        if word is None:
            raise UsageError(f"{flag} needs a value: {wanted}.")
        try:
            if self.convert is not None and accepts(value := self.convert(word)):
                return value
        except ValueError:
            pass
        raise ValueError(f"{flag} must be {wanted}. Got {word!r} instead.")


def choice(name: str, default: int, help: str, count: int = 2) -> Flag:
    """A flag that takes a number from 0 to `count - 1`."""
    return Flag(name, int, default, help, (lambda value: 0 <= value < count, f"one of {list(range(count))}"))


SHARED_FLAGS = {
    "-q": Flag("quiet", None, False, "print no report"),
    "--device": Flag("device", str, None, "cpu, cuda or cuda:N (default cpu)"),
    "--threads": Flag("n_threads", int, None, "the most threads to use (default: every core)"),
}


class Syntax(NamedTuple):
    usage: str
    flags: dict[str, Flag]
    file_counts: tuple[int, ...]

    def parse(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """The options by name, and the files. The option of `-wi` is a list of labels, each with its weight."""
        options, files, words = {flag.name: flag.default for flag in self.flags.values()}, [], iter(arguments)
        for word in words:
            if not word.startswith("-"):
                files.append(word)
            elif re.fullmatch(r"-w[-+]?\d+", word) and (flag := self.flags.get("-wi")):
                options[flag.name] += ((int(word[2:]), flag.value_of(word, next(words, None))),)
            elif word != "-wi" and (flag := self.flags.get(word)):
                options[flag.name] = True if flag.convert is None else flag.value_of(word, next(words, None))
            else:
                raise UsageError(f"{word} is not an option.")
        if len(files) not in self.file_counts:
            raise UsageError(f"it takes {' or '.join(map(str, self.file_counts))} files, and got {files or 'none'}.")
        return options, files

    def help(self) -> str:
        lines = (f"  {word + ' x' * (flag.convert is not None):13}{flag.help}" for word, flag in self.flags.items())
        return "\n".join([f"Usage: {self.usage}", *lines])


def refuse_to_overwrite(output: str, *inputs: str) -> None:
    if os.path.isfile(output) and any(os.path.samefile(output, path) for path in inputs):
        raise ValueError(f"{output} is both read and written. Give the output another name.")
