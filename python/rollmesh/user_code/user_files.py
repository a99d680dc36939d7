"""The package of which a user's file is imported as a member. Its folder is the user's.

A file called math.py thus displaces no module, and `from . import utils` works. The folder comes
from the environment, so that a process which the file spawns can import the file by the same name.
"""

import os

FOLDER_VARIABLE = "ROLLMESH_CODE_FOLDER"

__path__ = [os.environ[FOLDER_VARIABLE]] if FOLDER_VARIABLE in os.environ else []
