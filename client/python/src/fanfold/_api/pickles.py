"""The private module names that pickles hold, kept apart from the package's layout.

Public classes pickle under "fanfold". The parts of a Program have no public name, and release 0.1.0
also pickled the reports' nested classes and a Program's cached graph under private names.
"""

import sys

from fanfold._api import program, reports
from fanfold._calls import graph, operands


def register_module_names() -> None:
    """Lets pickle find the modules by the names that they have in release 0.1.0."""
    sys.modules["fanfold._graph"] = graph
    sys.modules["fanfold._operands"] = operands
    sys.modules["fanfold._program"] = program
    sys.modules["fanfold._reports"] = reports
    # New pickles use the same names, so moving a module never adds another name to support.
    program._Node.__module__ = "fanfold._program"
    operands.Plain.__module__ = operands.Resident.__module__ = "fanfold._operands"
