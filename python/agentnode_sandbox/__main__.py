"""`python -m agentnode_sandbox` is the `agentnode` command, whatever else has that name."""

import os
import sys

from ._binary import find_binary

os.execv(find_binary(), ["agentnode", *sys.argv[1:]])
