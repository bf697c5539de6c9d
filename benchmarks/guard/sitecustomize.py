"""Python runs this first in each process that has this folder on its path. Some stock hooks aim at Google."""

import sys

from tests.support.loopback import refuse_other_hosts

sys.addaudithook(refuse_other_hosts)
