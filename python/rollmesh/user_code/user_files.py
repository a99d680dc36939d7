"""The package under which a user's file is imported. Its `__path__` is the user's folder.

A file called math.py therefore shadows no module, and `from . import utils` works. The folder comes
from an environment variable, so that a process which the file spawns can import the file by the
same name.
"""

import os

FOLDER_VARIABLE = "ROLLMESH_CODE_FOLDER"

__path__ = [os.environ[FOLDER_VARIABLE]] if FOLDER_VARIABLE in os.environ else []
