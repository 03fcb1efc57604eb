"""`python -m svm_xp` is `svm-xp`."""

from svm_xp.cli import main

raise SystemExit(main())
