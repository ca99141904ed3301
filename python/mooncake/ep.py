"""Everything in `mooncake.pg`, under the name that older programs import."""

from mooncake.pg import *  # noqa: F403
from mooncake.pg import __all__ as __all__
