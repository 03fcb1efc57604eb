"""Classify handwritten digits with svm_xp and with scikit-learn."""

import time

from sklearn import svm
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import svm_xp

X_train, X_test, y_train, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)

for name, library in {"svm_xp": svm_xp, "scikit-learn": svm}.items():
    model = library.SVC(C=10)
    model.fit(X_train, y_train).predict(X_test)  # The first use compiles svm_xp's loops, once.
    started = time.perf_counter()
    accuracy = model.fit(X_train, y_train).score(X_test, y_test)
    print(f"{name:>12}: accuracy {accuracy:.3f}, {1000 * (time.perf_counter() - started):.0f} ms to fit and score")
