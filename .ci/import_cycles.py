"""Fails if any of hotset's modules import each other in a circle, lazily and for type checking too."""

import sys
from graphlib import CycleError, TopologicalSorter

import grimp

graph = grimp.build_graph("hotset", cache_dir=None)
graph.remove_import(importer="hotset", imported="hotset.llm")  # `from hotset import _native` is no use of it
imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
try:
    TopologicalSorter(imports).prepare()
except CycleError as error:
    sys.exit(f"These imports run in a circle: {' -> '.join(reversed(error.args[1]))}")
